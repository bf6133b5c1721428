"""What is public is a promise. A name may be added here, but none may leave or change."""

import inspect
import tomllib
from pathlib import Path
from pkgutil import resolve_name

import pytest
import typer

import tilert
from tilert.cli import app, main

ROOT = Path(__file__).parents[1]

NAMES = {
    "tilert": "Graph InputError MemoryLimitError ModelError RunTimeout Session TilertError "
    "UnsupportedError WorkerError custom_op load predict reference",
    "tilert.reference": "run",
    "tilert.dask": "run",
    "tilert.onnx_backend": "is_compatible prepare run_model run_node supports_device",
    "tilert.ort": "ExecutionMode ExecutionOrder GraphOptimizationLevel IOBinding "
    "InferenceSession ModelMetadata NodeArg OrtAllocatorType OrtArenaCfg OrtDevice OrtMemType "
    "OrtMemoryInfo OrtValue RunOptions SessionIOBinding SessionOptions copy_tensors "
    "create_and_register_allocator disable_telemetry_events enable_telemetry_events "
    "get_all_providers get_available_providers get_build_info get_device get_version_string "
    "has_collective_ops install preload_dlls set_default_logger_severity "
    "set_default_logger_verbosity set_global_thread_pool_sizes set_seed",
}

WINDOW = "*, stride=None, padding='valid', activation=None, name=None"
FILTER = "x, filter, bias=None, *, stride=1, padding='valid', dilation=1"
SIGNATURES = {
    "Session": "model, *, workers=None, memory_limit=None, kernels='auto', winograd=True, "
    "max_tile_elements=None, any_size=False, custom_ops=None, unsupported='error', spill_dir=None, "
    "seed=None",
    "Session.run": "inputs, *, outputs=None, into=None, pad=False, dequantize=False, "
    "timeout=None, progress=None",
    "Session.plan": "inputs=None, *, into=None, pad=False",
    "Session.profile": "inputs, *, runs=10",
    "Session.close": "",
    "predict": "model, source, destination=None, *, axes=None, model_axes=None, channels=None, "
    "percentiles=None, mean=None, std=None, resize=False, pad=False, patch=None, overlap=None, "
    "dequantize=False, post=None, dtype=None, out_scale=None, keep_alpha=False, window=None, "
    "resume=False, timeout=None, progress=None, **settings",
    "load": "source, *, any_size=False, custom_ops=None",
    "custom_op": "function, *, halo=None, shape=None, dtype=None",
    "reference.run": "model, inputs, *, outputs=None, seed=None",
    "dask.run": "session, inputs, *, outputs=None, pad=False, dequantize=False",
    "Graph.conv2d": f"{FILTER}, groups=1, activation=None, name=None",
    "Graph.depthwise_conv2d": f"{FILTER}, activation=None, name=None",
    **{f"Graph.{kind}_pool2d": f"x, window, {WINDOW}" for kind in ("average", "l2", "max")},
    "Graph.resize2d": "x, size, *, mode='nearest', name=None",
    "Graph.split": "x, num_splits=None, *, axis=0, size_splits=None, name=None",
    "Graph.reduce_join": "x, axis=None, *, separator='', keep_dims=False, name=None",
}

METHODS = {
    "Session": "close inputs outputs plan profile run",
    "Graph": "accept apply argmax average_pool2d call cast clip concat conv2d depthwise_conv2d "
    "dummy input l2_pool2d logistic max max_pool2d mean min output pad reduce_join relu relu6 "
    "reshape resize2d round sigmoid softmax split sqrt std sum tanh to_dot transpose where",
}

EXECUTION = (
    "--workers --memory-limit --spill-dir --kernels --winograd --no-winograd --max-tile-elements "
    "--seed"
)
SETTINGS = f"{EXECUTION} --any-size --unsupported --pad"
FEEDING = f"{SETTINGS} --mean --std --resize --percentiles --axes --model-axes --channels"
FLAGS = {
    "run": f"{FEEDING} -o --output --out-format --out-scale --dequantize --labels --top "
    "--scheduler --patch --overlap --post --dtype --keep-alpha --window --resume",
    "inspect": f"{SETTINGS} --shape --plan --dot",
    "profile": f"{FEEDING} --shape --runs --json --trace",
    "verify": f"{FEEDING} --shape --tolerance",
    "bench": f"{FEEDING} --shape --runs",
    "demo": f"{EXECUTION} --runs",
}


@pytest.mark.parametrize("name", NAMES)
def test_a_module_exports_these_names(name):
    module = resolve_name(name)
    assert sorted(module.__all__) == NAMES[name].split()
    assert all(hasattr(module, member) for member in module.__all__)


@pytest.mark.parametrize("name", METHODS)
def test_a_class_has_these_members(name):
    assert [x for x in dir(getattr(tilert, name)) if x[0] != "_"] == METHODS[name].split()


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_function_takes_these_arguments(name):
    parameters = inspect.signature(resolve_name(f"tilert:{name}")).parameters.values()
    plain = [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
    assert str(inspect.Signature(plain)) == f"({SIGNATURES[name]})"


def test_the_commands_have_these_flags_and_the_manual_names_them():
    found = {
        name: {flag for x in command.params for flag in x.opts + x.secondary_opts if flag[0] == "-"}
        for name, command in typer.main.get_command(app).commands.items()
    }
    assert found == {name: set(flags.split()) for name, flags in FLAGS.items()}
    manual = (ROOT / "docs/command-line.md").read_text()
    assert [x for x in set().union(*found.values()) if f"`{x}" not in manual] == []


def test_the_version_is_the_packages(capsys):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert (tilert.__version__, capsys.readouterr().out) == (version, f"tilert {version}\n")
