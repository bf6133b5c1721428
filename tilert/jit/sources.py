"""Digests the source that a kernel's code depends on, so that no change leaves a stale kernel.

It goes by the files' contents, since their times and paths differ between the build of an image and
its containers.
"""

import sys
from functools import cache
from hashlib import blake2b
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
SHARED_SOURCES = (
    "*.py",
    "jit/*.py",
    "kernels/*.py",
    "kernels/elementary/*.py",
    "kernels/native/*.py",
    "sizes/*.py",
)
"""The package's files that a generator may call. A test checks that generators keep to them."""


@cache
def source_digest(generator: type) -> str | None:
    """A digest of SHARED_SOURCES, and of the modules that define a Kernel's class and its bases.

    It is None where they cannot be read, as in a frozen program.
    """
    bases = [base for base in generator.__mro__ if "emit" in dir(base)]
    files = [getattr(sys.modules.get(base.__module__), "__file__", None) or "" for base in bases]
    if not all(file.endswith(".py") for file in files):
        return None
    try:
        return _digest([Path(file) for file in files]) + _shared_digest()
    except OSError:
        return None


def shared_sources() -> list[Path]:
    return [path for pattern in SHARED_SOURCES for path in sorted(PACKAGE.glob(pattern))]


@cache
def _shared_digest() -> str:
    return _digest(shared_sources())


def _digest(paths: list[Path]) -> str:
    return blake2b(b"\0".join(path.read_bytes() for path in paths), digest_size=16).hexdigest()
