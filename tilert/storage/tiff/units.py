"""Units of length and time: their names in OME-Zarr, and their symbols in OME-XML and ImageJ."""

_PREFIXES = {
    "pico": ("p", 1e-12),
    "nano": ("n", 1e-9),
    "micro": ("\N{MICRO SIGN}", 1e-6),
    "milli": ("m", 1e-3),
    "centi": ("c", 1e-2),
    "deci": ("d", 1e-1),
    "": ("", 1.0),
    "kilo": ("k", 1e3),
}
LENGTHS = {f"{name}meter": (f"{sign}m", size) for name, (sign, size) in _PREFIXES.items()} | {
    "angstrom": ("\N{LATIN CAPITAL LETTER A WITH RING ABOVE}", 1e-10),
    "inch": ("in", 0.0254),
    "foot": ("ft", 0.3048),
    "yard": ("yd", 0.9144),
    "mile": ("mi", 1609.344),
}
"""The symbol of each unit of length, and its size in metres."""
TIMES = {f"{name}second": f"{sign}s" for name, (sign, _) in _PREFIXES.items()} | {
    "minute": "min",
    "hour": "h",
    "day": "d",
}
"""The symbol of each unit of time."""

_NAMES = (
    {symbol: name for name, (symbol, _) in LENGTHS.items()}
    | {symbol: name for name, symbol in TIMES.items()}
    | {name: name for name in (*LENGTHS, *TIMES)}
    | {
        "um": "micrometer",
        "micron": "micrometer",
        "inches": "inch",
        "\N{ANGSTROM SIGN}": "angstrom",
    }
    | {"us": "microsecond", "msec": "millisecond", "sec": "second", "hr": "hour"}
)


def unit_name(spelling: str) -> str:
    """OME-Zarr's name for a unit, or the empty text if it is none that is known."""
    text = spelling.strip().replace("\N{GREEK SMALL LETTER MU}", "\N{MICRO SIGN}")
    # ImageJ escapes the characters beyond ASCII.
    text = text.replace("\\u00B5", "\N{MICRO SIGN}").replace("\\u00C5", "\N{ANGSTROM SIGN}")
    word = text.lower().removesuffix("s") if len(text) > 3 else text
    return _NAMES.get(text) or _NAMES.get(word, "")
