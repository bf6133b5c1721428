from tilert.pool.claims import Claims
from tilert.runtime.driver import RUN_BITS, TILE_BITS


def test_closing_keeps_the_claims_and_matches_no_run_even_after_the_numbers_wrap():
    claims, tile = Claims(), (1 << TILE_BITS) - 1
    runs = {claims.open(tile, 3) for _ in range(1 << RUN_BITS)}
    assert (min(runs), claims.closed) == (1, False)
    claims.close()
    assert (claims.closed, claims.claimed, claims.finished) == (True, tile, 3)
    assert claims.block.data.view("int64")[0] >> TILE_BITS not in runs
