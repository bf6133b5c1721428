"""Runs a loop's steps, each as a run of its body through the loop's own cache of segments."""

from functools import partial

import numpy as np

from tilert.dtypes import TEXT
from tilert.ops.base import TensorSpec
from tilert.region import Array, Sizes
from tilert.runtime.blas import ONE_BLAS_THREAD
from tilert.runtime.context import RunContext
from tilert.runtime.copies import copy_in
from tilert.runtime.memory import memory_for, typed
from tilert.runtime.ports import Access, Input, locate
from tilert.session.engine import Engine
from tilert.session.plans import Placement
from tilert.session.segments import Execute, LoopSegment, RunSignature

SHARE_IN_MEMORY = 1 / 4
"""An array that a loop gathers or stages lies on disk if it exceeds this share of the memory limit,
as a plan's tensors do."""


def run_loop(
    segment: LoopSegment, inputs: list[Input], execute: Execute, context: RunContext
) -> list[Array]:
    """The loop's results. `execute` runs the segments of its body."""
    engine = segment.steps.engine
    allocate = partial(_allocate, engine, context)

    def staged(value: Input, spec: TensorSpec) -> Array:
        """An operand as an array that kernels can read where it lies, at every step."""
        if isinstance(value, np.ndarray) and (
            spec.dtype == TEXT or locate(value, spec, False, False).access is Access.DIRECT
        ):
            return value
        copy_in(value, array := allocate(spec))
        return array

    first: list[TensorSpec] = []

    def step(arrays: list[Array]) -> list[Array]:
        context.remaining()
        specs = tuple([TensorSpec(array.shape, array.dtype) for array in arrays])
        first[:] = first or specs
        declared = None if specs == tuple(first) else list(map(_unchanged_sizes, specs, first))
        signature = RunSignature(specs, (), Placement.REPEATED)
        return segment.steps.run(signature, arrays, execute, declared)

    # Setting the threads of BLAS for each step would take longer than a small step does.
    with engine.kept_open(), ONE_BLAS_THREAD:
        return segment.steps.model.run(list(map(staged, inputs, segment.specs)), step, allocate)


def _unchanged_sizes(spec: TensorSpec, first: TensorSpec) -> Sizes | None:
    """A size that has changed since the loop's first step is free, as that of a growing cache."""
    if spec.rank != first.rank:
        return None
    return tuple(n if n == was else None for n, was in zip(spec.shape, first.shape, strict=True))


def _allocate(engine: Engine, context: RunContext, spec: TensorSpec) -> Array:
    if spec.dtype != TEXT and spec.nbytes > SHARE_IN_MEMORY * engine.target.memory_limit:
        return typed(context.spill_file(spec.nbytes).data, spec)
    with memory_for("a tensor of a loop"):
        return np.empty(*spec)
