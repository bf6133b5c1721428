"""Describes each instruction set by the few numbers that kernels depend on."""

from typing import NamedTuple

LINE_BYTES = 64
"""The size of a cache line."""
LINE_CELLS = LINE_BYTES // 4
"""The float32 values in a cache line."""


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
    dot: str = "pmaddwd"
    """Its best instruction for sums of integer products. See `dots.py`."""


_AVX2_FEATURES = ("avx", "avx2", "fma", "f16c", "bmi2")
_AVX512_FEATURES = (*_AVX2_FEATURES, "avx512f", "avx512vl", "avx512bw", "avx512dq")

AVX512 = Isa("avx512", 16, 32, 4, True, "x86_64", _AVX512_FEATURES, "pmaddubsw")
AVX2 = Isa("avx2", 8, 16, 3, True, "x86_64", _AVX2_FEATURES, "pmaddubsw")
NEON = Isa("neon", 4, 32, 4, True, "aarch64", dot="smlal")
BASELINE = Isa("baseline", 4, 15, 2, False)
"""The set for any CPU. It counts 15 of SSE's 16 registers, since one must hold each product."""


def _with_dot(isa: Isa, suffix: str, feature: str, dot: str) -> Isa:
    """The same set with an 8-bit dot product. It computes floats just as `isa` does."""
    return isa._replace(name=f"{isa.name}_{suffix}", features=(*isa.features, feature), dot=dot)


AVX512_VNNI = _with_dot(AVX512, "vnni", "avx512vnni", "vpdpbusd")
AVX2_VNNI = _with_dot(AVX2, "vnni", "avxvnni", "vpdpbusd")
NEON_DOT = _with_dot(NEON, "dot", "dotprod", "sdot")

ISAS = {isa.name: isa for isa in (AVX512_VNNI, AVX512, AVX2_VNNI, AVX2, NEON_DOT, NEON, BASELINE)}
"""The instruction sets by name, from the most preferred to the least."""
