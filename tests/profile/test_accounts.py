"""The arithmetic of a profile, on made-up times."""

import json
from dataclasses import replace

import pytest

import tilert
from tilert.profile import Profile
from tilert.profile.accounts import AFTER, BEFORE, BETWEEN, TimedRun
from tilert.runtime.context import TimedPlan
from tilert.runtime.executor import Timing

MS = 1_000_000


@pytest.fixture(scope="module")
def plan():
    """Jobs "a" and "b" share a stage, and "c" follows. Each is one tile."""
    g = tilert.Graph()
    x = g.input("x", (4, 4))
    c = g.softmax(x, 0, name="a") @ g.softmax(x, 1, name="b")
    g.output(c, "y")
    plan = tilert.Session(g, workers=0, kernels="numpy").plan()
    (first, second), (third,) = plan.stages
    jobs = [named(job, name) for job, name in zip((first, second, third), "abc", strict=True)]
    return replace(plan, stages=(tuple(jobs[:2]), (jobs[2],)), views=(), workers=2)


def named(job, *names):
    call = job.calls[0]
    calls = [call._replace(label=call.label._replace(names=(name,))) for name in names]
    return job._replace(calls=tuple(calls), grid=(1, 1))


def observed(plan, start, stop, *lanes):
    """A lane is a list of (job, call, start, stop), in milliseconds."""
    timings = [[Timing(job, job, call, a * MS, b * MS) for job, call, a, b in x] for x in lanes]
    return TimedPlan(plan, start * MS, stop * MS, timings, stop * MS)


def usual(plan, at=0):
    first, second = [(0, 0, at + 2, at + 8), (2, 0, at + 11, at + 15)], [(1, 0, at + 8, at + 10)]
    return observed(plan, at + 1, at + 20, first, second)


def run_of(*segments, start=0):
    return TimedRun(start * MS, segments, segments[-1].fetched)


def milliseconds(*runs):
    """By node, by part outside the stages, and the total."""
    record = json.loads(Profile(runs).to_json())
    times = {node["names"][0]: node["seconds"] for node in record["nodes"]}
    times |= {part["what"]: part["seconds"] for part in record["outside"]}
    assert sum(times.values()) == pytest.approx(record["seconds"])
    return pytest.approx({name: seconds * 1e3 for name, seconds in times.items()})


def test_calls_share_their_stages_time_by_how_long_they_were_busy(plan):
    assert milliseconds(run_of(usual(plan))) == {"a": 6, "b": 2, "c": 5, BEFORE: 2, AFTER: 5}


def test_work_side_by_side_is_not_counted_twice(plan):
    segment = observed(plan, 0, 9, [(0, 0, 0, 6), (2, 0, 6, 9)], [(1, 0, 0, 6)])
    assert milliseconds(run_of(segment)) == {"a": 3, "b": 3, "c": 3, BEFORE: 0, AFTER: 0}


def test_segments_that_repeat_a_node_share_its_row(plan):
    run = run_of(usual(plan), usual(plan, 22))
    assert milliseconds(run) == {"a": 12, "b": 4, "c": 10, BEFORE: 3, BETWEEN: 3, AFTER: 10}


def test_fetching_the_timings_is_left_out_but_not_the_work_after_it(plan):
    run = TimedRun(0, [replace(usual(plan), fetched=50 * MS)], 53 * MS)
    assert milliseconds(run) == {"a": 6, "b": 2, "c": 5, BEFORE: 2, AFTER: 8}


def test_a_disturbed_run_is_left_out(plan):
    runs = [run_of(usual(plan), start=-delay) for delay in (500, 1, 3, 0)]
    assert milliseconds(*runs) == {"a": 6, "b": 2, "c": 5, BEFORE: 4, AFTER: 5}


def test_calls_too_short_for_the_clock_still_add_up(plan):
    segment = observed(plan, 0, 2, [(0, 0, 0, 0), (1, 0, 2, 2), (2, 0, 2, 2)], [])
    assert milliseconds(run_of(segment)) == {"a": 1, "b": 1, "c": 0, BEFORE: 0, AFTER: 0}


def test_a_worker_waits_whenever_it_is_not_busy(plan):
    workers = json.loads(Profile([run_of(usual(plan))]).to_json())["workers"]
    assert [tuple(worker.values()) for worker in workers] == [
        ("worker 0", pytest.approx(0.010), pytest.approx(0.010)),
        ("worker 1", pytest.approx(0.002), pytest.approx(0.018)),
    ]


def test_a_chain_has_a_row_for_each_call_and_a_bar_for_each_tile(plan, tmp_path):
    chain = replace(plan, stages=((named(plan.stages[0][0], "p", "q"),),))
    lane = [(0, 0, 1, 2), (0, 1, 2, 4), (0, 0, 4, 5), (0, 1, 5, 7)]
    run = run_of(observed(chain, 0, 7, lane, []))
    assert milliseconds(run) == {"p": 2, "q": 4, BEFORE: 1, AFTER: 0}
    Profile([run]).save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    bars = [(x["name"], x["ts"], x["dur"]) for x in events if x["ph"] == "X"]
    assert bars == [("p + q", 1000, 6000)]


def test_figures_of_any_size_keep_to_their_columns(plan):
    lane = [(0, 0, 0, 10**7), (1, 0, 10**7, 10**10), (2, 0, 10**10, 10**10 + 1)]
    table = str(Profile([run_of(observed(plan, 0, 10**10 + 1, lane, []))]))
    assert max(map(len, table.splitlines())) == 100
