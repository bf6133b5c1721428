"""The chains that come from the disk are those that the search would find."""

import pytest

import tilert
from bench import soak
from tilert.scheduler import chain_cache


@pytest.fixture
def searches(tmp_path, monkeypatch):
    made, search = [], chain_cache.choose_chains
    monkeypatch.setenv("TILERT_CACHE", str(tmp_path))
    monkeypatch.setattr(chain_cache, "MIN_NODES", 1)
    monkeypatch.setattr(chain_cache, "choose_chains", lambda *x: made.append(1) or search(*x))
    return made


def planned(layers=3, side=512, **settings):
    settings = {"workers": 2, "memory_limit": "1GiB"} | settings
    plan = tilert.Session(soak.network(layers), any_size=True, **settings).plan((1, side, side, 16))
    assert "chained" in repr(plan)
    return repr(plan), [job[1:] for stage in plan.stages for job in stage]


def test_a_second_session_gets_the_same_plan_without_a_search(searches):
    assert planned() == planned()
    assert len(searches) == 1


@pytest.mark.parametrize(
    "change",
    [{"layers": 4}, {"side": 516}, {"workers": 3}, {"memory_limit": "900MiB"}, {"winograd": False}],
)
def test_another_problem_has_a_search_of_its_own(searches, change):
    planned()
    planned(**change)
    assert len(searches) == 2


def test_a_damaged_entry_is_searched_again(searches, tmp_path):
    first = planned()
    (entry,) = tmp_path.glob("chains_*")
    entry.write_bytes(entry.read_bytes()[:-2])
    assert planned() == first
    assert len(searches) == 2


def test_the_default_limit_does_not_follow_every_change_of_the_free_memory(searches, monkeypatch):
    for free in 5_000_000_000, 5_010_000_000:
        monkeypatch.setattr("tilert.session.settings.available_memory", lambda free=free: free)
        planned(memory_limit=None)
    assert len(searches) == 1
