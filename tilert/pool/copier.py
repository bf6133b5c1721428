"""Copies a run's inputs and outputs on several cores, which would idle while the workers wait."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from tilert.region import Array
from tilert.runtime.copies import copy_in

BYTES_WORTH_A_THREAD = 1 << 20
"""Waking a thread and waiting for it takes as long as copying a fifth of this."""
MAX_THREADS = 8
"""So many cores fill a memory's bandwidth."""
STREAMED_BYTES = 8 << 20
"""Inputs of this many bytes in all are copied past the caches, which would not keep them anyway."""

Pair: TypeAlias = tuple[Any, Array]
"""A source and its target."""
NativeCopy: TypeAlias = Callable[[Any, int], object]
"""A StreamingCopyKernel, ready to be called."""


class Copier:
    """The threads that help the caller to copy. They start when a large copy first needs them."""

    def __init__(self) -> None:
        self._helpers: ThreadPoolExecutor | None = None

    def copy(self, pairs: Sequence[Pair], cores: int, streaming: NativeCopy | None = None) -> None:
        """Does `copy_in` for each pair, on up to `cores` threads."""
        plain = []
        for source, target in pairs:
            if type(source) is np.ndarray and source.dtype == target.dtype:
                plain.append((source, target))
            else:
                copy_in(source, target)
        nbytes = sum([target.nbytes for _, target in plain])
        streaming = streaming if nbytes >= STREAMED_BYTES else None
        if (threads := min(cores, nbytes // BYTES_WORTH_A_THREAD, MAX_THREADS)) < 2:
            _copy(iter(plain), streaming)
            return
        pieces = iter([piece for pair in plain for piece in _pieces(*pair, nbytes // threads)])
        self._helpers = self._helpers or ThreadPoolExecutor(MAX_THREADS - 1, "tilert-copy")
        shares: list[Future[None]] = []
        try:
            with suppress(RuntimeError):  # No thread can start once the interpreter is exiting.
                for _ in range(threads - 1):
                    shares.append(self._helpers.submit(_copy, pieces, streaming))
            _copy(pieces, streaming)
        finally:
            wait(shares)
        for share in shares:
            share.result()

    def stop(self) -> None:
        if helpers := self._helpers:
            self._helpers = None
            helpers.shutdown(wait=False)


def _copy(pairs: Iterator[Pair], streaming: NativeCopy | None) -> None:
    for source, target in pairs:
        if streaming and source.flags.c_contiguous and target.flags.c_contiguous:
            arguments = target.ctypes.data, source.ctypes.data, target.nbytes
            streaming((ctypes.c_int64 * 3)(*arguments), 0)
        else:
            target[...] = source


def _pieces(source: Array, target: Array, share: int) -> list[Pair]:
    """Cuts a copy into pieces of at most about half a thread's `share` of the bytes."""
    if (count := 2 * target.nbytes // share) < 2:
        return [(source, target)]
    axis = max(range(target.ndim), key=lambda axis: min(target.shape[axis], count))
    return list(zip(*(np.array_split(x, count, axis) for x in (source, target)), strict=True))
