"""Runs a program that was written for ONNX Runtime on tilert, unchanged."""

import os
import pkgutil
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from tilert.ort.installation import install
from tilert.ort.real_package import CHILD_PATH

USAGE = """\
usage: python -m tilert.ort SCRIPT [ARGUMENT ...]
       python -m tilert.ort -m MODULE [ARGUMENT ...]

Runs a Python program so that `import onnxruntime` gives tilert.ort, in its child processes too."""


def main(arguments: list[str]) -> None:
    match arguments:
        case ["-h" | "--help", *_]:
            print(USAGE)
        case ["-m", module, *rest]:
            _install_for_children_too()
            if not _is_module(module):
                _refuse(f"there is no module {module!r}")
            sys.argv[:] = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_] if not script.startswith("-"):
            if not Path(script).exists():
                _refuse(f"there is no file {script!r}")
            _put_on_path(script)
            _install_for_children_too()
            sys.argv[:] = arguments
            runpy.run_path(script, run_name="__main__")
        case _:
            _refuse("name a script, or a module after -m")


def _put_on_path(script: str) -> None:
    """Starts `sys.path` as `python SCRIPT` does, in place of the folder that `-m` has put there."""
    if not sys.flags.safe_path:
        is_package = pkgutil.get_importer(script) is not None  # runpy adds a folder or zip itself.
        sys.path[:1] = [] if is_package else [str(Path(script).resolve().parent)]


def _install_for_children_too() -> None:
    """`subprocess` passes the variable on, and `multiprocessing` passes `sys.path`."""
    install()
    sys.path.insert(0 if sys.flags.safe_path else 1, CHILD_PATH)
    paths = CHILD_PATH, os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def _is_module(name: str) -> bool:
    try:
        return find_spec(name) is not None
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return False
        raise


def _refuse(reason: str) -> NoReturn:
    print(f"{USAGE}\n\nerror: {reason}", file=sys.stderr)
    raise SystemExit(2)


if __name__ == "__main__":
    main(sys.argv[1:])
