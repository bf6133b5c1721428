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
    Option(
        "--shape",
        metavar="[NAME=]1x3x512x512",
        help="The shape of an input that is not read from a file, where the model leaves it open.",
    ),
]
Runs = Annotated[int, Option(min=1, metavar="N", help="Timed runs, after one to warm up.")]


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
        Option(
            min=0,
            metavar="N",
            help="Worker processes; 0 computes in this process. "
            "Default: the usable cores, or fewer for small work.",
        ),
    ] = None
    memory_limit: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            help="The memory that a run may add, such as 512MiB or 2GB. "
            "Default: half of what is available.",
        ),
    ] = None
    spill_dir: Annotated[
        Path | None,
        Option(
            metavar="FOLDER",
            help="Where tensors go that exceed the memory limit. Default: a temporary folder.",
        ),
    ] = None
    kernels: Annotated[
        Kernels,
        Option(
            help="Generated machine code, or the slower NumPy. auto is native where that can run."
        ),
    ] = Kernels.auto
    winograd: Annotated[
        bool,
        Option(
            help="Use Winograd's algorithm for 3x3 convolutions: faster, and a little less exact."
        ),
    ] = True
    max_tile_elements: Annotated[
        int | None, Option(min=1, metavar="N", help="Cut the work into tiles of at most this size.")
    ] = None
    seed: Annotated[
        int | None,
        Option(
            metavar="N", help="Seed the model's random operators. Default: new numbers in each run."
        ),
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
        bool, Option("--any-size", help="Accept other input sizes than the model was exported for.")
    ] = False
    unsupported: Annotated[
        Unsupported,
        Option(
            help="dummy puts placeholders in for unknown operators, "
            "so that the rest can be planned and profiled."
        ),
    ] = Unsupported.error
    pad: Annotated[
        bool,
        Option(
            "--pad",
            help="Mirror the input's edges up to a size that the model takes, and crop the result.",
        ),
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
        Option(
            metavar="N[,N,N]|auto",
            help="The model gets (x - mean) / std. auto measures it on the input. Default: 0.",
        ),
    ] = None
    std: Annotated[
        str | None,
        Option(
            metavar="N[,N,N]|auto",
            help="See --mean. Default: 255 for an 8-bit image, 1 for an array.",
        ),
    ] = None
    percentiles: Annotated[
        str | None,
        Option(
            metavar="LOW,HIGH", help="Scale each channel so that these percentiles become 0 and 1."
        ),
    ] = None
    resize: Annotated[
        bool, Option("--resize", help="Stretch an image to the size that the model takes.")
    ] = False
    axes: Annotated[
        str | None,
        Option(
            metavar="LETTERS",
            help="The file's axes, such as zcyx: b(atch), t(ime), c(hannels), z, y, x.",
        ),
    ] = None
    model_axes: Annotated[
        str | None,
        Option(
            metavar="LETTERS",
            help="The model's axes, such as bcyx. Default: guessed from its sizes.",
        ),
    ] = None
    channels: Annotated[
        str | None,
        Option(metavar="N[,N,N]", help="The channels to feed, counted from 0, in this order."),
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
