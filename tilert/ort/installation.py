"""`install`, which makes `import onnxruntime` give `tilert.ort`.

| module | comes from |
|---|---|
| `onnxruntime`, and those in `tilert/ort/capi` | tilert: they are the very same module objects |
| any other, such as `onnxruntime.quantization` | the real package, if that is installed |
"""

import sys
import warnings
from collections.abc import Iterator
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from tilert.ort import real_package
from tilert.ort.real_package import NAME

OWN_SUBMODULES = (
    "",
    ".capi",
    ".capi._pybind_state",
    ".capi.onnxruntime_inference_collection",
    ".capi.onnxruntime_pybind11_state",
)


def install() -> None:
    """From now on, `import onnxruntime` and its inference submodules give tilert's in this process.

    Call it before anything imports ONNX Runtime. It warns if that has happened already.
    """
    own = {NAME + suffix: import_module(f"tilert.ort{suffix}") for suffix in OWN_SUBMODULES}
    earlier = {name: sys.modules.get(name) for name in own}
    if hasattr(earlier[NAME], "InferenceSession") and not real_package.is_replaced():
        warnings.warn(
            "ONNX Runtime was imported before tilert.ort.install(), and modules that hold it go on "
            "using it. Call install() first, or start the program with `python -m tilert.ort`.",
            RuntimeWarning,
            stacklevel=2,
        )
        real_package.displaced.update({name: x for name, x in earlier.items() if x})
    sys.modules.update(own)
    if _ModuleFinder not in sys.meta_path:
        sys.meta_path.insert(0, _ModuleFinder)
        sys.meta_path.append(_DistributionFinder)


class _ModuleFinder:
    """Looks for submodules in the real package. Python would look among tilert's own files."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.rpartition(".")[0] not in (NAME, f"{NAME}.capi") or not real_package.is_replaced():
            return None
        if spec := real_package.find_submodule(name):
            return spec
        # `importlib.util.find_spec` must be able to answer None, so a missing name is left to
        # Python, unless one of tilert's own files has that name.
        if PathFinder.find_spec(name, sys.modules[name.rpartition(".")[0]].__path__):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return None


class _DistributionFinder:
    """Answers `importlib.metadata.version("onnxruntime")`, by which libraries test for it.

    The real package answers for itself if it is installed.
    """

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        return None

    @staticmethod
    def find_distributions(context: Any = None) -> Iterator[Any]:
        if (getattr(context, "name", None) or "").lower() == NAME and not real_package.folders():
            from tilert.ort.distribution import StandInDistribution

            yield StandInDistribution()
