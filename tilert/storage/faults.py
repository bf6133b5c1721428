"""Whatever goes wrong with a file becomes an InputError that names it."""

from collections.abc import Iterator
from contextlib import contextmanager

from tilert.errors import InputError, RunTimeout

EXTRA = "pip install 'tilert[large]'"


@contextmanager
def failing_to(verb: str, place: object) -> Iterator[None]:
    """Decoders have no common error type: a damaged file can make them raise nearly any."""
    try:
        yield
    except RunTimeout:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        is_explained = isinstance(error, InputError | MemoryError) or bool(
            getattr(error, "errno", None)
        )
        if verb == "read" and not is_explained:
            cause = f"the file is damaged or cut off ({cause})"
        raise InputError(f"cannot {verb} {place}: {cause}") from error
