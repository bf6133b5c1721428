"""Lets a test allow for the old releases of libraries that `make test-oldest` installs."""

from functools import cache
from importlib.metadata import version

import pytest
from packaging.version import Version


@cache
def has(**releases):
    """Whether each library is at least that release: `has(onnx="1.20")`."""
    return all(Version(version(name)) >= Version(release) for name, release in releases.items())


def needs(**releases):
    """Skips the running test unless each library is at least that release."""
    for name, release in releases.items():
        if not has(**{name: release}):
            pytest.skip(f"it needs {name} {release}, and {version(name)} is installed")
