"""ONNX Runtime's exception classes, and errors that are one of those and one of tilert's at once.

The two families do not map onto each other: `Fail` may be a bad model or a bad input, and an
`InputError` may be a `Fail` or an `InvalidArgument`. So a class is made for each pair that occurs.
"""

from functools import cache
from typing import Any

from tilert.errors import InputError, TilertError


class Fail(TilertError):
    """A model does not work, or not with these inputs, or its run was ended."""


class InvalidArgument(TilertError):
    """A name, type, shape or index is wrong."""


class NoSuchFile(TilertError):
    """There is no file at the model's path."""


class InvalidProtobuf(TilertError):
    """A file is not a model."""


class InvalidGraph(TilertError):
    """A node breaks ONNX's definition of its operator."""


class NotImplemented(TilertError):
    """A model is valid, but needs something that is missing here."""


class RuntimeException(TilertError):
    """A kernel raised an error, or its worker died."""


# Nothing in tilert raises the rest. Programs name them in `except` clauses.


class NoModel(TilertError):
    """A session has no model."""


class ModelLoaded(TilertError):
    """A session has a model already."""


class ModelLoadCanceled(TilertError):
    """The loading of a model was cancelled."""


class ModelRequiresCompilation(TilertError):
    """A model has not been compiled for its device."""


class NotFound(TilertError):
    """Something that was looked up does not exist."""


class EngineError(TilertError):
    """A device's engine failed."""


class EPFail(TilertError):
    """An execution provider failed."""


class DeviceReset(TilertError):
    """A device was reset."""


def also(kind: type[Exception], error: TilertError) -> TilertError:
    """A copy of `error` that is an instance of `kind` too, the class that ONNX Runtime raises."""
    if isinstance(error, kind):
        return error
    own = getattr(error, "_tilert_class", type(error))
    return restore(kind, own, error.args, vars(error)).with_traceback(error.__traceback__)


def runtime_error(message: str) -> TilertError:
    """An InputError for a wrong call, for which ONNX Runtime raises a plain RuntimeError."""
    return also(RuntimeError, InputError(message))


def restore(kind: type, own: type, args: tuple[Any, ...], state: dict[str, Any]) -> TilertError:
    """Makes an error of both classes. Pickles call this by name."""
    error = _joined(kind, own)(*args)
    vars(error).update(state)
    return error


@cache
def _joined(kind: type, own: type) -> type[TilertError]:
    def reduce(error: TilertError) -> tuple[Any, ...]:
        return restore, (kind, own, error.args, vars(error))

    members = {"__module__": __name__, "__reduce__": reduce, "_tilert_class": own}
    return type(kind.__name__, (kind,) if issubclass(kind, own) else (own, kind), members)
