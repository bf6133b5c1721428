"""Skips a test that needs a newer release of a library than `make test-oldest` installs."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def needs(**releases):
    """Skips the running test unless each library is at least that release: `needs(onnx="1.20")`."""
    for library, release in releases.items():
        if Version(version(library)) < Version(release):
            pytest.skip(f"it needs {library} {release}, and {version(library)} is installed")
