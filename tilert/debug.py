"""Prints plans and generated code on stderr, as far as the variable TILERT_DEBUG asks."""

import os
import sys
from collections.abc import Callable
from enum import IntEnum


class Level(IntEnum):
    """The values of TILERT_DEBUG. Each level also shows all that the lower ones do."""

    PLANS = 1
    KERNELS = 2
    IR = 3
    ASSEMBLY = 4


def show(level: Level, text: Callable[[], object]) -> None:
    """Prints `text()` if TILERT_DEBUG is at least `level`."""
    setting = os.environ.get("TILERT_DEBUG", "")
    if setting.isdecimal() and int(setting) >= level:
        print(text(), file=sys.stderr)
