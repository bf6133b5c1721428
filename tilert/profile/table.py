"""Formats a profile as a table of plain text, with no markup that a node's name could pass for."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

from tilert.scheduler.plan import printable, show_shape

Record = Mapping[str, Any]
"""A profile's figures, or a part of them, in the form that `Profile.to_json` writes."""

WIDTH = 100
"""The characters in a line of the table."""
INDEX, NAME, OPERATOR, KERNEL = 4, 24, 18, 11
"""The widths of the columns on the left, in characters. A longer name or operator takes a line of
its own."""
LEFT = INDEX + NAME + OPERATOR + KERNEL + 3
"""The characters before the first figure: those four columns and the spaces between them."""
MARGIN = " " * (INDEX + 3)
"""The indent of the notes under a node's row."""

TIME_HEADING = f"{'ms':>9}{'share':>7}"
HEADING = f"{TIME_HEADING}{'MFLOP':>10}{'GFLOP/s':>8}{'tiles':>6}"


def table(profile: Record) -> str:
    """The whole table: the nodes, the time outside them, and totals by operator and by worker."""
    runs = f"{profile['runs']} run{'s' * (profile['runs'] != 1)}"
    lines = [
        f"Profile of {runs}: {profile['seconds'] * 1e3:.3f} ms a run, {profile['kernels']} kernels",
        "",
        _columns("#", "node", "operator", "kernel") + HEADING,
        *(line for node in profile["nodes"] for line in _node(node)),
        *(_title(f"({part['what']})") + _time(part) for part in profile["outside"]),
        "",
        _title("by operator") + HEADING,
    ]
    for total in profile["operators"]:
        *above, last = _fill([total["operator"]], MARGIN[2:], LEFT)
        lines += [*above, f"{last:{LEFT}}{_figures(total)}"]
    lines += ["", f"{_title('by worker')}{'busy ms':>9}{'share':>7}{'waiting ms':>18}"]
    for worker in profile["workers"]:
        busy, waiting = worker["busy_seconds"], worker["waiting_seconds"]
        time = _time({"seconds": busy, "share": busy and busy / (busy + waiting)})
        lines.append(f"{_title(worker['name'])}{time}{waiting * 1e3:18.3f}")
    return "\n".join(line.rstrip() for line in lines)


def _node(node: Record) -> Iterator[str]:
    """The lines for one node: its figures, then its shapes and the nodes fused with it."""
    first, *fused = node["names"] or [""]
    index, name, operator = str(node["index"]), printable(first), printable(node["operator"])
    if len(name) > NAME or len(operator) > OPERATOR:
        too_long = [name] if len(operator) <= OPERATOR else [name, f"({operator})"]
        top, *rest = _fill(too_long, MARGIN[2:], WIDTH)
        yield from (f"{index:>{INDEX}}{top[INDEX:]}", *rest)
        index, name, operator = "", "", operator * (len(operator) <= OPERATOR)
    yield _columns(index, name, operator, node["kernel"]) + _figures(node)
    notes = [*_listed(_shapes(node["inputs"])), f"-> {show_shape(node['output'])}"]
    if node["detail"]:
        notes.append(f" {node['detail']}")
    if fused:
        notes += _listed([f" with {fused[0]}", *fused[1:]])
    yield from _fill(notes, MARGIN, WIDTH)


def _shapes(shapes: Iterable[tuple[int, ...]]) -> list[str]:
    """Shapes as text. Three or more alike in a row are counted, as a Concat may have hundreds."""
    texts = []
    for text, equals in groupby(map(show_shape, shapes)):
        count = len(list(equals))
        texts += [text] * count if count < 3 else [f"{count} of {text}"]
    return texts


def _listed(items: list[str]) -> list[str]:
    """Puts a comma after every item but the last."""
    return [*(f"{item}," for item in items[:-1]), *items[-1:]]


def _fill(items: Iterable[str], margin: str, width: int) -> list[str]:
    """Wraps items into lines, breaking inside an item only if it is longer than a line."""
    room = width - len(margin)
    lines: list[str] = []
    for item in map(printable, items):
        if lines and len(lines[-1]) + 1 + len(item) <= room:
            lines[-1] += f" {item}"
        else:
            item = item.lstrip() if lines else item
            lines += [item[start : start + room] for start in range(0, len(item) or 1, room)]
    return [margin + line for line in lines]


def _columns(index: str, name: str, operator: str, kernel: str) -> str:
    return f"{index:>{INDEX}} {name:{NAME}} {operator:{OPERATOR}} {kernel:{KERNEL}.{KERNEL}}"


def _title(text: str) -> str:
    return f"{MARGIN[2:] + text:{LEFT}}"


def _time(part: Record) -> str:
    return f"{_number(part['seconds'] * 1e3, 9, 3)}{part['share']:7.1%}"


def _figures(part: Record) -> str:
    text = _time(part)
    if part["flops"]:
        text += _number(part["flops"] / 1e6, 10, 2) + _number(part["flops_per_second"] / 1e9, 8, 1)
    else:
        text += f"{'-':>10}{'-':>8}"
    return text + _number(part["tiles"], 6, 0)


def _number(value: float, width: int, decimals: int) -> str:
    """Right-aligns a number, giving up decimals and then digits to keep a space before it."""
    forms = (f"{value:.{decimals}f}", f"{value:.0f}", f"{value:.0e}")
    return f"{next((text for text in forms if len(text) < width), forms[-1]):>{width}}"
