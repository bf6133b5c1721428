"""Instruction sets, as the few numbers that kernels depend on."""

from typing import NamedTuple


class Isa(NamedTuple):
    name: str
    lanes: int
    """The float32 values in a vector."""
    registers: int
    max_vectors: int
    """The widest register tile, in vectors."""
    has_fma: bool
    architecture: str = ""
    """As LLVM names it; empty for any."""
    features: tuple[str, ...] = ()
    """What the CPU must have, as LLVM names it."""


_AVX2_FEATURES = ("avx", "avx2", "fma", "f16c", "bmi2")
_AVX512_FEATURES = (*_AVX2_FEATURES, "avx512f", "avx512vl", "avx512bw", "avx512dq")

AVX512 = Isa("avx512", 16, 32, 4, True, "x86_64", _AVX512_FEATURES)
AVX2 = Isa("avx2", 8, 16, 3, True, "x86_64", _AVX2_FEATURES)
NEON = Isa("neon", 4, 32, 4, True, "aarch64")
BASELINE = Isa("baseline", 4, 15, 2, False)  # one of SSE's 16 registers holds the product

ISAS = {isa.name: isa for isa in (AVX512, AVX2, NEON, BASELINE)}
"""The best first."""
