"""The errors that tilert raises."""


class TilertError(Exception):
    """The base of every error that tilert raises on purpose."""


class ModelError(TilertError, ValueError):
    """A file or graph is invalid."""


class UnsupportedError(TilertError):
    """A model is valid, but tilert lacks one of its operators, attributes or types."""


class InputError(TilertError, ValueError):
    """An input or a setting is wrong."""


class MemoryLimitError(TilertError):
    """No plan fits in the memory limit, or the machine lacks the memory or disk that one needs."""

    def __init__(self, message: str, smallest_limit: int | None = None) -> None:
        super().__init__(message)
        self.smallest_limit = smallest_limit
        """The least limit, in bytes, that would do. None if the limit is not at fault."""


class WorkerError(TilertError):
    """A tile failed, or its worker died."""


class RunTimeout(TilertError, TimeoutError):
    """A run took longer than its `timeout`."""
