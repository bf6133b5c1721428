"""Whatever goes wrong with a file becomes an InputError or a warning that names it."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from tilert.errors import InputError, RunTimeout
from tilert.extras import install_command

NOTABLE_BYTES = 64 << 20
"""Holding this much of a file outside the memory limit is worth a warning."""


def imported(module: str, purpose: str, extra: str) -> Any:
    """A module that an extra installs. The error for a missing one says how."""
    try:
        return import_module(module)
    except ImportError as error:
        missing = (error.name or module).partition(".")[0]
        advice = install_command(extra)
        raise InputError(f"{purpose} needs the package {missing}: {advice}") from None


def warn_if_notable(nbytes: int, message: str) -> None:
    """Warns with `message` if `nbytes`, which are held outside the memory limit, are many."""
    if nbytes >= NOTABLE_BYTES:
        warnings.warn(message, RuntimeWarning, 2)


@contextmanager
def failing_to(verb: str, place: object) -> Iterator[None]:
    """Turns any error in the block into the InputError "cannot VERB PLACE: cause".

    Decoders have no common error type: a damaged file can make them raise nearly any.
    """
    try:
        yield
    except RunTimeout:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        if isinstance(error, FileNotFoundError) and error.errno:  # Windows has several wordings.
            cause = os.strerror(error.errno)
        is_explained = isinstance(error, InputError | MemoryError) or getattr(error, "errno", None)
        if verb == "read" and not is_explained:
            cause = f"the file is damaged or cut off ({cause})"
        raise InputError(f"cannot {verb} {place}: {cause}") from error
