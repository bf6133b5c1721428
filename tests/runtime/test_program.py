"""How a Program measures the work of a run."""

import numpy as np

import tilert
from tilert.runtime.constants import ConstantStore
from tilert.runtime.program import Program
from tilert.scheduler.plan import Job


def test_progress_walks_the_plan_once_however_often_it_reports(monkeypatch):
    g = tilert.Graph()
    x = g.input("x", (4,))
    for n in range(50):
        g.output(g.softmax(x + n), f"y{n}")
    session, reports, walks = tilert.Session(g, workers=0, kernels="numpy"), [], []
    session.run(np.ones(4))
    monkeypatch.setattr(Job, "tile_microseconds", property(lambda job: walks.append(job) or 1))
    session.run(np.ones(4), progress=lambda *report: reports.append(report))
    done = [report[0] for report in reports]
    assert len(set(done)) >= 50
    assert done == sorted(done)
    assert done[-1] == reports[-1][1]
    assert len(walks) == sum(map(len, session.plan().stages))


def test_the_work_that_is_done_counts_each_tile_at_its_jobs_estimate():
    g = tilert.Graph()
    g.output(g.softmax(g.softmax(g.input("x", (64, 64)), 0), 1), "y")
    plan = tilert.Session(g, workers=0, kernels="numpy", max_tile_elements=512).plan()
    program = Program.of(plan, {}, ConstantStore(), None).executable
    each = [job.tile_microseconds for job, _, _ in plan.numbered() for _ in range(job.tiles)]
    expected = [(sum(each[:n]), sum(each)) for n in range(len(each) + 1)]
    assert [program.work_done(n) for n in range(len(each) + 1)] == expected
