"""Tiles that run through many nodes, within a memory limit."""

from math import inf

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilert
from bench.workloads import WORKLOADS
from tests.inspection import run_inspected
from tests.matching import assert_matches, assert_same_bits
from tests.networks import networks
from tests.planning import HOST, program_of, run, traced
from tilert.scheduler.candidate import CandidatePlan
from tilert.scheduler.chain import Strips
from tilert.scheduler.chain_estimate import ChainCut
from tilert.scheduler.chain_search import ChosenChain, may_chain
from tilert.scheduler.cost import Budget
from tilert.scheduler.grid import grid_axes
from tilert.scheduler.problem import SchedulingProblem, Target


def random_strips(data, work):
    axes = grid_axes(work.out, work.grains)
    grid = tuple(
        data.draw(st.integers(1, min(ruler.max_tiles, 3 if n else 2)))
        for n, ruler in enumerate(axes)
    )
    axis = data.draw(st.one_of(st.just(min(1, len(axes) - 1)), st.integers(0, len(axes) - 1)))
    return Strips(grid, axis, axes[axis].grain * data.draw(st.sampled_from([1, 2, 3, 7, 0])))


def random_planner(data):
    """Chains and cuts of every kind that is valid, whatever they would cost."""

    def plan(graph, target):
        problem = SchedulingProblem(graph, target)
        order, runs = problem.depth_first, []
        last_read = {x: number for number, value in enumerate(order) for x in value.inputs}
        last_read |= dict.fromkeys(problem.outputs, len(order))
        end = len(order) - 1
        while end >= 0:
            first = end
            while first and last_read[order[first - 1]] <= end and may_chain(order[first - 1]):
                first -= 1
            first = data.draw(st.one_of(st.just(first), st.integers(first, end)))
            if first < end and may_chain(order[end]):
                choice = ChainCut(random_strips(data, problem.info(order[end])), 0, 0)
                runs.append(ChosenChain(order[first : end + 1], choice))
            end = first - 1
        return CandidatePlan(problem, runs, Budget(*target.caches, inf, inf)).finish()

    return plan


@pytest.mark.parametrize("isa", [None, HOST], ids=["numpy", "native"])
@given(data=st.data(), network=networks(max_side=24))
def test_any_chain_with_any_cut_keeps_to_its_boxes_and_its_bits(isa, data, network):
    graph, inputs = traced(network)
    program = program_of(graph, Target(2, isa), planner=random_planner(data))
    results = run_inspected(program, inputs)
    expected = tilert.reference.run(network.graph, network.input).values()
    uncut = run(program_of(graph, Target(0, isa)), inputs)
    for actual, driven, whole, answer in zip(
        results, run(program, inputs), uncut, expected, strict=True
    ):
        assert_matches(actual, answer)
        assert_matches(driven, answer)
        assert_matches(whole, answer)
        if isa:
            assert_same_bits(actual, whole)
            assert_same_bits(driven, whole)


@settings(max_examples=settings.default.max_examples // 4)
@given(
    networks(min_side=90, max_side=160, max_layers=4), st.sampled_from([0, 1, 3]), st.floats(1, 2)
)
def test_the_bits_do_not_depend_on_the_memory_limit(network, workers, margin):
    expected = tilert.Session(network.graph, workers=0).run(network.input)
    limit = 1  # It is enough for one elementwise node without workers.
    try:
        tilert.Session(network.graph, workers=workers, memory_limit=limit).run(network.input)
    except tilert.MemoryLimitError as refusal:
        limit = int(refusal.smallest_limit * margin)
    with tilert.Session(network.graph, workers=workers, memory_limit=limit) as session:
        assert session.plan(network.input).peak_bytes <= limit
        actual = session.run(network.input)
    for name, answer in tilert.reference.run(network.graph, network.input).items():
        assert_same_bits(actual[name], expected[name])
        assert_matches(actual[name], answer)


def plan_for(name, shape, limit="256MiB", workers=2):
    return tilert.Session(WORKLOADS[name](), workers=workers, memory_limit=limit).plan(shape)


@pytest.mark.parametrize("side", [4096, 100_000])
@pytest.mark.parametrize("name", ["unet", "upscaler"])
def test_a_local_network_of_any_size_spills_nothing(name, side):
    plan = plan_for(name, (1, 3, side, side))
    assert plan.peak_bytes <= 256 << 20
    assert plan.disk_bytes == 0
    assert plan.recomputed < 0.35


def test_a_very_deep_network_does_not_drown_in_overlap():
    g, filters = tilert.Graph(), np.ones((32, 3, 3, 32), np.float32)
    x = g.input("x", (1, 4096, 4096, 32))
    for _ in range(100):
        x = g.conv2d(x, filters, padding="same", activation="relu")
    g.output(x)
    assert tilert.Session(g, workers=2, memory_limit="256MiB").plan().recomputed < 0.35


@pytest.mark.parametrize(("side", "limit"), [(640, "256MiB"), (896, "512MiB")])
def test_a_large_global_pool_is_not_repeated_at_every_step(side, limit):
    g = tilert.Graph()
    x = g.conv2d(g.input("x", (1, side, side, 12)), np.ones((96, 1, 1, 12), np.float32))
    gate = g.conv2d(g.mean(x, (1, 2), keepdims=True), np.ones((96, 1, 1, 96), np.float32))
    g.output(g.conv2d(x * gate, np.ones((24, 3, 3, 96), np.float32), padding="same"))
    plan = tilert.Session(g, workers=1, memory_limit=limit).plan()
    jobs = [job for stage in plan.stages for job in stage]
    gating = [job for job in jobs if any(x.places[0].spec.shape == gate.shape for x in job.calls)]
    assert {job.steps for job in gating} == {1}


def test_the_smallest_limit_is_named_and_works():
    with pytest.raises(
        tilert.MemoryLimitError, match=r"smallest that works is \d+ bytes"
    ) as refusal:
        plan_for("unet", (1, 3, 2048, 2048), "1MiB")
    smallest = refusal.value.smallest_limit
    assert plan_for("unet", (1, 3, 2048, 2048), smallest).peak_bytes <= smallest
    with pytest.raises(tilert.MemoryLimitError):
        plan_for("unet", (1, 3, 2048, 2048), smallest - 1)
