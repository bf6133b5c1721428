"""`tilert inspect`: prints a model's inputs, outputs and operators, its plan or its graph."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from tilert.builder.visitors import to_dot
from tilert.cli.console import counted, say, show, show_table
from tilert.cli.inputs import input_shapes
from tilert.cli.options import Execution, Loading, ModelPath, Shapes, Unsupported
from tilert.errors import InputError, ModelError, UnsupportedError
from tilert.graph.core import Graph, NeedsData
from tilert.model.base import Model, Port
from tilert.ops.base import TensorSpec
from tilert.scheduler.plan import printable

ASSUMED_SIZE = 256
"""Stands for a free size, when only the operators are wanted. Most networks can take it."""


def inspect(
    model: ModelPath,
    *,
    plan: Annotated[
        bool,
        Option(
            "--plan", help="Also print how a run would be tiled, and the memory that it would need."
        ),
    ] = False,
    dot: Annotated[bool, Option("--dot", help="Print only the graph, for Graphviz.")] = False,
    shapes: Shapes = None,
    loading: Loading,
    execution: Execution,
) -> None:
    """Print a model's inputs, outputs and operators.

    Anything that tilert does not support is listed too.
    """
    if plan and dot:
        raise InputError("give either --plan or --dot")
    loaded, unsupported = _open(model, loading)
    if not dot:
        for role, ports in ("input ", loaded.inputs), ("output", loaded.outputs):
            for port in ports:
                show(f"{role}  {port}{_quantisation(port)}")
    if unsupported:
        (say if dot else show)(f"unsupported: {unsupported}")
    specs = _specs(loaded, shapes or [], needed=plan or dot, free=None if plan else ASSUMED_SIZE)
    graph = Graph() if specs is None else _trace(loaded, specs, strict=bool(plan or dot or shapes))
    if dot:
        show(to_dot(graph.nodes, graph.inputs, graph.outputs).rstrip())
    elif graph.nodes:
        show(f"\n{counted(len(graph.nodes), 'node')}")
        show_table(["operator", "count"], Counter(x.op for x in graph.nodes).most_common(), left=1)
    if plan and specs is not None:
        with execution.session(loaded) as session:
            show(f"\n{session.plan({name: spec.shape for name, spec in specs.items()})}")
        if graph.notes:
            show("\nstored sizes, as --any-size reads them:")
            for note in dict.fromkeys(graph.notes):
                show(f"  {printable(note)}")


def _open(path: Path, loading: Loading) -> tuple[Model, str]:
    """The model, with dummy nodes if it needs any, and a text that lists what is unsupported."""
    try:
        return replace(loading, unsupported=Unsupported.error).open(path), ""
    except UnsupportedError as error:
        try:
            model = replace(loading, unsupported=Unsupported.dummy).open(path)
        except (ModelError, UnsupportedError):
            raise error from None
        return model, str(error).removeprefix(f"{path}: ")


def _quantisation(port: Port) -> str:
    if port.scale is None:
        return ""
    if np.ndim(port.scale):
        return ", quantised by channel"
    return f", scale {port.scale:.6g}, zero point {port.zero_point}"


def _specs(
    model: Model, shapes: list[str], *, needed: bool, free: int | None
) -> dict[str, TensorSpec] | None:
    try:
        found = input_shapes(model.inputs, shapes, free)
    except InputError as error:
        if needed or shapes:
            raise
        say(f"the operators are not listed: {error}")
        return None
    for port, shape in found:
        if port.fixed_spec() is None:
            say(f'taking {shape} for input "{port.name}"')
    return {port.name: TensorSpec(shape, port.dtype) for port, shape in found}


def _trace(model: Model, specs: dict[str, TensorSpec], *, strict: bool) -> Graph:
    """As much of the graph as is known without a run. Unless `strict`, the sizes are a guess."""
    graph, names = Graph(), [port.name for port in model.outputs]
    inputs = [graph.input(name, spec) for name, spec in specs.items()]
    try:
        graph.outputs = dict(zip(names, model.build(graph, inputs, names), strict=True))
    except NeedsData as error:
        say(f"only the nodes before this one are shown: {error}")
    except ModelError as error:
        if strict:
            model.trace(list(specs.values()))  # Its error names the nearest shapes that work.
            raise InputError(f"the model cannot take these shapes: {error}") from error
        say(f"only the nodes before this one are shown; try --shape: {error}")
    return graph
