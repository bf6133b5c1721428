"""`tilert bench`."""

from tilert.cli.options import Execution, Files, Loading, ModelPath, Runs, Scaling, Shapes
from tilert.cli.timing import show_scaling
from tilert.predict.feeds import gather


def bench(
    model: ModelPath,
    files: Files = None,
    *,
    shapes: Shapes = None,
    runs: Runs = 10,
    scaling: Scaling,
    loading: Loading,
    execution: Execution,
) -> None:
    """Print time and speed-up by worker count.

    --workers is the most to try; by default, the usable cores.
    """
    show_scaling(*gather(loading.open(model), files, scaling, shapes), execution, runs)
