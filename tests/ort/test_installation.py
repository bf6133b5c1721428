"""`install` and `python -m tilert.ort`, each in a process of its own."""

from textwrap import dedent

import pytest

from tests.hosts.programs import printed
from tests.ort.both import onnx_bytes
from tests.releases import needs
from tilert.ort.__main__ import main

WITHOUT_THE_REAL_PACKAGE = """
import importlib.metadata, importlib.util, os, sys
import tilert.ort
assert not {"onnx", "llvmlite", "tilert.session"} & set(sys.modules)
sys.path[:] = [x for x in sys.path if not os.path.isdir(os.path.join(x, "onnxruntime"))]
assert not importlib.util.find_spec("onnxruntime")

tilert.ort.install()
tilert.ort.install()
import onnxruntime.capi._pybind_state as state
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
import onnxruntime
assert onnxruntime is tilert.ort and InferenceSession is tilert.ort.InferenceSession
assert state.Fail is Fail and issubclass(Fail, tilert.TilertError)
assert importlib.util.find_spec("onnxruntime") and importlib.util.find_spec("onnxruntime.capi")
assert not importlib.util.find_spec("onnxruntime.quantization")
assert not hasattr(onnxruntime, "quantization") and not hasattr(state, "quantize_matmul_4bits")
try:
    import onnxruntime.options
except ModuleNotFoundError:
    print(importlib.metadata.version("onnxruntime") == onnxruntime.__version__)
"""

AFTER_THE_REAL_PACKAGE = """
import warnings, onnxruntime as real, tilert.ort
with warnings.catch_warnings(record=True) as caught:
    tilert.ort.install()
import onnxruntime
from onnxruntime.capi._pybind_state import quantize_matmul_4bits
assert quantize_matmul_4bits is real.capi._pybind_state.quantize_matmul_4bits
print(onnxruntime.__name__, *(x.message for x in caught))
"""

TOOLS = """
import sys, tilert.ort
tilert.ort.install()
from onnxruntime import quantization
from onnxruntime.capi._pybind_state import quantize_matmul_4bits
import onnxruntime.quantization.calibrate as calibrate
assert calibrate.onnxruntime is tilert.ort
quantization.quantize_dynamic(sys.argv[1], sys.argv[2])
print(*{node.op_type for node in calibrate.onnx.load(sys.argv[2]).graph.node})
"""

PROGRAM = """
import multiprocessing, subprocess, sys
import neighbour, onnxruntime

def report():
    print("spawned", onnxruntime.__name__, flush=True)

if __name__ == "__main__":
    print(sys.argv[0] == __file__, *sys.argv[1:], onnxruntime.__name__, flush=True)
    (child := multiprocessing.get_context("spawn").Process(target=report)).start()
    child.join()
    subprocess.run([sys.executable, "-c", "import onnxruntime.capi as c; print(c.__name__)"])
"""


def test_without_the_real_package_it_looks_installed_and_imports_little():
    assert printed("-c", WITHOUT_THE_REAL_PACKAGE) == "True"


def test_after_the_real_package_it_takes_over_and_warns():
    said = printed("-c", AFTER_THE_REAL_PACKAGE)
    assert said.startswith("tilert.ort ONNX Runtime was imported before")


def test_the_real_packages_tools_still_work(tmp_path):
    needs(onnxruntime="1.32")  # The tools of older releases import SymPy.
    model = onnx_bytes(
        "(float[1, 2] x) => (float[1, 2] y) <float[2, 2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }"
    )
    (tmp_path / "in.onnx").write_bytes(model)
    quiet = "import logging; logging.disable()"
    nodes = printed("-c", quiet + TOOLS, tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert "MatMulInteger" in nodes.split()


def test_a_script_and_its_children_get_tilert(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "neighbour.py").touch()
    assert printed("-m", "tilert.ort", tmp_path / "program.py", "-m", "--help") == dedent("""\
        True -m --help tilert.ort
        spawned tilert.ort
        tilert.ort.capi""")


def test_a_module_gets_tilert(tmp_path):
    text = "import sys, onnxruntime; print(__name__, *sys.argv[1:], onnxruntime.__name__)"
    (tmp_path / "program.py").write_text(text)
    said = printed("-m", "tilert.ort", "-m", "program", "a", cwd=tmp_path)
    assert said == "__main__ a tilert.ort"


@pytest.mark.parametrize("arguments", [[], ["-m"], ["--fast", "a.py"], ["absent.py"]])
def test_a_wrong_command_shows_the_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: python -m tilert.ort SCRIPT" in capsys.readouterr().err
