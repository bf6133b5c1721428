"""How a ConstantStore makes constants, and what a Plan says of them."""

from dataclasses import dataclass

import numpy as np
import pytest

import tilert
from tests.formats.onnx.models import parse
from tilert.ops.base import TensorSpec
from tilert.runtime.constants import ConstantStore


@dataclass
class Filled:
    """A recipe of `size` bytes that all equal `size`. It notes in `log` that it was followed."""

    size: int
    log: list

    @property
    def spec(self):
        return TensorSpec((self.size,), np.dtype(np.uint8))

    def write(self, out):
        self.log.append(self.size)
        out[...] = self.size


def test_the_largest_constant_is_made_first_and_there_is_a_pause_before_each_other():
    log = []
    recipes = {bytes([size]): Filled(size, log) for size in (2, 9, 5)}
    ConstantStore().get(recipes, lambda: log.append("pause"))
    assert log == [9, "pause", 5, "pause", 2]


def test_runs_that_time_out_go_on_from_the_constants_that_were_made():
    def time_out():
        raise TimeoutError

    log, store = [], ConstantStore()
    recipes = {bytes([size]): Filled(size, log) for size in (3, 2, 1)}
    for _ in range(2):
        with pytest.raises(TimeoutError):
            store.get(recipes, time_out)
    stored = store.get(recipes, time_out)
    assert log == [3, 2, 1]
    for (size,), x in stored.items():
        assert x.block.data[x.extent.start : x.extent.stop].tolist() == [size] * size


@pytest.mark.parametrize("rows", [4, "N"])
def test_a_plan_states_the_bytes_of_its_weights(rows):
    graph = f"""(float[{rows}, 256] x, float[{rows}, 256] z) => (float[N, M] y, float[N, M] v) {{
        y = MatMul(x, w)
        v = MatMul(z, w)
    }}"""
    model = parse(graph, w=np.ones((256, 1024), np.float32))
    plan = tilert.Session(model, workers=0, kernels="numpy").plan({"x": (4, 256), "z": (4, 256)})
    assert plan.weight_bytes == 1 << 20
    assert "weights 1.0 MiB" in str(plan)
