"""Limits BLAS to one thread while any thread of this process computes tiles or constants."""

from functools import cache
from typing import Any

from tilert.process_state import SharedContext
from tilert.runtime.locks import FINDING_BLAS


@cache
def _libraries() -> Any:
    with FINDING_BLAS:
        from threadpoolctl import ThreadpoolController

        return ThreadpoolController().select(user_api="blas")


ONE_BLAS_THREAD = SharedContext(lambda: _libraries().limit(limits=1))
