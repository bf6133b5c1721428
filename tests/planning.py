"""Plans and runs below the Session, for any instruction set."""

from hypothesis import strategies as st

from tilert.formats import open_model
from tilert.graph.core import Graph
from tilert.graph.subgraphs import extract
from tilert.jit import llvm
from tilert.jit.isa import ISAS
from tilert.ops.base import TensorSpec
from tilert.passes import optimise
from tilert.runtime.context import RunContext
from tilert.runtime.inline import InlineRunner
from tilert.runtime.program import ConstantStore, Program
from tilert.scheduler.problem import Target
from tilert.scheduler.schedule import schedule

HOST = llvm.best_isa()


def _on_this_host(isa):
    """Where the CPU lacks a set, its vector width and register tiles run on the host's own."""
    if llvm.runnable(isa):
        return isa
    return isa._replace(architecture="", features=HOST.features, has_fma=HOST.has_fma)


ALL_ISAS = {name: _on_this_host(isa) for name, isa in ISAS.items()}
KERNEL_SETS = {"numpy": None} | {
    name: HOST if HOST.name.startswith(f"{name}_") else isa
    for name, isa in ALL_ISAS.items()
    if "_" not in name
}
"""One set of each family. Those with a suffix differ only in their products of integers."""
FUSING_HERE = [name for name, isa in ISAS.items() if isa.has_fma and llvm.runnable(isa)]
"""The sets that this CPU really runs, and that give portable bits."""


@st.composite
def targets(draw, isa, size):
    """Some way to cut outputs of about `size` elements."""
    cap = st.one_of(st.none(), st.integers(max(1, size // 40), max(1, size)))
    return Target(draw(st.sampled_from([0, 2, 3, 5, 16])), isa, draw(cap))


def graph_of(problem, constant_weights=False):
    """A graph of the one operator, and its inputs."""
    graph, count = Graph(), 1 if constant_weights else len(problem.inputs)
    inputs = [graph.input(f"x{n}", spec) for n, spec in enumerate(problem.specs[:count])]
    inputs += map(graph.constant, problem.inputs[count:])
    graph.outputs["y"] = graph.add(problem.op, *inputs)
    return graph, problem.inputs[:count]


def traced(network):
    x = network.input
    return open_model(network.graph).trace([TensorSpec(x.shape, x.dtype)]), [x]


def program_of(graph, target, passes=True, planner=schedule):
    """Leaves `graph` as it is. The program takes all of its inputs, used or not."""
    part, sources = extract(graph.outputs, set(graph.inputs.values()))
    used = dict(zip(sources, part.inputs.values(), strict=True))
    part.inputs = {
        name: used[x] if x in used else part.input(name, x.spec) for name, x in graph.inputs.items()
    }
    if passes:
        optimise(part, target.isa)
    return Program.of(*planner(part, target), ConstantStore(), target.isa or HOST)


def run(program, inputs):
    return InlineRunner().run(program, inputs, RunContext())
