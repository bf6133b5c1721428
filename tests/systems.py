"""Marks for the tests that need what only some operating systems have."""

import gc
import os
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

IS_WINDOWS = sys.platform == "win32"

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows has no fork")
needs_signals = pytest.mark.skipif(IS_WINDOWS, reason="Windows lacks these POSIX signals")
needs_shell = pytest.mark.skipif(IS_WINDOWS, reason="Windows has no POSIX shell")
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /proc")


def release_mappings():
    """On Windows a discarded output stays listed while the traceback of its error has it mapped."""
    if IS_WINDOWS:
        gc.collect()


def _can_link():
    with TemporaryDirectory() as folder, suppress(OSError):
        (link := Path(folder, "link")).symlink_to("target")
        return link.is_symlink()
    return False


needs_symlinks = pytest.mark.skipif(
    not _can_link(), reason="symbolic links take a privilege on Windows, and Wine makes none"
)
