"""What is worked out with Sizes holds for every value that passes the guards."""

import operator
import pickle
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tilert.sizes import (
    Evaluator,
    SizeTracker,
    is_free,
    lcm,
    length,
    map_sizes,
    maximum,
    minimum,
    nominal,
    sliced_range,
)

FUNCTIONS = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod),
    *(operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge),
    *(min, max, minimum, maximum),
    lambda a, b: abs(a) * -b,
    lambda a, b: a * b // b,
    lambda a, b: lcm(abs(a) + 1, abs(b) + 1),
    lambda a, b: int(a) + b,
    lambda a, b: a in {b, 3},
    lambda a, b: a < 2.5 * b,
]
values = st.lists(st.integers(0, 12), min_size=3, max_size=3)
programs = st.lists(st.tuples(st.sampled_from(FUNCTIONS), *[st.integers(0, 99)] * 2), max_size=8)
MANY = settings(max_examples=10 * settings.default.max_examples)


def traced(*numbers):
    tracker = SizeTracker()
    return tracker, *(tracker.symbol(n, f"n{position}") for position, n in enumerate(numbers))


def results(program, inputs):
    slots = [*inputs, 1, 2, 4, -3]
    for function, a, b in program:
        slots.append(function(slots[-1 - a % len(slots)], slots[b % len(slots)]) + 0)
    return slots


@MANY
@given(programs, values, st.lists(values, min_size=10, max_size=10))
def test_formulas_give_what_plain_numbers_do_wherever_the_guards_pass(program, first, others):
    tracker, *sizes = traced(*first)
    try:
        evaluate = Evaluator(tracker, results(program, sizes))
    except ZeroDivisionError:
        assume(False)
    assert evaluate(first) == results(program, first)
    for other in others:
        if (found := evaluate(other)) is not None:
            assert found == results(program, other)


@MANY
@given(
    values, values, st.tuples(*[st.sampled_from([None, 1, -1])] * 2), st.sampled_from([1, 3, -2])
)
def test_a_slice_takes_the_cells_that_pythons_does(first, other, signs, step):
    def cut(ends):
        return slice(*(sign and sign * end for sign, end in zip(signs, ends, strict=True)), step)

    tracker, extent, *ends = traced(*first)
    cells = sliced_range(extent, cut(ends))
    evaluate = Evaluator(tracker, [cells.start, length(cells)])
    for numbers in first, other:
        if found := evaluate(numbers):
            expected = range(numbers[0])[cut(numbers[1:])]
            assert range(found[0], found[0] + found[1] * step, step) == expected


def test_equal_formulas_need_no_guard():
    tracker, n, m = traced(10, 7)
    guards = dict(tracker.guards)
    assert n * 384 // 12 == 32 * n
    assert (n // 2 + 1) // 2 == (n + 2) // 4
    assert -(-n // 8) == (n + 7) // 8
    assert 12 * (n + m) * n % (n + m) == 0
    assert tracker.guards.keys() - guards.keys() == {(n + m).formula}  # It is a divisor.


def test_sizes_that_a_guard_finds_equal_become_one():
    tracker, past, total = traced(10, 11)
    assert past + 1 == total
    assert not is_free(total - past)
    assert Evaluator(tracker, [total])([20, 21]) == [21]
    assert Evaluator(tracker)([20, 22]) is None


@pytest.mark.parametrize(
    "use",
    [int, float, hash, range, np.zeros, np.arange, Fraction, pickle.dumps, lambda n: [0] * n],
)
def test_code_that_needs_a_number_pins_the_size(use):
    tracker, n = traced(10)
    use(n)
    assert (is_free(n), Evaluator(tracker)([10]), Evaluator(tracker)([11])) == (False, [], None)


def test_formatting_and_tuning_pin_nothing():
    tracker, n = traced(10)
    assert (f"{n:3} {(n, 2)}", nominal(2 * n)) == (" 10 (10, 2)", 448)
    assert map_sizes(tracker.fork([30]).adopt, (n, 2 * n))[1].value == 60
    assert Evaluator(tracker)([11]) == []


def test_a_failed_guard_is_named_with_the_line_that_made_it():
    tracker, n = traced(10)
    assert 4 * n - 10 < 100
    objection = Evaluator(tracker).objection([50])
    assert objection.startswith("n0 is 50, but sizes/test_size.py:")
    assert objection.endswith("took it as <= 27")
