"""Sound, through soundfile and its libsndfile. Samples are floats from -1 to 1."""

from tilert.storage.format import Format
from tilert.storage.sound.reading import read
from tilert.storage.sound.writing import arrange, writer

_WRITTEN = (".wav", ".flac")
_ONLY_READ = (".ogg", ".oga", ".opus", ".mp3", ".aiff", ".aif", ".aifc")
_RARER = (".au", ".caf", ".w64", ".rf64")
FORMAT = Format((*_WRITTEN, *_ONLY_READ, *_RARER), read, writer, arrange)
