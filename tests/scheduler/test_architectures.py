"""Attention, recurrence, windows, rolls and running sums, under any cut and any limit."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.architectures import BLOCKS, WINDOW, Architecture, architectures
from tests.inspection import run_inspected
from tests.matching import assert_matches, assert_same_bits
from tests.planning import HOST, program_of, run, targets
from tests.scheduler.test_chains import random_planner
from tilert.passes import indices, merged_axes, optimise, running_totals
from tilert.scheduler import schedule as scheduling
from tilert.scheduler.problem import Target

MIB = 1 << 20
DISK_GROWTH = 5
"""The most that doubling the input, or halving the limit, may multiply a plan's disk use by.

A plan that spills less than its limit counts as spilling that much, since the tensors that it holds
in memory may be the next to go."""
SIDES = st.integers(2, 5).map(lambda count: count * WINDOW)


@pytest.fixture
def small_is_long(monkeypatch):
    """Lets the passes for long axes work on a few hundred cells."""
    for module, values in {
        indices: {"LONG_AXIS": 4},
        merged_axes: {"LONG_AXIS": 4, "MIN_FACTOR": 2, "LONG_PRODUCT": 32},
        running_totals: {"LONG_REDUCTION": 16, "BLOCK_CELLS": 7},
    }.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)


def check_cuts(data, architecture, isa):
    graph, inputs, expected = architecture.problem(data.draw(SIDES), data.draw(SIDES))
    whole = run(program_of(graph, Target(0, isa)), inputs)[0]
    assert_matches(whole, expected)
    chained = program_of(graph, Target(2, isa), planner=random_planner(data))
    tiled = program_of(graph, data.draw(targets(isa, 8 * expected.size)))
    for (actual,) in run_inspected(chained, inputs), run(chained, inputs), run(tiled, inputs):
        (assert_same_bits if isa else assert_matches)(actual, whole)


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.usefixtures("small_is_long")
@settings(max_examples=settings.default.max_examples // 10)
@given(data=st.data())
def test_a_block_keeps_its_bits_under_any_cut(block, data):
    check_cuts(data, Architecture([block]), HOST)


@pytest.mark.parametrize("isa", [None, HOST], ids=["numpy", "native"])
@pytest.mark.usefixtures("small_is_long")
@settings(max_examples=settings.default.max_examples // 4)
@given(data=st.data(), architecture=architectures())
def test_a_network_keeps_its_bits_under_any_cut(isa, data, architecture):
    check_cuts(data, architecture, isa)


@pytest.mark.parametrize("blocks", [["skip_sum"], ["feed_forward", "shifted_attention"]])
def test_computing_a_tensor_again_keeps_its_bits(blocks):
    graph, inputs, expected = Architecture(blocks, has_long_skip=True).problem(256, 320)
    tight, roomy = (program_of(graph, Target(0, HOST, memory_limit=n)) for n in (7 * MIB, 1e12))
    convolutions = [
        sum(call.places[1].spec.shape[-1] == 3 == call.places[2].spec.rank for call in calls)
        for calls in ([c for c in x.plan.calls() if len(c.places) > 2] for x in (tight, roomy))
    ]
    assert convolutions[0] > convolutions[1] == 1
    assert_same_bits(run(tight, inputs)[0], result := run(roomy, inputs)[0])
    assert_matches(result, expected)


def plan_of(architecture, height, width, limit=64 * MIB, workers=2):
    optimise(graph := architecture.graph(height, width), HOST)
    return scheduling.schedule(graph, Target(workers, HOST, memory_limit=limit))[0]


@settings(max_examples=settings.default.max_examples // 8)
@given(architectures(), st.integers(200, 1500), st.integers(200, 1500), st.integers(16, 128))
@example(Architecture(["skip_sum", "reduced_attention"], has_long_skip=False), 249, 1239, 16)
def test_disk_use_grows_gradually(architecture, rows, columns, limit):
    height, width, limit = rows * WINDOW, columns * WINDOW, limit * MIB
    disk = plan_of(architecture, height, width, limit).disk_bytes
    for harder in (
        (2 * height, width, limit),
        (height, 2 * width, limit),
        (height, width, limit / 2),
    ):
        assert plan_of(architecture, *harder).disk_bytes <= DISK_GROWTH * max(disk, limit)


@pytest.mark.parametrize(
    ("blocks", "stored"),
    [
        (["feed_forward", "window_attention", "feed_forward"], 0),
        (["assignment", "conv"], 0),
        (["window_attention", "shifted_attention", "feed_forward"], 2),
        (["channel_attention"], 0),
        (["skip_sum"], 4),
    ],
)
def test_only_what_wraps_around_or_waits_for_a_sum_is_stored(blocks, stored):
    """`stored` counts images of 8 channels. A row of them is larger than a worker's memory."""
    plan = plan_of(Architecture(blocks, has_long_skip=True), 256, 1 << 20)
    assert plan.disk_bytes <= (stored + 0.25) * np.prod([256, 1 << 20, 8, 4])
    assert plan.recomputed < 0.35


def test_a_chain_that_the_estimate_misjudges_is_broken_and_the_others_stay(monkeypatch):
    architecture = Architecture(["feed_forward", "conv", "roll", "conv", "feed_forward"])
    monkeypatch.setattr("tilert.scheduler.seams.Seams._is_uneven", lambda *_: False)
    plan = plan_of(architecture, 4096, 4096)
    assert len(plan.stages) <= 3
    assert plan.disk_bytes <= 4096 * 4096 * 8 * 4
