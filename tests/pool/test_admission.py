"""The order in which runs begin, and the workers that each gets."""

from hypothesis import given
from hypothesis import strategies as st

from tilert.pool.admission import LARGE_BYTES, LEVEL_SECONDS, Demand, Ticket, admitted

SHORT, LONG = 0.01, 1000.0


def ticket(work, most, nbytes=0, program=None, is_rigid=False):
    return Ticket(Demand.of(work, most, nbytes, program or object(), is_rigid))


def counts(tickets, cores, returning=0, free=1 << 40):
    for position, count in admitted(tickets, cores, returning, lambda: free):
        tickets[position].count = count
    return [x.count for x in tickets]


def test_the_example_in_the_docstring():
    a, b, c, d, e = ticket(LONG, 4), *(ticket(SHORT, 4) for _ in range(4))
    assert counts([a], 4) == [4]
    assert counts([a, b], 4) == [4, 1]
    assert counts([b, c], 4) == [1, 2]
    assert counts([b, c, d, e], 4) == [1, 2, 1, 0]
    assert counts([b, d, e], 4, returning=1) == [1, 1, 1]


def test_under_load_short_runs_take_one_worker_each():
    assert counts([ticket(SHORT, 10) for _ in range(70)], 64) == [1] * 64 + [0] * 6


def test_two_threads_come_to_share_the_cores():
    first, second = ticket(SHORT, 64), ticket(SHORT, 64)
    assert (counts([first], 64), counts([first, second], 64)) == ([64], [64, 0])
    assert counts([second], 64, returning=1) == [32]
    assert counts([second, ticket(SHORT, 64)], 64) == [32, 32]


def test_long_runs_take_turns_with_all_their_workers_and_a_short_one_passes_them():
    assert counts([ticket(LONG, 8), ticket(LONG, 8), ticket(SHORT, 8)], 8) == [8, 0, 1]


def test_a_stream_of_short_runs_does_not_hold_up_a_long_one():
    assert counts([*(ticket(SHORT, 2) for _ in range(3)), ticket(LONG, 2)], 2) == [1, 1, 0, 2]


def test_a_run_that_is_overdue_holds_up_no_other():
    stuck, other = (ticket(SHORT, 2, is_rigid=True) for _ in range(2))
    assert counts([stuck, other], 2) == [2, 0]
    stuck.has_lasted(1)
    assert counts([stuck, other], 2) == [2, 2]


def test_runs_of_a_program_that_is_always_overdue_do_not_pile_up():
    tickets = [ticket(SHORT, 2, program="slow", is_rigid=True) for _ in range(8)]
    for _ in range(5):
        counts(tickets, 2)
        for x in tickets:
            x.has_lasted(x.count and 1)
    assert counts([*tickets, ticket(SHORT, 2)], 2) == [2, 2, 0, 0, 0, 0, 0, 0, 1]


def test_large_runs_wait_for_memory_and_small_ones_do_not():
    def tickets():
        return [ticket(LONG, 1, LARGE_BYTES), ticket(LONG, 1, LARGE_BYTES), ticket(SHORT, 1, 1000)]

    assert counts(tickets(), 8, free=0) == [1, 0, 1]
    assert counts(tickets(), 8, free=2 * LARGE_BYTES) == [1, 1, 1]


@given(
    st.integers(1, 64),
    st.lists(st.tuples(st.floats(1e-4, 1e4), st.integers(1, 64), st.booleans()), max_size=30),
    st.randoms(),
)
def test_every_run_begins_in_its_turn_and_no_level_exceeds_the_cores(cores, runs, random):
    coming = [ticket(work, min(most, cores), is_rigid=rigid) for work, most, rigid in runs]
    queue = []
    while coming or queue:
        if coming and (not queue or random.random() < 0.6):
            queue.append(coming.pop())
        else:
            queue.remove(random.choice([x for x in queue if x.count]))
        counts(queue, cores)
        for level in range(len(LEVEL_SECONDS) + 1):
            granted = [x.count for x in queue if x.level == level]
            assert sum(granted) <= cores
            assert sorted(granted, key=lambda count: not count) == granted
            assert not granted or granted[0]
        assert all(x.demand.least <= x.count <= x.demand.most for x in queue if x.count)
