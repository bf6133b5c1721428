from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from tilert.scheduler.arena import Lifetime, allocate
from tilert.scheduler.plan import ALIGNMENT

lifetimes = st.builds(
    lambda nbytes, first, length: Lifetime(nbytes, first, first + length),
    st.integers(0, 1000),
    st.integers(0, 12),
    st.integers(0, 4),
)


@settings(max_examples=300)
@given(st.lists(lifetimes, max_size=25))
def test_live_tensors_never_overlap(tensors):
    offsets, size = allocate(tensors)
    placed = [(x, at) for x, at in zip(tensors, offsets, strict=True) if x.nbytes]
    assert all(at % ALIGNMENT == 0 and at + x.nbytes <= size for x, at in placed)
    for (a, a_at), (b, b_at) in combinations(placed, 2):
        if a.first <= b.last and b.first <= a.last:
            assert a_at + a.nbytes <= b_at or b_at + b.nbytes <= a_at


def test_a_long_line_of_tensors_needs_room_for_two():
    assert allocate([Lifetime(1024, stage, stage + 1) for stage in range(100)])[1] == 2048
