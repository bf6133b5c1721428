"""Large copies are shared among threads, and may pass the caches."""

import ctypes

import numpy as np
import pytest

from tests.planning import KERNEL_SETS
from tilert.jit.compiler import KernelFunction, address_of, compile_kernel
from tilert.kernels.native.streaming import StreamingCopyKernel
from tilert.pool.copier import Copier


def streaming(isa):
    return KernelFunction(address_of(compile_kernel(StreamingCopyKernel(), isa)))


@pytest.mark.parametrize("kernels", [name for name in KERNEL_SETS if name != "numpy"])
def test_a_streaming_copy_writes_its_bytes_and_no_others(kernels):
    copy, source = streaming(KERNEL_SETS[kernels]), np.arange(2000, dtype=np.uint8) | 1
    for start, count in np.random.default_rng(0).integers(0, (70, 1500), (100, 2)).tolist():
        target = np.zeros(2000, np.uint8)
        copy((ctypes.c_int64 * 3)(target.ctypes.data + start, source.ctypes.data + 3, count), 0)
        assert target.tolist() == [0] * start + source[3:][:count].tolist() + [0] * (
            2000 - start - count
        )


@pytest.mark.parametrize("cores", [1, 2, 64])
def test_arrays_of_any_layout_arrive_whole(cores):
    large, copier = np.random.default_rng(0).random((1, 3, 700, 1001), np.float32), Copier()
    sources = [large, large[..., ::-2], large.T, large[0, 0, 0, 0, ...], large[:, :0], large > 0.5]
    targets = [np.zeros(x.shape, np.float32) for x in sources]
    copier.copy(list(zip(sources, targets, strict=True)), cores, streaming(KERNEL_SETS["baseline"]))
    copier.stop()
    for source, target in zip(sources, targets, strict=True):
        np.testing.assert_array_equal(target, source)
