"""Serves the private names that pickles of format version 1 hold, from where they now live.

Those pickles name modules that are gone. `import tilert` appends a finder to `sys.meta_path`, which
Python asks only for a module that it cannot find, so nothing is loaded until such a pickle is.
"""

from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

OLD_PATHS: dict[str, tuple[str, dict[str, str]]] = {
    "graph.arguments": ("model.arguments", {}),
    "graph.builder": ("builder.graph", {"Builder": "GraphBuilder"}),
    "graph.compose": ("lowering.compose", {}),
    "graph.custom": ("builder.custom", {}),
    "graph.layers": ("builder.layers", {}),
    "graph.model": ("model.base", {}),
    "graph.nesting": ("builder.nesting", {}),
    "graph.recorder": ("builder.recorder", {}),
    "graph.recording": ("builder.recording", {"Call": "Version1Call"}),
    "kernels.program": ("kernels.instructions", {"Step": "Instruction"}),
    "ops.custom": ("ops.custom", {"Portable": "PicklableFunction"}),
    "ops.rows": ("ops.rows", {"Accumulate": "Cumulative", "Locate": "ArgExtreme"}),
    "ops.selection": (
        "ops.selection",
        {"LocateMaxima": "MaxPoolIndices", "Suppress": "NonMaxSuppression"},
    ),
}
"""For each old module of tilert, the module that took its place, and the classes' new names."""


class OldModuleFinder:
    """Finds and loads a module that has moved, as one that forwards to its new place."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        is_old = name.startswith("tilert.") and name.removeprefix("tilert.") in OLD_PATHS
        return ModuleSpec(name, self) if is_old else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leaves it to Python to make an empty module."""

    def exec_module(self, module: ModuleType) -> None:
        """Also gives every renamed class its old name, in the modules that have not moved too.

        Python never asks this finder for those, but a pickle that needs one of their old names
        always names a moved module first.
        """
        for home, renamed in OLD_PATHS.values():
            names = vars(import_module(f"tilert.{home}"))
            names.update({old: names[new] for old, new in renamed.items()})
        home, _ = OLD_PATHS[module.__name__.removeprefix("tilert.")]
        vars(module)["__getattr__"] = partial(getattr, import_module(f"tilert.{home}"))
