"""Limits BLAS to one thread while any thread of this process computes tiles or constants."""

import threading
from typing import Any

from tilert import forking
from tilert.runtime.locks import FINDING_BLAS


class _OneThread:
    """A context manager that threads may be inside at once. The last to leave lifts the limit."""

    def __init__(self) -> None:
        self._controller: Any = None
        self._limiter: Any = None
        self.reset()

    def reset(self) -> None:
        """Starts with a free lock and no users, as a forked child must."""
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if self._controller is None:
                with FINDING_BLAS:
                    from threadpoolctl import ThreadpoolController

                    self._controller = ThreadpoolController().select(user_api="blas")
            self._limiter = self._limiter or self._controller.limit(limits=1)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limiter.restore_original_limits()
                self._limiter = None


ONE_BLAS_THREAD = _OneThread()
forking.in_child(ONE_BLAS_THREAD.reset)
