"""Checks a Session's settings, and turns them into what the scheduler plans for."""

import os
import re
import warnings
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from tilert.errors import InputError, UnsupportedError
from tilert.formats import checked_flag, checked_path
from tilert.graph.draws import check_seed
from tilert.host import available_memory, cache_sizes, usable_cores
from tilert.jit.compiler import host_isa
from tilert.jit.isa import Isa
from tilert.scheduler.problem import Target

MAX_WORKERS = 1024
"""The most workers that a Session accepts. Each is a Python process, so more is surely a
mistake."""


@dataclass(frozen=True)
class Settings:
    """The arguments of `Session` that say how to run, as given. Making one checks them."""

    workers: int | None
    memory_limit: int | str | None
    kernels: str
    winograd: bool
    max_tile_elements: int | None
    spill_dir: Path | None
    seed: int | None = None

    def __post_init__(self) -> None:
        _check_count("workers", self.workers, 0, MAX_WORKERS)
        _check_count("max_tile_elements", self.max_tile_elements, 1, None)
        check_seed(self.seed)
        check_choice("kernels", self.kernels, "auto", "native", "numpy")
        checked_flag("winograd", self.winograd)
        if self.memory_limit is not None:
            parse_bytes(self.memory_limit)
        if self.spill_dir and not _is_writable_folder(self.spill_dir):
            raise InputError(f"spill_dir must be a folder that can be written to: {self.spill_dir}")

    def resolve(self) -> tuple[Target, Isa | None]:
        """The Target to plan for on this host, and its instruction set if it can compile code.

        With NumPy kernels the Target has no instruction set, but the driver is still compiled.
        """
        try:
            isa = host_isa()
        except UnsupportedError as error:
            if self.kernels == "native":
                raise
            if self.kernels == "auto":
                warnings.warn(f"{error}. Using the slower NumPy kernels.", RuntimeWarning, 4)
            isa = None
        target = Target(
            workers=usable_cores() if self.workers is None else int(self.workers),
            isa=None if self.kernels == "numpy" else isa,
            max_tile_elements=self.max_tile_elements and int(self.max_tile_elements),
            min_workers=0 if self.workers is None else None,
            memory_limit=_default_limit()
            if self.memory_limit is None
            else parse_bytes(self.memory_limit),
            caches=cache_sizes(),
            cores=usable_cores(),
        )
        return target, isa


def _default_limit() -> int:
    """Half of the available memory, cut to four binary digits so that plans repeat."""
    limit = available_memory() // 2
    dropped = max(limit.bit_length() - 4, 0)
    return limit >> dropped << dropped


def parse_bytes(limit: Any) -> int:
    """The bytes in a memory limit, which is a number or text with a unit.

    "2 GB" is decimal, while "2GiB" and "2g" (as in Docker) are binary.
    """
    count: Any = limit if isinstance(limit, Real) and not isinstance(limit, bool) else 0
    pattern = r"(\d+\.?\d*(?:e\d+)?|\.\d+) *(?:([kmgt])(ib|i|b)?|b|bytes)?"
    if isinstance(limit, str) and (match := re.fullmatch(pattern, limit.strip().lower())):
        power = " kmgt".index(match[2] or " ")
        count = float(match[1]) * (1000 if match[3] == "b" else 1024) ** power
    if not 1 <= count < 2**63:
        raise InputError(
            f'memory_limit must be a number of bytes, or text such as "512MiB", not {limit!r}'
        )
    return int(count)


def folder_setting(name: str, value: Any) -> Path | None:
    """The absolute path that a setting names, or None. Raises InputError if it is no path."""
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{name} must be a path or None, not {value!r}")
    try:
        return checked_path(name, value).absolute()
    except OSError as error:
        raise InputError(f"{name} is relative, and the current folder is gone: {value}") from error


def check_choice(name: str, value: Any, *choices: str) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


def check_timeout(timeout: Any) -> None:
    if timeout is not None and not (isinstance(timeout, Real) and float(timeout) > 0):
        raise InputError(f"timeout must be a positive number of seconds or None, not {timeout!r}")


def _is_writable_folder(path: Path) -> bool:
    """Whether files can be made in `path`.

    `os.access` comes first, since `is_dir` raises for a name that is too long or forbidden.
    """
    return os.access(path, os.W_OK | os.X_OK) and path.is_dir()


def _check_count(name: str, value: Any, least: int, most: int | None) -> None:
    if value is None:
        return
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_whole or value < least or (most is not None and value > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise InputError(f"{name} must be None or a whole number {bounds}, not {value!r}")
