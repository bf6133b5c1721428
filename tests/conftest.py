import os
from functools import partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tilert.session import plans as session_plans

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("seeded", max_examples=40, derandomize=True, **_COMMON)
settings.register_profile("brief", max_examples=12, derandomize=True, **_COMMON)
settings.register_profile("thorough", max_examples=1000, derandomize=False, **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


@pytest.fixture(scope="session")
def models():
    """The folder of trained models, which are not part of the repository."""
    if "TILERT_MODELS" not in os.environ:
        pytest.skip("no trained models: set TILERT_MODELS to their folder")
    return Path(os.environ["TILERT_MODELS"])


@pytest.fixture
def plans(monkeypatch):
    """A list to which every plan that a Session makes is added."""
    made = []

    def recording(schedule, graph, target):
        if found := schedule(graph, target):
            made.append(found[0])
        return found

    for name in "schedule", "schedule_flexibly":
        monkeypatch.setattr(session_plans, name, partial(recording, getattr(session_plans, name)))
    return made
