"""A long recurrence goes in stages, each of which resumes from the row before."""

import numpy as np
import pytest

import tilert
from tests.formats.onnx.models import parse
from tests.matching import assert_matches, assert_same_bits
from tilert.ops.recurrence import Recurrence
from tilert.scheduler import flexible, time_blocks


def lstm(units=8, direction="bidirectional"):
    random, count = np.random.default_rng(0), 1 + (direction == "bidirectional")
    w, r = (random.standard_normal((count, 4 * units, n), np.float32) / n for n in (4, units))
    node = f'y, h, c = LSTM<hidden_size = {units}, direction = "{direction}">(x, w, r)'
    outputs = "float[t, d, b, u] y, float[d, b, u] h, float[d, b, u] c"
    return parse(f"(float[t, b, 4] x) => ({outputs}) {{ {node} }}", w=w, r=r)


def blocks_of(plan):
    """For each stage that has any, its jobs of a Recurrence."""
    stages = ([x for x in stage if isinstance(x.calls[0].op, Recurrence)] for stage in plan.stages)
    return [jobs for jobs in stages if jobs]


@pytest.mark.parametrize("workers", [0, 2])
def test_blocks_of_time_give_the_bits_of_one_pass(workers, monkeypatch):
    x = np.random.default_rng(1).standard_normal((301, 5, 4), np.float32)
    whole = tilert.Session(lstm(), workers=0).run(x)
    monkeypatch.setattr(time_blocks, "STEP_SECONDS", 0)
    monkeypatch.setattr(flexible, "LONGEST_TILE_SECONDS", 0)
    with tilert.Session(lstm(), workers=workers) as session:
        assert len(blocks_of(session.plan(x))) == time_blocks.MAX_BLOCKS
        cut = session.run(x)
    for name, expected in tilert.reference.run(lstm(), x).items():
        assert_same_bits(cut[name], whole[name])
        assert_matches(cut[name], expected)


def test_a_longer_sequence_makes_no_larger_plan_and_both_directions_share_stages():
    session = tilert.Session(lstm(128), workers=2, memory_limit="256MiB")
    long, longer = (blocks_of(session.plan((steps, 1, 4))) for steps in (10**7, 10**9))
    assert len(long) == len(longer) == time_blocks.MAX_BLOCKS
    assert {len(jobs) for jobs in longer} == {2}
    assert max(x.tile_seconds / x.steps for jobs in longer for x in jobs) < 0.1


@pytest.mark.parametrize("workers", [0, 1])
def test_a_run_reports_progress_within_a_recurrence_and_can_be_stopped_there(workers):
    class Stop(Exception):
        pass

    def stop_midway(done, total):
        if 0.1 < done / total < 0.9:
            raise Stop

    with tilert.Session(lstm(512, "forward"), workers=workers) as session:
        with pytest.raises(Stop):
            session.run(np.zeros((20_000, 1, 4), np.float32), progress=stop_midway)
        assert session.run(np.zeros((3, 1, 4), np.float32))["h"].shape == (1, 1, 512)
