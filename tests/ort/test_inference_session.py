"""Programs written for ONNX Runtime see the same through `tilert.ort`."""

import multiprocessing
import pickle
import queue
import sys
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import tilert
from tests.formats.onnx.models import parse
from tests.matching import assert_matches
from tests.ort.both import RELU, X, assert_same, onnx_bytes
from tilert import ort
from tilert.ort import environment, loading
from tilert.ort.exceptions import Fail, InvalidArgument

FEED = {"x": np.float32([[1, -2, 3]]), "n": np.array(7)}


def settings(session):
    return session._runner.session._settings


@pytest.fixture
def model():
    proto = parse("""(float[batch, 3] x, int64 n) => (float[batch, 3] y, int64 m) {
        y = Relu(x)
        m = Add(n, n)
    }""")
    helper.set_model_props(proto, {"alphabet": "abc"})
    proto.producer_name, proto.model_version = "someone", 3
    return proto.SerializeToString()


@pytest.mark.parametrize("names", [None, [], ["m"], ["m", "y"]])
def test_a_run_gives_a_list_in_the_order_asked_for(model, names):
    ours, theirs = (
        module.InferenceSession(model).run(names, FEED) for module in (ort, onnxruntime)
    )
    assert isinstance(ours, list)
    for actual, expected in zip(ours, theirs, strict=True):
        assert_matches(actual, expected)


def test_a_session_describes_the_model_as_onnx_runtime_does(model):
    def describe(session):
        meta, ports = session.get_modelmeta(), session.get_inputs() + session.get_outputs()
        facts = meta.producer_name, meta.graph_name, meta.version, meta.custom_metadata_map
        return facts, [(port.name, port.type, port.shape) for port in ports]

    assert describe(ort.InferenceSession(model)) == describe(onnxruntime.InferenceSession(model))


@pytest.mark.parametrize(
    "name",
    ["ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "OrtAllocatorType", "OrtMemType"],
)
def test_enums_have_onnx_runtimes_values(name):
    for member in getattr(ort, name):
        assert int(getattr(getattr(onnxruntime, name), member.name)) == member


def test_threads_become_workers_and_other_options_are_accepted(model, monkeypatch):
    monkeypatch.setattr(loading, "usable_cores", lambda: 4)
    options, workers = ort.SessionOptions(), []
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    ort.set_default_logger_severity(3)
    ort.disable_telemetry_events()
    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    for options.intra_op_num_threads in (0, 1, 2, 4):
        workers.append(settings(ort.InferenceSession(model, options, providers)).workers)
    assert workers == [None, 0, 2, None]
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"


def test_tilerts_settings_are_keywords_and_win_over_options(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model, options, workers=3, memory_limit="64MiB", colour="red")
    assert (settings(session).workers, settings(session).memory_limit) == (3, "64MiB")
    with pytest.warns(UserWarning, match="Did you mean memory_limit="):
        ort.InferenceSession(model, memory_limt="64MiB")


def test_custom_operators_can_be_given():
    model = onnx_bytes("(float[2] x) => (float[2] y) { y = my.Twice(x) }")
    twice = tilert.custom_op(lambda x: 2 * x)
    session = ort.InferenceSession(model, custom_ops={"my::Twice": twice}, workers=0)
    assert session.run(None, {"x": [1, 2]})[0].tolist() == [2, 4]


def test_asking_only_for_a_gpu_warns_and_runs_on_the_cpu(model):
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ort.InferenceSession(model, providers=[("CUDAExecutionProvider", {})])
    assert session.get_providers() == ort.get_available_providers() == ["CPUExecutionProvider"]
    assert session.run(["m"], FEED, ort.RunOptions()) == [14]


def test_options_that_would_change_the_result_are_refused():
    with pytest.raises(tilert.UnsupportedError, match="custom_ops"):
        ort.SessionOptions().register_custom_ops_library("operators.so")
    with pytest.raises(tilert.UnsupportedError, match="weights"):
        ort.SessionOptions().add_initializer("w", None)


@pytest.mark.parametrize("name", ["add_initializer", "add_external_initializers"])
def test_options_can_replace_a_weight(name, tmp_path):
    model = parse("(float[2] x) => (float[2] y) { y = Mul(x, w) }", w=np.float32([1, 1]))
    if name == "add_external_initializers":
        onnx.external_data_helper.set_external_data(model.graph.initializer[0], "absent.bin")
        model.graph.initializer[0].ClearField("raw_data")
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())

    def run(module, weight):
        options, value = module.SessionOptions(), module.OrtValue.ortvalue_from_numpy(weight)
        getattr(options, name)(*(("w", value) if name == "add_initializer" else (["w"], [value])))
        return module.InferenceSession(path, options).run(None, {"x": X[0]})

    assert_same(lambda module: run(module, np.float32([3, 5])))
    with pytest.raises(InvalidArgument, match=r'"w" is float32 \(2,\) in the model'):
        run(ort, np.float32([3, 5, 7]))


