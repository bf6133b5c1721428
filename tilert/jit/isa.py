"""Describes each instruction set by the few numbers that kernels depend on."""

from typing import NamedTuple


class Isa(NamedTuple):
    """An instruction set, such as AVX2."""

    name: str
    lanes: int
    """How many float32 values one vector register holds."""
    registers: int
    """How many vector registers a kernel may fill."""
    max_vectors: int
    """The width of the widest register tile, in vectors."""
    has_fma: bool
    """Whether it has a fused multiply-add, which rounds only once."""
    architecture: str = ""
    """The family of CPUs, as LLVM names it. It is empty if the set runs on any."""
    features: tuple[str, ...] = ()
    """The features that the CPU must have, as LLVM names them."""


_AVX2_FEATURES = ("avx", "avx2", "fma", "f16c", "bmi2")
_AVX512_FEATURES = (*_AVX2_FEATURES, "avx512f", "avx512vl", "avx512bw", "avx512dq")

AVX512 = Isa("avx512", 16, 32, 4, True, "x86_64", _AVX512_FEATURES)
AVX2 = Isa("avx2", 8, 16, 3, True, "x86_64", _AVX2_FEATURES)
NEON = Isa("neon", 4, 32, 4, True, "aarch64")
BASELINE = Isa("baseline", 4, 15, 2, False)
"""The set for any CPU. It counts 15 of SSE's 16 registers, since one must hold each product."""

ISAS = {isa.name: isa for isa in (AVX512, AVX2, NEON, BASELINE)}
"""The instruction sets by name, from the most preferred to the least."""
