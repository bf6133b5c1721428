"""The targets and their mutators work. None of this needs atheris."""

from random import Random

import pytest

from tests.fuzz.seeds import seeds
from tests.fuzz.targets import TARGETS

SAMPLE = 30
"""So many seeds of each target are tried. The tests of the importers cover the rest."""


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_accepts_its_seeds_and_its_mutator_changes_them(name, tmp_path_factory):
    (run, _, mutate), random = TARGETS[name], Random(0)
    made = seeds(name)
    sample = made[:: -(-len(made) // SAMPLE)]
    for data in sample:
        run(data, tmp_path_factory.mktemp(name))
    assert not mutate or any(mutate(data, random) != data for data in sample)