def test_a_model_in_bytes_finds_its_weights_in_the_configured_folder(tmp_path):
    model = parse("(float[2] x) => (float[2] y) { y = Mul(x, w) }", w=np.float32([3, 5]))
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)

    def run(module):
        options = module.SessionOptions()
        options.add_session_config_entry(loading.WEIGHTS_FOLDER, str(tmp_path))
        return module.InferenceSession(path.read_bytes(), options).run(None, {"x": X[0]})

    assert_same(run)


def test_the_private_attributes_that_programs_read_are_there(model, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(model)

    def read(module, source):
        session = module.InferenceSession(source, providers=["CPUExecutionProvider"])
        names = [x.name for x in (*session._inputs_meta, *session._outputs_meta)]
        facts = session._model_meta.producer_name, session._sess_options.enable_profiling
        return session._model_path, session._model_bytes, session._providers, names, facts

    for source in model, path:
        assert read(ort, source) == read(onnxruntime, source)


def test_a_seed_repeats_the_numbers_of_later_sessions(monkeypatch):
    monkeypatch.setattr(environment.DEFAULTS, "seed", None)
    model = onnx_bytes("(float[1, 2] x) => (float[1, 2] y) { y = RandomNormalLike(x) }")

    def draw(seed):
        ort.set_seed(seed)
        return ort.InferenceSession(model).run(None, {"x": X})[0].tolist()

    assert draw(-1) == draw(-1) != draw(2)


def reports(module, feeds):
    """What the callback of `run_async` gets for each feed."""
    options, calls = module.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session, found = module.InferenceSession(RELU, options), []
    for feed in feeds:
        session.run_async(None, feed, lambda ys, *rest: calls.put((np.array(ys), *rest)), "mine")
        outputs, data, error = calls.get(timeout=60)
        found.append((outputs.tolist(), data, bool(error)))
    with pytest.raises(ValueError, match="missing"):
        session.run_async(None, {}, print, None)
    return found


def test_an_asynchronous_run_calls_back_with_outputs_or_a_message():
    feeds = [{"x": X}, {"x": np.ones((1, 3), np.float32)}]
    assert reports(ort, feeds) == reports(onnxruntime, feeds)


def test_an_error_in_a_callback_is_shown(monkeypatch):
    shown = queue.Queue()
    monkeypatch.setattr(sys, "excepthook", lambda kind, *_: shown.put(kind))
    ort.InferenceSession(RELU).run_async(None, {"x": X}, lambda *_: 1 / 0, None)
    assert shown.get(timeout=60) is ZeroDivisionError


def test_terminate_ends_a_run_from_another_thread_and_the_session_goes_on():
    model = onnx_bytes("""(float[1, 2] x, int64 steps) => (float[1, 2] y) {
        y = Loop(steps, "", x) <body = step (int64 i, bool go, float[1, 2] a)
            => (bool again, float[1, 2] b) { again = Identity(go) b = Neg(a) }>
    }""")
    session, options = ort.InferenceSession(model), ort.RunOptions()
    threading.Timer(0.1, setattr, (options, "terminate", True)).start()
    with pytest.raises(Fail, match="terminate"):
        session.run(None, {"x": X, "steps": np.array(2**62)}, options)
    options.terminate = False
    assert_matches(session.run(None, {"x": X, "steps": np.array(3)}, options)[0], -X)


class Labelled(ort.InferenceSession):
    label = None


def test_a_pickle_keeps_the_path_the_settings_and_a_subclass(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(RELU)
    session = Labelled(path, memory_limit="64MiB")
    session.label = "relu"
    path.unlink()
    copy = pickle.loads(pickle.dumps(session))
    assert (copy.label, copy._model_path) == ("relu", str(path))
    assert (settings(copy), copy.get_outputs()) == (settings(session), session.get_outputs())
    assert_matches(copy.run(None, {"x": X})[0], X.clip(0))


def test_a_pickle_names_no_private_module():
    assert b"tilert.ort." not in pickle.dumps(ort.InferenceSession(RELU))


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_run_asynchronously():
    session, context = ort.InferenceSession(RELU), multiprocessing.get_context("fork")

    def run():
        results = queue.Queue()
        session.run_async(None, {"x": X}, lambda outputs, *_: results.put(outputs), None)
        assert_matches(results.get(timeout=60)[0], X.clip(0))

    run()
    (child := context.Process(target=run)).start()
    child.join()
    assert child.exitcode == 0
