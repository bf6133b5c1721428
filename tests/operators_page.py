"""Fills the generated parts of docs/operators.md: python -m tests.operators_page"""

import re
from pathlib import Path

import onnx

import tilert.formats.onnx.model
import tilert.formats.tflite.model  # noqa: F401
from tests.formats.onnx import suite
from tilert.formats import limits
from tilert.formats.onnx import schemas
from tilert.formats.onnx.registry import IMPORTERS as ONNX_IMPORTERS
from tilert.formats.tflite.registry import IMPORTERS as TFLITE_IMPORTERS

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def by_family(importers):
    """An importer's family is the module that it is written in."""
    families = {}
    for name, importer in importers.items():
        family = importer.function.__module__.rpartition(".")[2].replace("_", " ")
        families.setdefault(family, []).append(name)
    return dict(sorted(families.items()))


def operator_table(families):
    rows = [(family, ", ".join(sorted(names))) for family, names in families.items() if names]
    return table(("family", "operators"), rows)


def onnx_operators():
    defined, missing = [], []
    for schema in onnx.defs.get_all_schemas():
        name = f"{schema.domain}::{schema.name}".removeprefix("::")
        if name in ONNX_IMPORTERS:
            continue
        cases = [name for name, case in suite.cases().items() if uses(case, schema)]
        works = not cases or set(cases) - suite.listed(suite.UNSUPPORTED).keys()
        if schemas.has_definition(schema) and works:
            defined.append(name)
        elif not schema.domain:
            missing.append(name)
    others = {"expanded from ONNX's definition": defined, "**not supported**": missing}
    return operator_table(by_family(ONNX_IMPORTERS) | others)


def uses(case, schema):
    return [node.op_type for node in case.model.graph.node[:1]] == [schema.name]


def tflite_operators():
    named = {name + " (custom)" * custom: x for (name, custom), x in TFLITE_IMPORTERS.items()}
    return operator_table(by_family(named))


def suite_figures():
    unsupported, disputed = (len(suite.listed(x)) for x in (suite.UNSUPPORTED, suite.DISPUTED))
    total = len(suite.cases())
    rows = [
        ("pass at the suite's tolerances", f"{total - unsupported - disputed:,}"),
        ("raise `UnsupportedError`", f"{unsupported:,}"),
        ("differ, each for a stated reason", f"{disputed:,}"),
    ]
    return table((f"node cases of onnx {onnx.__version__}", f"{total:,}"), rows)


def stated_limits():
    rows = {
        "axes of a tensor": limits.RANK,
        "elements of a tensor": limits.ELEMENTS,
        "nodes, with functions expanded and loops unrolled": limits.NODES,
        "subgraphs and functions inside each other": limits.DEPTH,
        "steps of a loop that must be unrolled, or tensors in a sequence": limits.ITERATIONS,
        "elements of a sparse weight": limits.SPARSE_ELEMENTS,
        "the `sampling_ratio` of RoiAlign": limits.BIN_SAMPLES,
        "operands of an Einsum": limits.EINSUM_OPERANDS,
    }
    return table(("in a model", "at most"), [(what, f"{n:,}") for what, n in rows.items()])


PARTS = {
    "onnx": onnx_operators,
    "suite": suite_figures,
    "tflite": tflite_operators,
    "limits": stated_limits,
}


def regenerated():
    between = re.compile(r"(<!-- generated: (\w+) -->).*?(<!-- end -->)", re.DOTALL)
    return between.sub(lambda m: f"{m[1]}\n\n{PARTS[m[2]]()}\n\n{m[3]}", PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(regenerated())
