"""Which expressions are shared and moved out of loops, and which must stay where they are."""

import numpy as np

from tests.planning import HOST
from tilert.jit import compiler, llvm
from tilert.jit.ir_builder import IrBuilder


def run(k, *words):
    """The arguments, after the function has run on them."""
    code = compiler.Code("f", llvm.compile_ir(k.finish(), HOST))
    arguments = np.array(words)
    compiler.KernelFunction(compiler.address_of(code))(arguments.ctypes.data, None)
    return arguments.tolist()


def builder():
    return IrBuilder("f", HOST, llvm.host_architecture())


def test_an_expression_is_computed_once_and_as_far_out_as_its_operands_allow():
    k = builder()
    rows, width = k.parameters(2)
    with k.loop(rows) as row, k.loop(width) as cell:
        k.arguments[(width << 1) + row * width + cell] = row * width - cell
    words = [line.split() for line in k.finish().splitlines()]
    order = [x[2] for x in words if x[2:3] in (["shl"], ["mul"], ["sub"]) or x[2:3] == ["icmp"]]
    # The comparisons guard the two loops, and then end them.
    assert order == ["icmp", "icmp", "shl", "mul", "sub", "icmp", "icmp"]


def test_a_value_from_one_side_of_a_branch_serves_neither_the_other_nor_what_follows():
    k = builder()
    a, b = k.parameters(2)
    for holds in k.branches(a > b):
        k.arguments[2] = a * b + holds
    k.arguments[3] = a * b
    assert run(k, 3, 5, 0, 0) == [3, 5, 15, 15]


def test_a_division_stays_behind_the_test_of_its_divisor():
    k = builder()
    a, b, turns = k.parameters(3)
    with k.loop(turns) as turn:
        k.arguments[3] += 1
        with k.when(turn < b):
            k.arguments[3] += a // b
    assert run(k, 7, 0, 3, 0) == [7, 0, 3, 3]


def test_variables_keep_their_values_across_blocks():
    k = builder()
    a, b = k.variable(k.lift(0)), k.variable(k.lift(1))
    with k.loop(k.arguments[0], start=2) as number:
        a.value, b.value = b.value, a.value + b.value
        with k.when(number.equals(6)):
            a.value += 100
    k.arguments[1], k.arguments[2] = a.value, b.value
    assert run(k, 8, 0, 0) == [8, 8, 113]
