"""The options of `tilert.predict`. Each is given as a Python value, or as the text of its flag."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import isfinite
from operator import index
from typing import Any, Literal, NamedTuple, Self, TypeVar

import numpy as np

from tilert.dtypes import DType
from tilert.errors import InputError
from tilert.storage.metadata import AXES

Parsed = TypeVar("Parsed")
Statistic = tuple[float, ...] | Literal["auto"]
"""A mean or a deviation: one number, one for each channel, or "auto" to measure the input."""
Window = tuple[tuple[str, int | None, int | None], ...]
"""Some axes, each by its letter, with the start and the stop of a slice."""


class Step(NamedTuple):
    """A step after the model."""

    name: str
    threshold: float = 0

    @property
    def gives_labels(self) -> bool:
        return self.name in ("argmax", "threshold")


@dataclass(frozen=True)
class Options:
    mean: Statistic | None = None
    std: Statistic | None = None
    resize: bool = False
    axes: str | None = None
    model_axes: str | None = None
    channels: tuple[int, ...] | None = None
    percentiles: tuple[float, ...] | None = None
    patch: tuple[int, ...] | Literal["model"] | None = None
    overlap: float = 0.25
    post: tuple[Step, ...] = ()
    dtype: DType | None = None
    out_scale: float | None = None
    keep_alpha: bool = False
    window: Window = ()

    @classmethod
    def checked(cls, **given: Any) -> Self:
        """Raises InputError for an option that is wrong in itself. None stands for the default."""
        given = {name: value for name, value in given.items() if value is not None}
        self = cls(**{name: _checked(name, value) for name, value in given.items()})
        if self.std != "auto" and 0 in (self.std or ()):
            raise InputError("--std may not be 0")
        if self.resize and self.patch:
            raise InputError("--resize and --patch exclude each other")
        if "overlap" in given and not self.patch:
            raise InputError("--overlap is for --patch")
        return self

    @property
    def scales(self) -> bool:
        """Whether the user has said how to scale the values."""
        return bool(self.mean or self.std or self.percentiles)

    @property
    def gives_labels(self) -> bool:
        return bool(self.post) and self.post[-1].gives_labels


def _checked(name: str, value: Any) -> Any:
    parse, expected = _RULES[name]
    try:
        return parse(value)
    except (TypeError, ValueError, AttributeError, SyntaxError):  # The last is from np.dtype.
        raise InputError(
            f"--{name.replace('_', '-')} takes {expected}, not {value!s:.80}"
        ) from None


def _valid_if(value: Parsed, is_valid: object) -> Parsed:
    if not is_valid:
        raise ValueError(value)
    return value


def _items(value: Any, separator: str = ",") -> list[Any]:
    items = value.split(separator) if isinstance(value, str) else np.ravel(value).tolist()
    return _valid_if(items, items)


def _integer(value: Any) -> int:
    return int(value) if isinstance(value, str) else index(value)


def _number(value: Any) -> float:
    return _valid_if(number := float(value), isfinite(number))


def _flag(value: Any) -> bool:
    return bool(_valid_if(value, isinstance(value, bool | np.bool_)))


def _statistic(value: Any) -> Statistic:
    return (
        "auto" if isinstance(value, str) and value == "auto" else tuple(map(_number, _items(value)))
    )


def _letters(value: Any) -> str:
    letters: str = value.lower()
    return _valid_if(letters, letters and len(set(letters) & set(AXES)) == len(letters))


def _channels(value: Any) -> tuple[int, ...]:
    return _valid_if(numbers := tuple(map(_integer, _items(value))), min(numbers) >= 0)


def _percentiles(value: Any) -> tuple[float, ...]:
    low, high = map(_number, _items(value))
    return _valid_if((low, high), 0 <= low < high <= 100)


def _patch(value: Any) -> Any:
    if isinstance(value, str) and value == "model":
        return value
    return _valid_if(sizes := tuple(map(_integer, _items(value, "x"))), min(sizes) > 0)


def _post(value: Any) -> tuple[Step, ...]:
    steps = []
    for text in [value] if isinstance(value, str) else value:
        name, _, number = text.partition(":")
        is_plain = text in ("sigmoid", "softmax", "argmax")
        steps.append(
            Step(text) if is_plain else Step(_valid_if(name, name == "threshold"), _number(number))
        )
    return _valid_if(tuple(steps), not any(step.gives_labels for step in steps[:-1]))


def _dtype(value: Any) -> DType:
    dtype: DType = np.dtype(value).newbyteorder("=")
    return _valid_if(dtype, dtype.itemsize <= {"i": 4, "u": 4, "f": 8}.get(dtype.kind, 0))


def _window(value: Any) -> Window:
    if isinstance(value, Mapping):
        cuts = [
            (axis, _valid_if(x, x.step in (None, 1)).start, x.stop) for axis, x in value.items()
        ]
    else:
        cuts = [(axis, *span.split(":")) for axis, span in (x.split("=") for x in value.split(","))]

    def edge(cell: Any) -> int | None:
        return None if cell in (None, "") else _integer(cell)

    window = tuple((_letters(axis.strip()), edge(start), edge(stop)) for axis, start, stop in cuts)
    letters = "".join(axis for axis, *_ in window)
    return _valid_if(window, len(set(letters) - {"c"}) == len(letters) == len(window))


_LETTERS = f"a letter for each axis, out of {' '.join(AXES)}, and none twice"
_STATISTIC = 'a number, one for each channel (1,2,3) or "auto"'
_RULES: dict[str, tuple[Callable[[Any], Any], str]] = {
    "mean": (_statistic, _STATISTIC),
    "std": (_statistic, _STATISTIC),
    "resize": (_flag, "True or False"),
    "axes": (_letters, _LETTERS),
    "model_axes": (_letters, _LETTERS),
    "channels": (_channels, "numbers from 0 on, such as 3,2,1"),
    "percentiles": (_percentiles, "two rising numbers from 0 to 100, such as 1,99.8"),
    "patch": (_patch, 'a size such as 256 or 96x96x96, or "model"'),
    "overlap": (
        lambda x: _valid_if(share := _number(x), 0 <= share < 1),
        "a share from 0 to below 1",
    ),
    "post": (_post, "sigmoid, softmax, and as the last step argmax or threshold:T"),
    "dtype": (_dtype, "a float type, or an integer type of up to 32 bits, such as uint16"),
    "out_scale": (_number, "a finite number"),
    "keep_alpha": (_flag, "True or False"),
    "window": (_window, "slices of axes other than c, such as y=0:512,x=1024:2048"),
}
"""For each option, the function that converts it, and what an error says that it takes."""
