"""`InferenceSession`, the class through which a program loads a model and runs it."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from tilert.ort.environment import CPU, warn_unless_cpu
from tilert.ort.io_binding import IOBinding
from tilert.ort.metadata import ModelMetadata, NodeArg
from tilert.ort.options import RunOptions, SessionOptions, own_options
from tilert.ort.values import OrtValue
from tilert.region import Array


class InferenceSession:
    """A model, ready to run. It can be pickled, used after `fork`, and called from threads.

    `path_or_bytes` may be anything that a `tilert.Session` takes. Further keywords are that class's
    settings, such as `memory_limit` and `custom_ops`.
    """

    _model_path: str | None = None

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **keywords: Any,
    ) -> None:
        from tilert.ort.loading import session_settings
        from tilert.ort.runner import Runner

        warn_unless_cpu(providers)
        self._options = options = own_options(sess_options)
        self._runner = Runner.open(path_or_bytes, options, session_settings(options, keywords))
        if isinstance(path_or_bytes, str | os.PathLike):
            self._model_path = os.fspath(path_or_bytes)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Array]:
        """The outputs in the order of their names, or all of them if there are no names."""
        return self._runner.run(output_names, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        arrays = self._runner.run(output_names, input_dict_ort_values, run_options)
        return list(map(OrtValue, arrays))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Array], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Returns at once. Another thread then calls `callback(outputs, user_data, error)`.

        `error` is a message, or "" if the run succeeded. The arrays of the feed must not change
        until then.
        """
        from tilert.ort import background

        self._runner.require_inputs(input_feed)
        names = list(output_names) if isinstance(output_names, list) else output_names
        run = partial(self._runner.run, names, dict(input_feed), run_options)
        background.start(run, callback, user_data)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        iobinding._run(self, run_options)

    def get_inputs(self) -> list[NodeArg]:
        return list(self._runner.description.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._runner.description.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default, which a feed may name or leave out."""
        return list(self._runner.description.optional_inputs)

    def get_modelmeta(self) -> ModelMetadata:
        return self._runner.description.metadata()

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Any] | None = None
    ) -> None:
        warn_unless_cpu(providers)

    def enable_fallback(self) -> None:
        """Does nothing, since there is one provider."""

    disable_fallback = enable_fallback

    def end_profiling(self) -> str:
        """Writes the profile, and returns its file's name, or "" if none is being recorded."""
        return self._runner.profiler.finish() if self._runner.profiler else ""

    def get_profiling_start_time_ns(self) -> int:
        return self._runner.profiler.start_ns if self._runner.profiler else 0

    # ONNX Runtime calls these private, but programs read them.
    _inputs_meta = property(get_inputs)
    _outputs_meta = property(get_outputs)
    _overridable_initializers = property(get_overridable_initializers)
    _model_meta = property(get_modelmeta)
    _sess_options = property(get_session_options)
    _providers = property(get_providers)
    _provider_options = property(get_provider_options)

    @property
    def _model_bytes(self) -> bytes | None:
        from tilert.ort.saving import model_bytes

        return None if self._model_path else model_bytes(self._runner.model)

    def __getstate__(self) -> dict[str, Any]:
        """Every release stores `_options` and `_session`. A copy records no profile."""
        state = vars(self) | {"_session": self._runner.session}
        del state["_runner"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        from tilert.ort.runner import Runner

        own = {name: x for name, x in state.items() if name not in ("_session", "_proto")}
        vars(self).update(own, _runner=Runner(state["_session"], state["_options"]))
