"""Loads an object file for Linux on x86-64 without LLVM, which a worker then need not import.

A kernel's object file is simple: code, constants, and a few places in the code that want the 64-bit
address of a constant or of a function of the C library. Any other file is left to LLVM's linker.
"""

import ctypes
import mmap
import struct
import sys
from typing import NamedTuple

IDENTITY = b"\x7fELF\x02\x01"
"""The first bytes of a 64-bit, little-endian ELF file."""
X86_64 = 62
"""The machine in its header."""
CONTENTS, SYMBOLS, RELOCATIONS = 1, 2, 4
"""Types of section: SHT_PROGBITS, SHT_SYMTAB and SHT_RELA."""
WRITABLE, LOADED = 1, 2
"""Flags of a section: SHF_WRITE and SHF_ALLOC."""
ABSOLUTE = 1
"""The type of relocation that writes a symbol's address plus a number: R_X86_64_64."""


class _Section(NamedTuple):
    """The header of a section, with its fields in the order of the file."""

    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    """For a table of symbols, the section that holds their names."""
    info: int
    """For relocations, the section that they apply to."""
    alignment: int
    entry_size: int


class _Symbol(NamedTuple):
    name: bytes
    section: int
    """It is 0 if the file does not define the symbol."""
    offset: int


class _Image(NamedTuple):
    """A file's sections as they lie in memory, but for the addresses that depend on where."""

    contents: bytearray
    entry: int
    """The offset of the function."""
    pointers: list[tuple[int, int]]
    """Pairs of offsets: the word at the first gets the address of the second."""


def load(file: bytes, symbol: str) -> int | None:
    """Loads `file` for the life of the process, and returns the address of the function `symbol`.

    Returns None if the file is not of the simple kind, or the system refuses the memory.
    """
    if sys.platform != "linux" or not file.startswith(IDENTITY):
        return None
    libc = ctypes.CDLL(None)
    if not (image := _laid_out(file, symbol.encode(), libc)):
        return None
    # Python's own mmap object would unmap the code at exit, when a thread may still be in it.
    libc.mmap.restype = ctypes.c_ssize_t
    size, private = ctypes.c_size_t(len(image.contents)), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    start: int = libc.mmap(None, size, mmap.PROT_WRITE, private, -1, ctypes.c_int64(0))
    if start == -1:
        return None
    for place, target in image.pointers:
        struct.pack_into("<Q", image.contents, place, start + target)
    ctypes.memmove(start, bytes(image.contents), size.value)
    if libc.mprotect(ctypes.c_void_p(start), size, mmap.PROT_READ | mmap.PROT_EXEC):
        libc.munmap(ctypes.c_void_p(start), size)
        return None
    return start + image.entry


def _laid_out(file: bytes, function: bytes, libc: ctypes.CDLL) -> _Image | None:
    machine, first_header, count = struct.unpack_from("<18xH20xQ12xH", file)
    if machine != X86_64:
        return None
    headers = struct.iter_unpack("<IIQQQQIIQQ", file[first_header : first_header + 64 * count])
    sections = [_Section(*fields) for fields in headers]
    contents, starts = bytearray(), {}
    for number, section in enumerate(sections):
        if section.flags & LOADED:
            if section.type != CONTENTS or section.flags & WRITABLE:
                return None
            contents += bytes(-len(contents) % max(section.alignment, 1))
            starts[number] = len(contents)
            contents += _bytes_of(section, file)

    symbols, pointers = _symbols(sections, file), []
    for section in sections:
        if section.type != RELOCATIONS or section.info not in starts:
            continue
        for offset, kind, index, addend in struct.iter_unpack("<QIIq", _bytes_of(section, file)):
            place, target = starts[section.info] + offset, symbols[index]
            if kind != ABSOLUTE:
                return None
            if target.section in starts:
                pointers.append((place, starts[target.section] + target.offset + addend))
            elif address := _library_address(target, libc):
                struct.pack_into("<Q", contents, place, address + addend)
            else:
                return None
    (own,) = (symbol for symbol in symbols if symbol.name == function)
    return _Image(contents, starts[own.section] + own.offset, pointers)


def _symbols(sections: list[_Section], file: bytes) -> list[_Symbol]:
    (table,) = (section for section in sections if section.type == SYMBOLS)
    names = _bytes_of(sections[table.link], file)
    return [
        _Symbol(names[name : names.index(0, name)], section, offset)
        for name, section, offset in struct.iter_unpack("<I2xHQ8x", _bytes_of(table, file))
    ]


def _library_address(symbol: _Symbol, libc: ctypes.CDLL) -> int | None:
    """The address of a function that this process has loaded, such as `memmove`."""
    function = None if symbol.section else getattr(libc, symbol.name.decode(), None)
    return function and ctypes.cast(function, ctypes.c_void_p).value


def _bytes_of(section: _Section, file: bytes) -> bytes:
    return file[section.offset : section.offset + section.size]
