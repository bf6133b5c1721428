"""What the scheduler decides."""

import numpy as np
import pytest

import tilert


def plan_of(make, shape, **settings):
    g = tilert.Graph()
    g.output(make(g, g.input("x", shape)), "y")
    with tilert.Session(g, **settings) as session:
        return session.plan()


def conv(g, x, channels, size=3):
    return g.conv2d(x, np.ones((channels, size, size, x.shape[-1]), np.float32), padding="same")


def only_job(plan):
    ((job,),) = plan.stages
    return job


def test_a_large_image_with_small_weights_is_cut_by_rows():
    grid = only_job(plan_of(lambda g, x: conv(g, x, 32, 1), (1, 224, 224, 32), workers=4)).grid
    assert grid[1] % 4 == 0
    assert grid[3] == 1


def test_a_small_image_with_large_weights_is_cut_by_channels():
    grid = only_job(plan_of(lambda g, x: conv(g, x, 1024, 1), (1, 4, 4, 1024), workers=4)).grid
    assert grid[:3] == (1, 1, 1)
    assert grid[3] % 4 == 0


def test_a_batch_of_pixels_is_cut_by_batch():
    assert only_job(plan_of(lambda g, x: conv(g, x, 8), (20000, 1, 1, 8), workers=2)).grid[0] > 1


def test_tiny_work_is_not_cut():
    assert plan_of(lambda g, x: g.relu(x), (1, 4, 4, 8), workers=16).tiles == 1


def test_tiny_work_takes_no_workers_unless_it_is_told_to():
    assert plan_of(lambda g, x: g.relu(x), (8,)).workers == 0
    assert plan_of(lambda g, x: g.relu(x), (8,), workers=3).workers == 3


def test_numpy_kernels_are_cut_for_the_cores_that_there_are(monkeypatch):
    monkeypatch.setattr("tilert.session.settings.usable_cores", lambda: 2)
    few, many = (
        plan_of(lambda g, x: conv(g, x, 32), (1, 224, 224, 32), workers=n, kernels="numpy")
        for n in (2, 8)
    )
    assert (many.workers, many.tiles) == (8, few.tiles)


@pytest.mark.parametrize("cap", [1, 7, 100])
def test_max_tile_elements_caps_every_tile(cap):
    job = only_job(plan_of(lambda g, x: g.relu(x), (3, 11, 37), max_tile_elements=cap))
    boxes = job.calls[-1].boxes[0]
    sizes = [[s.size for s in boxes.spans(p)] for n in range(job.tiles) for p in job.positions(n)]
    assert np.prod(sizes, axis=1).max() <= cap


def test_split_and_concat_cost_nothing_and_branches_share_a_stage():
    def make(g, x):
        return g.concat([conv(g, piece, 8, 1) for piece in g.split(x, 4, axis=-1)], -1)

    plan = plan_of(make, (1, 8, 8, 32), workers=4)
    assert [len(stage) for stage in plan.stages] == [4]
    assert plan.arena_bytes == 0
    assert {view.label.op for view in plan.views} == {"split", "concat"}


def test_the_arena_is_reused():
    def make(g, x):
        for _ in range(20):
            x = conv(g, x, 16, 1)
        return x

    assert plan_of(make, (1, 8, 8, 16), workers=0).arena_bytes == 2 * 8 * 8 * 16 * 4


def test_a_plan_prints_and_knows_its_outputs():
    plan = plan_of(lambda g, x: g.relu(x, name="<b>\x1b[31m"), (2, 3))
    assert plan.outputs["y"].shape == (2, 3)
    assert "<b>\\x1b[31m" in str(plan)
    assert "&lt;b&gt;" in plan._repr_html_()


def test_a_window_too_wide_for_a_workers_share_is_not_cut_into_single_cells():
    def dilated(g, x):
        return g.conv2d(x, np.ones((32, 1, 3, 16), np.float32), dilation=(1, 8192))

    plan = plan_of(dilated, (1, 1, 300_000, 16), workers=0, kernels="numpy", memory_limit="4MiB")
    assert np.prod(only_job(plan).grid) < 10_000
