"""The node cases of ONNX's backend suite, and what becomes of each.

python -m tests.formats.onnx.suite [PATTERN...]    outcomes of the cases whose names match
python -m tests.formats.onnx.suite --update        rewrites the list of unsupported cases
"""

import argparse
import pickle
import re
import traceback
import warnings
from collections import Counter
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

import tilert
from tests.releases import has

FOLDER = Path(__file__).parent
UNSUPPORTED = FOLDER / "unsupported.txt"
DISPUTED = FOLDER / "disputed.txt"
LISTED_RELEASE = "1.24"
"""The release of onnx whose cases those two files list."""
REVISED = re.compile(
    r"test_(?!.*expanded)(attention_.*(gqa|qk_matmul_(bias|softcap))|l2normalization_axis_0"
    r"|maxunpool_export_with_output_shape|qlinearmatmul_.D_int8|rotary_embedding_.*rotary_dim"
    r"|resize_downsample_scales_(linear|cubic)_align_corners)"
)
"""The cases to which earlier releases gave other inputs or other expected values."""
MAKERS = "-".join(module.__version__ for module in (onnx, np, ml_dtypes))
"""The libraries that compute the expected values."""
CACHE = FOLDER.parents[2] / ".pytest_cache" / f"node-cases-{MAKERS}.pickle"


def in_session(model, inputs, **settings):
    with tilert.Session(model, workers=0, **settings) as session:
        return session.run(inputs)


def in_tiny_tiles(model, inputs):
    """A handful of tiles for each node, however large the case is."""
    largest = max((np.size(x) for x in inputs.values() if isinstance(x, np.ndarray)), default=0)
    return in_session(model, inputs, max_tile_elements=max(3, largest // 5))


EXECUTORS = {
    "reference": tilert.reference.run,
    "session": in_session,
    "tiles": in_tiny_tiles,
}


@cache
def cases():
    """By name. They are kept on disk, since onnx takes seconds to make them."""
    if not CACHE.exists():
        with warnings.catch_warnings(action="ignore"):
            made = collect_testcases(None)
        CACHE.parent.mkdir(exist_ok=True)
        draft = CACHE.with_suffix(f".{id(made)}")
        draft.write_bytes(pickle.dumps({case.name: case for case in made}))
        draft.replace(CACHE)
    made, is_current = pickle.loads(CACHE.read_bytes()), has(onnx=LISTED_RELEASE)
    return {name: case for name, case in made.items() if is_current or not REVISED.match(name)}


def listed(path):
    """The reason for each case in a file of `name: reason` lines."""
    lines = (line for line in path.read_text().splitlines() if line and line[0] != "#")
    return dict(line.split(": ", 1) for line in lines)


def as_array(data):
    if isinstance(data, onnx.TensorProto):
        return onnx.numpy_helper.to_array(data)
    return np.asarray(data) if isinstance(data, np.generic) else data


def check(case, execute):
    """Raises AssertionError unless every output is within the suite's own tolerances."""
    stored = {tensor.name for tensor in case.model.graph.initializer}
    names = [port.name for port in case.model.graph.input if port.name not in stored]
    for inputs, expected in case.data_sets:
        outputs = execute(case.model, dict(zip(names, map(as_array, inputs), strict=False)))
        actual = [outputs[port.name] for port in case.model.graph.output]
        expected = list(map(as_array, expected))
        if not has(numpy="2.0"):  # NumPy 1 cannot compare the types of ml_dtypes with a tolerance.
            assert [x.dtype for x in actual] == [x.dtype for x in expected]
            actual, expected = (
                [x.astype(np.float32) if x.dtype.kind == "V" else x for x in arrays]
                for arrays in (actual, expected)
            )
        Runner.assert_similar_outputs(expected, actual, case.rtol, case.atol)


def outcome(case, execute, *, verbose=False):
    """One of "pass", "unsupported", "wrong" and "error", and the reason."""
    try:
        check(case, execute)
    except tilert.UnsupportedError as error:
        return "unsupported", " ".join(str(error).split())
    except Exception as error:
        verdict = "wrong" if isinstance(error, AssertionError) else "error"
        brief = " ".join(f"{type(error).__name__}: {error}".split())[:240]
        return verdict, traceback.format_exc() if verbose else brief
    return "pass", ""


def main():
    parser = argparse.ArgumentParser(description="Runs the node cases of ONNX's backend suite.")
    parser.add_argument("patterns", nargs="*", help="regular expressions, searched for in names")
    parser.add_argument("--on", choices=EXECUTORS, default="session")
    parser.add_argument("--quiet", "-q", action="store_true", help="omit unsupported cases")
    parser.add_argument("--verbose", "-v", action="store_true", help="show tracebacks")
    parser.add_argument("--update", action="store_true", help=f"rewrite {UNSUPPORTED.name}")
    arguments = parser.parse_args()

    pattern, disputed = re.compile("|".join(arguments.patterns)), listed(DISPUTED)
    unsupported = {n: why for n, why in listed(UNSUPPORTED).items() if not pattern.search(n)}
    counts = Counter()
    for name in filter(pattern.search, cases()):
        verdict, reason = outcome(cases()[name], EXECUTORS[arguments.on], verbose=arguments.verbose)
        if name in disputed:
            verdict, reason = "disputed", f"({verdict}) {disputed[name]}"
        if verdict == "unsupported":
            unsupported[name] = reason
        counts[verdict] += 1
        if verdict != "pass" and not (arguments.quiet and verdict == "unsupported"):
            print(f"{verdict:11} {name}: {reason}")
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    if arguments.update:
        UNSUPPORTED.write_text("".join(f"{n}: {unsupported[n]}\n" for n in sorted(unsupported)))


if __name__ == "__main__":
    main()
