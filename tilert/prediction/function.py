"""`tilert.predict`: what `tilert run` does for one file, as a function."""

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

from numpy.typing import DTypeLike

from tilert.errors import InputError
from tilert.formats import checked_flag, checked_options, open_model
from tilert.model.arguments import Outputs, by_port, output_names
from tilert.model.wrappers import wrapped
from tilert.prediction.options import Options
from tilert.prediction.predictor import Predictor
from tilert.session import Session
from tilert.session.destinations import by_name
from tilert.session.progress import Report
from tilert.session.settings import check_choice

Numbers = float | Sequence[float] | Literal["auto"] | None


def predict(
    model: Any,
    source: Any,
    destination: Any = None,
    *,
    axes: str | None = None,
    model_axes: str | None = None,
    channels: Sequence[int] | None = None,
    percentiles: Sequence[float] | None = None,
    mean: Numbers = None,
    std: Numbers = None,
    resize: bool = False,
    pad: bool = False,
    patch: int | Sequence[int] | Literal["model"] | None = None,
    overlap: float | None = None,
    dequantize: bool = False,
    post: str | Sequence[str] | None = None,
    dtype: DTypeLike | None = None,
    out_scale: float | None = None,
    keep_alpha: bool = False,
    window: Mapping[str, slice] | None = None,
    resume: bool = False,
    timeout: float | None = None,
    progress: bool | Report | None = None,
    **settings: Any,
) -> Outputs:
    """Runs a model from a source to a destination, which takes over the source's metadata.

    Returns what `Session.run` would with `into=destination`.

    Args:
        model: What a Session takes.
        source: A path, a URL or an array; for several inputs, a dict or a tuple of them.
        destination: A path or an array; for several outputs, a tuple, or a dict of those that are
            wanted. None returns arrays.
        axes: The source's axes, from the letters b t c z y x, where it does not name them rightly.
        model_axes: The model's, where its sizes do not tell. It runs once for each index of an axis
            that it lacks.
        channels: The channels to feed, counted from 0, in this order.
        percentiles: Two percentiles of the whole source, which become 0 and 1 in each channel.
        mean, std: The model gets (x - mean) / std. A number, one for each channel, or "auto".
        resize: Stretches a picture to the size that the model takes.
        pad, dequantize, timeout, progress: As for `Session.run`.
        patch: Runs the model on patches of this size, or of its own, and blends them. That is not
            the result of running it on the whole source.
        overlap: The share of a patch that the next one covers too; by default 0.25.
        post: Steps after the model: "sigmoid", "softmax", "argmax", "threshold:T".
        dtype: The stored type. Real values become clip(round(y * out_scale)) in an integer type.
        out_scale: By default the largest value of that type.
        keep_alpha: Carries a picture's alpha over to the result, resized to fit.
        window: Slices by axis, in cells of the source. The result is that part of the whole one.
        resume: Keeps an unfinished Zarr result in NAME.partial, and goes on from it.
        settings: Those of a Session, such as `memory_limit` and `any_size`.
    """
    options = Options.checked(
        axes=axes,
        model_axes=model_axes,
        channels=channels,
        percentiles=percentiles,
        mean=mean,
        std=std,
        resize=resize,
        patch=patch,
        overlap=overlap,
        post=post,
        dtype=dtype,
        out_scale=out_scale,
        keep_alpha=keep_alpha,
        window=window,
    )
    if unknown := settings.keys() - inspect.signature(Session).parameters.keys():
        raise TypeError(f"predict() got an unexpected keyword argument {min(unknown)!r}")
    unsupported = settings.pop("unsupported", "error")
    check_choice("unsupported", unsupported, "error", "dummy")
    reading = settings.pop("any_size", False), settings.pop("custom_ops", None)
    loaded = open_model(model, checked_options(*reading, stand_in=unsupported == "dummy"))
    loaded = wrapped(
        loaded, pad=checked_flag("pad", pad), dequantize=checked_flag("dequantize", dequantize)
    )

    names = [port.name for port in loaded.inputs]
    sources = dict(zip(names, by_port(loaded.inputs, source), strict=True))
    wanted = output_names(loaded, list(destination) if isinstance(destination, Mapping) else None)
    if not wanted:
        raise InputError("the destination names no output")
    places = by_name(destination, wanted)
    with Predictor(loaded, options, partial(Session, **settings)) as predictor:
        targets = [(name, places.get(name)) for name in wanted]
        job = predictor.prepare(sources, targets, resume=checked_flag("resume", resume))
        results = job.session.run(
            job.feed.arrays, into=job.into, timeout=timeout, progress=progress
        )
    for file in job.files:
        file.warn_of_losses()
    return Outputs(
        {name: results[output] for name, output in zip(wanted, job.outputs, strict=True)},
        loaded.outputs,
    )
