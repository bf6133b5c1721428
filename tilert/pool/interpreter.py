"""Finds the Python interpreter that workers are started with.

That is usually `sys.executable`. But where Python is embedded, as in uWSGI, mod_wsgi, QGIS or a
frozen program, `sys.executable` is the host program, or some other Python that was on the PATH.
"""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

PYTHON_NAME = re.compile(r"(platform-)?(python|pypy)[\d.]*[dtw]*(_d)?(\.exe)?", re.IGNORECASE)
"""The file names of Python interpreters. A program of any other name is never started unless
TILERT_PYTHON names it, since it might open a window or start a server."""
VERSION = "{}.{}".format(*sys.version_info)
ABI_FLAGS = getattr(sys, "abiflags", "")
BUILD = f"{sys.implementation.cache_tag}{ABI_FLAGS}/{sys.maxsize.bit_length() + 1}-bit"
"""This interpreter's implementation, version, ABI and word size. Interpreters with the same build
can load each other's bytecode and extension modules."""
PROBE = """
import sys
bits = sys.maxsize.bit_length() + 1
print("%s%s/%d-bit" % (sys.implementation.cache_tag, getattr(sys, "abiflags", ""), bits))
print(getattr(sys, "_base_executable", sys.executable).encode("utf-8", "replace").hex())
"""
"""A script that prints an interpreter's BUILD, and the path of its base interpreter in hex."""
PROBE_SECONDS = 20
"""How long a program may take to run PROBE before it is judged not to be a usable Python."""


class PythonExecutable(NamedTuple):
    """The path of an interpreter that can run workers."""

    path: str
    base: str
    """For the interpreter of a virtual environment, the one that it was made from; else `path`."""


def find_interpreter() -> PythonExecutable:
    """The interpreter for workers. Raises OSError, with advice, if none suits this process."""
    if chosen := os.environ.get("TILERT_PYTHON"):
        try:
            return _probed(str(Path(shutil.which(chosen) or chosen).absolute()))
        except OSError as error:
            raise OSError(
                f"TILERT_PYTHON must be the path of a Python {VERSION} interpreter, but {error}"
            ) from error
    if _is_python(sys.executable) and _was_started_as_python():
        return PythonExecutable(sys.executable, getattr(sys, "_base_executable", sys.executable))
    for candidate in _candidates():
        with suppress(OSError):
            return _probed(str(candidate))
    raise OSError(
        f"Python is embedded in {sys.executable or 'this program'}, and {sys.prefix} has no "
        f"interpreter for it: set TILERT_PYTHON to a Python {VERSION} that has tilert installed"
    )


def _is_python(program: str | None) -> bool:
    """Whether a program, or the target of its link, has the name of a Python interpreter."""
    if not program or getattr(sys, "frozen", False):
        return False
    names = (Path(path).name for path in (program, os.path.realpath(program)))
    return any(map(PYTHON_NAME.fullmatch, names))


def _was_started_as_python() -> bool:
    """Whether this process began as Python, and not as a program that embeds it.

    Such a host leaves `sys.orig_argv` empty, or puts its own command line there.
    """
    return any(map(_is_python, sys.orig_argv[:1]))


def _candidates() -> Iterator[Path]:
    """The paths to try: a virtual environment's first, then those of its base installation."""
    names = [f"python{VERSION}{ABI_FLAGS}", "python3", "python", "python.exe"]
    for prefix in dict.fromkeys([sys.prefix, sys.exec_prefix, sys.base_exec_prefix]):
        for folder in ("bin", "Scripts", "") if prefix else ():
            for path in (Path(prefix, folder, name) for name in names):
                if not (getattr(sys, "frozen", False) and str(path) == sys.executable):
                    yield path
    if _is_python(sys.executable):
        yield Path(sys.executable)


@cache
def _probed(path: str) -> PythonExecutable:
    """Asks an interpreter for its build. Raises OSError unless that equals this process's."""
    try:
        answer = subprocess.run(
            [path, "-S", "-c", PROBE],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PROBE_SECONDS,
        ).stdout.decode("ascii", "replace")
    except subprocess.TimeoutExpired:
        raise OSError(f"{path} did not answer within {PROBE_SECONDS} seconds") from None
    except OSError as error:
        raise OSError(f"{path} cannot be started: {error.strerror}") from error
    if not (match := re.search(r"(?m)^(\S+-bit)\r?\n([0-9a-f]*)\r?$", answer)):
        raise OSError(f"{path} does not answer as Python does")
    if match[1] != BUILD:
        raise OSError(f"{path} is another build ({match[1]}, not {BUILD})")
    return PythonExecutable(path, bytes.fromhex(match[2]).decode() or path)
