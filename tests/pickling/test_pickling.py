"""Stored pickles keep loading, and new ones name nothing that may move."""

import hashlib
import io
import pickle
from pkgutil import resolve_name

import cloudpickle
import numpy as np
import onnx
import pytest

import tilert
from tests.formats.onnx.test_external import ONE, WEIGHTS, save
from tests.hosts.programs import printed
from tests.matching import assert_matches
from tests.pickling import cases, fixtures
from tilert import pickling
from tilert.builder.layers import LOWERINGS
from tilert.formats.onnx.model import OnnxModel
from tilert.model.base import Options
from tilert.model.wrappers import Dequantised, Padded
from tilert.old_paths import OLD_PATHS

SESSIONS = ["graph_session", "onnx_session", "tflite_session"]


def tilert_names(pickled):
    """The globals of tilert that loading a pickle looks up. It raises if one does not resolve."""
    names = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}:{name}")
            return super().find_class(module, name)

    Noting(io.BytesIO(pickled)).load()
    return {name for name in names if name.startswith("tilert")}


@pytest.mark.parametrize("version", [1, 2])
def test_stored_pickles_give_the_right_values_in_a_fresh_process(version):
    ran = printed("-m", "tests.pickling.fixtures", "run", version).split()
    assert ran == list(fixtures.read(version))


def test_every_global_that_the_stored_pickles_name_resolves():
    stored = [pickled for version in (1, 2) for pickled, _, _ in fixtures.read(version).values()]
    names = set().union(*map(tilert_names, stored))
    assert {"tilert.graph.recording:Call", "tilert.pickling:restore"} <= names


def test_the_table_of_old_paths_leads_to_names_that_exist():
    for home, renamed in OLD_PATHS.values():
        assert set(renamed.values()) <= set(vars(resolve_name(f"tilert.{home}")))


def test_a_module_that_never_existed_is_not_served():
    with pytest.raises(ModuleNotFoundError):
        import tilert.graph.missing  # noqa: F401


def test_every_operator_of_the_builder_is_in_the_fixtures_or_is_pickled_here():
    """The fixtures hold only those that the first release had."""
    ops, later = set(), tilert.Graph()
    x = later.input("x", (2, 3))
    later.output(later.where(x > 0, x, later.min(x))[1, ::-1])
    copy = pickle.loads(pickle.dumps(tilert.Session(later, workers=0, kernels="numpy")))
    assert copy.run([[1.0, -5, 3], [4, -1, 6]])[0].tolist() == [6, -5, 4]

    class Visitor:
        def visit(self, node):
            ops.add(node.op)

    for graph in cases.graph(), later:
        graph.accept(Visitor())
    assert ops == set(LOWERINGS)


@pytest.mark.parametrize("name", SESSIONS)
def test_an_old_session_pickles_again_under_one_stable_name(name):
    pickled, inputs, expected = fixtures.read(1)[name]
    again = pickle.dumps(pickle.loads(pickled))
    assert tilert_names(again) == {"tilert.pickling:restore"}
    assert again.count(b"tilert") == 1  # No nested pickle names tilert either.
    fixtures.assert_computes(pickle.loads(again), inputs, expected)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_session_keeps_its_settings(version):
    session = pickle.loads(fixtures.read(version)["onnx_session"][0])
    assert repr(session) == repr(
        tilert.Session(cases.onnx_model(), any_size=True, **cases.SETTINGS)
    )


def test_an_old_graph_can_be_built_further():
    g = pickle.loads(fixtures.read(1)["graph"][0])
    g.output(g.reshape(g.input("more", (2, 2)), 4) + 1, "further")
    inputs = cases.IMAGE, cases.WORDS, np.eye(2)
    assert tilert.reference.run(g, inputs, outputs=["further"])[0].tolist() == [2, 1, 1, 2]


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.parametrize("module", [pickle, cloudpickle])
def test_a_session_with_a_lambda_survives_every_protocol(module, protocol):
    g = tilert.Graph()
    g.output(g.apply(tilert.custom_op(lambda x: 3 * x), g.input("x", (2,)) + 1))
    pickled = module.dumps(tilert.Session(g, workers=0, kernels="numpy"), protocol)
    assert tilert_names(pickled) == {"tilert.pickling:restore"}
    assert pickle.loads(pickled).run([1.0, 2.0])[0].tolist() == [6, 9]


def test_a_pickled_session_keeps_its_dummy_nodes_and_its_folder(tmp_path):
    session = tilert.Session(cases.onnx_file(), unsupported="dummy", spill_dir=tmp_path, workers=0)
    again = pickle.loads(pickle.dumps(session))
    assert repr(again) == repr(session)
    with pytest.raises(tilert.UnsupportedError, match="depend on"):
        again.run(cases.IMAGE)


def test_a_model_that_is_called_twice_is_pickled_once():
    g, model = tilert.Graph(), cases.onnx_model()
    g.output(g.call(model, g.call(model, g.input("x", cases.IMAGE.shape))[0])[0])
    assert pickle.dumps(tilert.load(g)).count(cases.onnx_file()) == 1


def test_wrapped_models_can_be_pickled():
    model = pickle.loads(pickle.dumps(Padded(Dequantised(cases.onnx_model()))))
    assert_matches(tilert.reference.run(model, cases.IMAGE)[0], (cases.IMAGE + cases.ramp(2)) * 3)


def test_version_2_knows_external_weights_by_size_digest_and_stamp(tmp_path):
    """No fixture can hold this case, since the pickle has the file's absolute path."""
    path = save(tmp_path)
    contents = (tmp_path / "weights.bin").read_bytes()

    def restored(digest):
        options = pickling.restore(2, "options", (False, {}, False), {})
        files = {"weights.bin": (len(contents), digest, (1, len(contents), 1))}
        return pickling.restore(2, "onnx", (path.read_bytes(), path, options, files), {})

    model = restored(hashlib.sha256(contents).digest())
    assert_matches(tilert.reference.run(model, ONE)[0], WEIGHTS + 1)
    assert tilert_names(pickle.dumps(model)) == {"tilert.pickling:restore"}
    with pytest.raises(tilert.ModelError, match="when it was pickled"):
        restored(bytes(32))


def test_what_old_pickles_call_for_external_weights_still_works(tmp_path):
    """cloudpickle stored the code of `from_bytes`, and a Graph named the weights' reader."""
    path = save(tmp_path)
    model = OnnxModel(onnx.load(path, load_external_data=False), path, Options())
    assert_matches(tilert.reference.run(model, ONE)[0], WEIGHTS + 1)
    read = resolve_name("tilert.formats.onnx.external:_read")
    assert read(tmp_path / "weights.bin", 8, WEIGHTS.nbytes) == WEIGHTS.tobytes()


def test_a_later_version_is_refused():
    class Later:
        def __reduce__(self):
            return pickling.restore, (pickling.VERSION + 1, "in another form")

    with pytest.raises(tilert.ModelError, match=r"format version 3.*Upgrade tilert"):
        pickle.loads(pickle.dumps(Later()))
