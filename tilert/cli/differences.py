"""Compares results for `tilert verify`, and traces a difference back to a node."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from tilert import reference
from tilert.cli.console import counted
from tilert.dtypes import kind
from tilert.errors import ModelError, UnsupportedError
from tilert.graph.core import Value, ancestors
from tilert.graph.draws import run_key
from tilert.model.arguments import input_arrays
from tilert.model.base import Model
from tilert.ops.base import TensorSpec
from tilert.reference.interpreter import Interpreter, apply
from tilert.region import Array
from tilert.runtime.ports import Input
from tilert.session import Session
from tilert.session.session import restart_count

NARROW_TOLERANCE = 2**-6
"""The least tolerance for floats of 16 bits, as a share of the largest value: 2 bfloat16 steps."""
ABSOLUTE_TOLERANCE = 1e-6
"""An error that is allowed however small the values are."""


class Difference(NamedTuple):
    is_wrong: bool
    words: str
    is_one_step: bool = False
    """Whether quantised values differ as much as a rounding can make them, and no more."""


def compare(actual: Array, expected: Array, tolerance: float) -> Difference:
    """Floats may differ by `tolerance` times the largest of them. All else must be equal."""
    specs = [TensorSpec(x.shape, x.dtype) for x in (actual, expected)]
    if specs[0] != specs[1]:
        return Difference(True, f"it is {specs[0]}, not {specs[1]}")
    is_float, is_narrow = kind(expected.dtype) == "f", expected.dtype.itemsize <= 2
    if not is_float and not (is_narrow and kind(expected.dtype) in "iu"):
        count = int(np.count_nonzero(actual != expected))
        return Difference(count > 0, f"{count:,} of {counted(expected.size, 'element')} differ")
    ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
    unequal = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    error = float(np.abs(ours[unequal] - theirs[unequal]).max(initial=0))
    if not is_float:
        return Difference(error > 0, f"by at most {counted(int(error), 'step')}", error == 1)
    share = max(tolerance, NARROW_TOLERANCE) if is_narrow else tolerance
    allowed = share * np.abs(theirs[np.isfinite(theirs)]).max(initial=0) + ABSOLUTE_TOLERANCE
    words = f"the largest error is {error:.2g}, and {allowed:.2g} is allowed"
    return Difference(not error <= allowed, words)


def explain(
    model: Model, session: Session, inputs: Mapping[str, Input], tolerance: float, seed: int = 0
) -> tuple[bool, str]:
    """Whether a difference in the outputs is a fault, and where it starts.

    Quantising turns the smallest error into a whole step, which later nodes amplify. So each node
    is held against its definition on the very inputs that it got. `seed` is the Session's.
    """

    def run(outputs: list[str] | None = None) -> Mapping[str, Array]:
        restart_count(session)
        return session.run(inputs, outputs=outputs)

    arrays = input_arrays(model, inputs)
    specs = [TensorSpec(x.shape, x.dtype) for x in arrays]
    arrays += [run_key(seed, 0)] * model.is_random
    names = list(dict.fromkeys([*model.tensor_names(), *(port.name for port in model.outputs)]))
    interpreter = Interpreter(arrays)
    try:
        graph = model.trace(specs, interpreter.evaluate, names, interpreter.repeat)
    except (ModelError, UnsupportedError) as error:
        return True, f"The first node that differs cannot be found: {error}"
    tensors = dict(sorted(graph.outputs.items(), key=lambda item: item[1].serial))
    unfused = run(names)

    def first(other: Callable[[str], Array]) -> tuple[str, Difference] | None:
        found = ((name, compare(other(name), unfused[name], tolerance)) for name in tensors)
        return next(((name, difference) for name, difference in found if difference.is_wrong), None)

    def blame(name: str, difference: Difference) -> str:
        nodes = [f'node "{node.name}" ({node.op})' for node in tensors[name].nodes]
        return f"The first to differ is {', '.join(nodes) or 'a constant'}: {difference.words}."

    known = dict(zip(graph.inputs.values(), arrays, strict=True)) | interpreter.loop_results
    for name, value in tensors.items():
        difference = compare(unfused[name], _defined(value, known), tolerance)
        if difference.is_wrong and not difference.is_one_step:
            return True, blame(name, difference)
        known[value] = unfused[name]
    fused = run()
    if any(compare(fused[name], unfused[name], tolerance).is_wrong for name in fused):
        start = first(lambda name: run([name])[name])
        cause = "It differs only when it is fused with the nodes before it."
    else:
        start = first(reference.run(model, inputs, outputs=names, seed=seed).__getitem__)
        cause = "It matches on the inputs that it got, so smaller errors before it have added up."
    if start and start[1].is_one_step:
        return False, (
            "That is rounding: on the inputs that it got, every node is within one step of its "
            f'definition. The steps add up from "{start[0]}" on.'
        )
    return True, f"{blame(*start)} {cause}" if start else "Each tensor matches if computed alone."


def _defined(value: Value, known: Mapping[Value, Array]) -> Array:
    """Computes `value` by the reference definitions, from the nearest tensors that are `known`."""
    made: dict[Value, Array] = {}
    for x in ancestors([value], known, folded=False):
        if x in known:
            made[x] = known[x]
        elif x.op:
            made[x] = apply(x.op, *(made[source] for source in x.inputs))
        elif x.constant:
            made[x] = x.constant.array()
    return made[value]
