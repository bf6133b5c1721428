"""Shows a model's nodes to a visitor, and draws them in Graphviz's language."""

from collections.abc import Iterable, Mapping
from typing import Any

from tilert.dtypes import type_name
from tilert.graph.core import Node


def visit_all(nodes: Iterable[Node], visitor: Any) -> None:
    """Calls `visitor.visit_<op>` or else `visitor.visit` for each node, if it has either."""
    for node in list(nodes):
        method = getattr(visitor, f"visit_{node.op}", None) or getattr(visitor, "visit", None)
        if method:
            method(node)


class DotVisitor:
    """Collects statements of Graphviz's language. Constants are left out."""

    def __init__(self) -> None:
        self.statements: list[str] = []
        self._makers: dict[Any, str] = {}

    def visit(self, node: Node) -> None:
        self.add("box", [node.name, f"{node.op} {node.detail}".strip()], node.inputs, node.outputs)

    def add(
        self, shape: str, lines: list[str], inputs: Iterable[Any], outputs: Iterable[Any]
    ) -> None:
        vertex = f"n{len(self.statements)}"
        self.statements.append(f"{vertex} [shape={shape}, label={_label(*lines)}];")
        for tensor in inputs:
            if tensor in self._makers:
                label = _label(f" {type_name(tensor.dtype)} {tensor.shape}")
                self.statements.append(f"{self._makers[tensor]} -> {vertex} [label={label}];")
        self._makers |= dict.fromkeys(outputs, vertex)


def to_dot(nodes: Iterable[Node], inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> str:
    visitor = DotVisitor()
    for name, tensor in inputs.items():
        visitor.add("ellipse", [name], [], [tensor])
    visit_all(nodes, visitor)
    for name, tensor in outputs.items():
        visitor.add("ellipse", [name], [tensor], [])
    return "\n".join(["digraph tilert {", *(f"  {line}" for line in visitor.statements), "}\n"])


def _label(*lines: str) -> str:
    """A quoted label in which Graphviz finds no escape and no entity."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    shown = ("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines)
    return '"' + "\\n".join(line.translate(escapes) for line in shown) + '"'
