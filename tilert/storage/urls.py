"""Files that are named by a URL, and read through fsspec."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, TypeAlias
from urllib.parse import urlsplit

from tilert.storage.faults import imported


@dataclass(frozen=True)
class Url:
    """It has those attributes of a Path that tell a file's name."""

    text: str

    @property
    def name(self) -> str:
        return PurePosixPath(urlsplit(self.text).path).name

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    def open(self, mode: str = "rb") -> IO[bytes]:
        """The file, which fetches only the ranges of bytes that are read."""
        file: Any = imported("fsspec", "a URL", "urls").open(self.text, mode).open()
        return file  # type: ignore[no-any-return]

    def __str__(self) -> str:
        return self.text


Location: TypeAlias = Path | Url


def location(text: str) -> Location:
    """A URL if the text starts with a scheme, such as `https://`, and else a path."""
    scheme, separator, _ = text.partition("://")
    return Url(text) if separator and scheme.isalnum() else Path(text)
