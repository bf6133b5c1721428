"""A process holds a model's weights once, and needs little more to make them."""

import subprocess
import sys

import numpy as np
import pytest

from tests.formats.onnx.models import parse
from tests.formats.tflite.files import Operator, Tensor, options
from tests.releases import needs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

SCRIPT = """
import os, pickle, sys
import numpy as np
import tilert

def kibibytes(name):
    return int(open("/proc/self/status").read().partition(name + ":")[2].split()[0])

def answer(session):
    (y,) = session.run(np.ones(session.inputs[0].shape, np.float32)).values()
    return y

small, large = sys.argv[1:]
answer(tilert.Session(small, workers=0))
before = kibibytes("VmRSS")
session = tilert.Session(large, workers=0)
os.remove(large)
y = answer(session)
weights = session.plan().weight_bytes
print(*((kibibytes(name) - before << 10) - weights for name in ("VmRSS", "VmHWM")))
assert (answer(pickle.loads(pickle.dumps(session))) == y).all()
"""


def onnx_file(cells):
    graph = "(float[1, 2048] x) => (float[1, N] y) { w = DequantizeLinear(q, s) y = MatMul(x, w) }"
    return parse(graph, q=cells.T, s=np.float32(0.5)).SerializeToString()


def tflite_file(cells):
    inputs = [Tensor(np.ones((1, 2048), np.float32)), Tensor(cells, 0.5, stored=True), None]
    return Operator("FULLY_CONNECTED", inputs, options("FullyConnected")).alone()[0]


@pytest.mark.parametrize("file_of", [onnx_file, tflite_file])
def test_a_large_weight_is_held_once(file_of, tmp_path):
    if file_of is onnx_file:
        needs(protobuf="7.37")  # Releases 4 and 5 copy a mapped file to parse it.
    cells = np.random.default_rng(0).integers(-127, 128, (12288, 2048), np.int8)
    (small := tmp_path / "small").write_bytes(file_of(cells[:192]))
    (large := tmp_path / "large").write_bytes(file_of(cells))
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT, small, large], timeout=120)
    lasting, peak = map(int, printed.split())
    assert lasting < cells.nbytes / 2
    assert peak < cells.nbytes * 1.5
