"""The arguments that commands share. A dataclass here is a group of options."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from enum import StrEnum
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tilert.formats import open_model
from tilert.model.base import Model, Options
from tilert.model.wrappers import wrapped
from tilert.session import Session
from tilert.session.settings import Settings

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="An ONNX or TFLite file.")]
Files = Annotated[
    list[str] | None,
    Argument(metavar="[NAME=]FILE", help="The inputs. Without any, they are random."),
]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="[NAME=]1x3x512x512", help="The shape of a random input."),
]
Runs = Annotated[int, Option(min=1, help="Timed runs, after one to warm up.")]


class Kernels(StrEnum):
    auto = "auto"
    native = "native"
    numpy = "numpy"


class Unsupported(StrEnum):
    error = "error"
    dummy = "dummy"


@dataclass(frozen=True)
class Execution:
    """The settings of a Session that say how it computes."""

    workers: Annotated[
        int | None,
        Option(min=0, help="Worker processes; 0 computes in this one. Default: by cores and work."),
    ] = None
    memory_limit: Annotated[
        str | None,
        Option(metavar="SIZE", help="Such as 512MiB or 2GB. Default: half of what is available."),
    ] = None
    spill_dir: Annotated[
        Path | None,
        Option(
            metavar="FOLDER", help="For tensors that exceed the limit. Default: a temporary one."
        ),
    ] = None
    kernels: Annotated[Kernels, Option(help="auto is native where that can run.")] = Kernels.auto
    winograd: Annotated[
        bool, Option(help="Without it, convolution is direct: slower, and a little more exact.")
    ] = True
    max_tile_elements: Annotated[int | None, Option(min=1, help="Caps a tile's output.")] = None
    seed: Annotated[
        int | None,
        Option(help="Seeds the model's random operators. Default: other numbers each run."),
    ] = None

    def __post_init__(self) -> None:
        """A wrong setting is a bad call, and must not be taken for a fault of each file."""
        Settings(**self._settings())

    def session(self, model: Any) -> Session:
        return Session(model, **self._settings())

    def _settings(self) -> dict[str, Any]:
        return vars(self) | {"kernels": self.kernels.value}


@dataclass(frozen=True)
class Loading:
    """The settings of a Session that say how the model is read, and the sizes that it takes."""

    any_size: Annotated[
        bool, Option("--any-size", help="Drop the sizes that the model declares.")
    ] = False
    unsupported: Annotated[
        Unsupported, Option(help="dummy stands dummy nodes in for unknown operators.")
    ] = Unsupported.error
    pad: Annotated[
        bool, Option("--pad", help="Mirror the edges up to a size that the model takes, and crop.")
    ] = False

    def open(self, path: Path, *, dequantize: bool = False) -> Model:
        stand_in = self.unsupported is Unsupported.dummy
        model = open_model(path, Options(any_size=self.any_size, stand_in=stand_in))
        return wrapped(model, pad=self.pad, dequantize=dequantize)


@dataclass(frozen=True)
class Scaling:
    """What is done to a file's axes and values before the model gets them."""

    mean: Annotated[
        str | None,
        Option(metavar="N[,N,N]|auto", help="A float input is (pixel - mean) / std. Default: 0."),
    ] = None
    std: Annotated[
        str | None,
        Option(metavar="N[,N,N]|auto", help="Default: 255 for an 8-bit image, 1 for an array."),
    ] = None
    percentiles: Annotated[
        str | None, Option(metavar="LOW,HIGH", help="Map these two of each channel to 0 and 1.")
    ] = None
    resize: Annotated[
        bool, Option("--resize", help="Stretch an image to the size that the model takes.")
    ] = False
    axes: Annotated[
        str | None, Option(metavar="LETTERS", help="The file's axes, from b t c z y x: zcyx, say.")
    ] = None
    model_axes: Annotated[
        str | None, Option(metavar="LETTERS", help="The model's, where its sizes do not tell.")
    ] = None
    channels: Annotated[
        str | None, Option(metavar="N[,N,N]", help="The channels to feed, from 0, in this order.")
    ] = None

    def given(self) -> dict[str, Any]:
        """As keywords of `tilert.predict`. An empty text counts as none."""
        return {name: value or None for name, value in vars(self).items()}


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of each dataclass among the parameters, as options of their own."""
    groups: dict[str, Any] = {}
    flat: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            flat += inspect.signature(groups[name]).parameters.values()
        else:
            flat.append(parameter)

    @wraps(command)
    def gather(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(*map(given.pop, inspect.signature(group).parameters))
        command(**given)

    signature = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])
    vars(gather)["__signature__"] = signature
    gather.__annotations__ = {p.name: p.annotation for p in flat}
    return gather
