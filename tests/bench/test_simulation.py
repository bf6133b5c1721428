"""The model of the pool behind the modelled scaling figures."""

from bench.simulation import Overheads, stage_times

FREE = Overheads(run=0, worker=0, stage=0)


def test_tiles_go_in_order_to_whichever_worker_is_free_first():
    assert stage_times([[3, 1, 1, 1]], 2, FREE) == [3]
    assert stage_times([[1, 1, 1, 3]], 2, FREE) == [4]


def test_a_stage_waits_for_every_tile_of_the_one_before():
    assert stage_times([[5, 1], [2]], 4, FREE._replace(stage=1)) == [6, 3]


def test_a_late_worker_is_not_waited_for():
    late = FREE._replace(worker=10)
    assert stage_times([[4, 4], [4, 4]], 2, late) == [8, 6]
