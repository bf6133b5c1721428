"""Checks a Session's settings, and turns them into what the scheduler plans for."""

import warnings
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from tilert.errors import InputError, UnsupportedError
from tilert.host import usable_cores
from tilert.kernels.native.compiler import host_isa
from tilert.kernels.native.isa import Isa
from tilert.scheduler.schedule import Target

MAX_WORKERS = 1024
"""More is a slip of the hand: every worker is a Python process."""


@dataclass(frozen=True)
class Settings:
    workers: int | None
    kernels: str
    max_tile_elements: int | None

    def __post_init__(self) -> None:
        _check_count("workers", self.workers, 0, MAX_WORKERS)
        _check_count("max_tile_elements", self.max_tile_elements, 1, None)
        check_choice("kernels", self.kernels, "auto", "native", "numpy")

    def resolve(self) -> tuple[Target, Isa | None]:
        """What to plan for on this host, and what it can compile for, if anything."""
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
        )
        return target, isa


def check_choice(name: str, value: Any, *choices: str) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


def check_timeout(timeout: Any) -> None:
    if timeout is not None and not (isinstance(timeout, Real) and float(timeout) > 0):
        raise InputError(f"timeout must be a positive number of seconds or None, not {timeout!r}")


def _check_count(name: str, value: Any, least: int, most: int | None) -> None:
    if value is None:
        return
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_whole or value < least or (most is not None and value > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise InputError(f"{name} must be None or a whole number {bounds}, not {value!r}")
