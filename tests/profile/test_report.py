"""`Session.profile` on real runs."""

import json
from html import escape

import numpy as np
import pytest

import tilert
from tests.formats.onnx.models import parse

AWKWARD = 'a"b<c>[red]'
X = np.ones((1, 224, 224, 3), "float32")


def network(name="stem"):
    g = tilert.Graph()
    x = g.input("x", X.shape)
    y = g.conv2d(x, np.ones((32, 3, 3, 3), "float32"), stride=2, padding="same", name=name)
    y = g.max_pool2d(g.relu(y, name="rectify"), 2, name="pool")
    y = g.depthwise_conv2d(g.reshape(y, (2, 28, 56, 32), name="fold"), np.ones((1, 3, 3, 32)))
    g.output(g.sum(y, name="total"), "y")
    return g


def profile_of(model, inputs=X, **settings):
    with tilert.Session(model, **{"workers": 0, **settings}) as session:
        return session.profile(inputs, runs=2)


def nodes_of(profile):
    return json.loads(profile.to_json())["nodes"]


def events_of(profile, folder):
    profile.save_trace(folder / "trace.json")
    return json.loads((folder / "trace.json").read_text())["traceEvents"]


@pytest.mark.parametrize("kernels", ["native", "numpy"])
def test_a_row_says_what_its_nodes_are(kernels):
    nodes = nodes_of(profile_of(network(), kernels=kernels))
    assert [node["index"] for node in nodes] == list(range(len(nodes)))
    stem, pool, fold, depthwise, *_, total = nodes
    assert stem["names"] == ["stem", "rectify"]
    assert (stem["inputs"], stem["output"]) == ([[1, 224, 224, 3]], [1, 112, 112, 32])
    assert (stem["detail"], stem["flops"]) == ("3x3 stride 2x2 pads 0,1,0,1", 21_676_032)
    assert stem["kernel"] == {"native": "Dense", "numpy": "NumPy"}[kernels]
    assert pool["detail"].startswith("max 2x2")
    assert (fold["names"], fold["kernel"], fold["tiles"]) == (["fold"], "view", 0)
    assert depthwise["detail"].endswith("depthwise")
    assert (total["names"], total["output"]) == (["total"], [])


@pytest.mark.parametrize("workers", [0, 2])
def test_the_trace_has_a_lane_per_worker_and_a_bar_per_tile_of_the_plan(workers, tmp_path):
    with tilert.Session(network(), workers=workers, max_tile_elements=20_000) as session:
        before = session.run(X)[0]
        profile, plan = session.profile(X, runs=1), session.plan(X)
        assert session.run(X)[0] == before
    events = events_of(profile, tmp_path)
    lanes = {x["tid"]: x["args"]["name"] for x in events if x["ph"] == "M"}
    assert list(lanes.values()) == (["worker 0", "worker 1"] if workers else ["caller"])
    bars = [x for x in events if x["ph"] == "X"]
    assert {bar["tid"] for bar in bars} <= set(lanes)
    assert len({(bar["name"], str(bar["args"])) for bar in bars}) == len(bars) == plan.tiles


def test_rows_and_operators_add_up_to_the_run():
    record = json.loads(profile_of(network()).to_json())
    for rows in (record["nodes"], record["operators"]):
        assert sum(row["share"] for row in rows + record["outside"]) == pytest.approx(1)


def test_a_name_stays_text_everywhere(tmp_path):
    profile = profile_of(network(AWKWARD))
    assert f" {AWKWARD} " in str(profile)
    assert escape(AWKWARD) in profile._repr_html_()
    assert nodes_of(profile)[0]["names"][0] == AWKWARD
    assert any(f"{AWKWARD} + rectify" in event["name"] for event in events_of(profile, tmp_path))


@pytest.mark.parametrize("name", ["/encoder/layer.0/attention/self/query/MatMul", "long" * 60])
def test_long_names_are_whole_and_keep_the_table_within_100_columns(name):
    table = str(profile_of(network(name)))
    assert max(map(len, table.splitlines())) <= 100
    assert name in "".join(table.split())


def test_control_characters_in_a_name_are_spelled_out():
    assert r"a\x1b[31m\nb" in str(profile_of(network("a\x1b[31m\nb")))


def test_every_segment_of_a_run_is_covered():
    model = parse("(float[6] x) => (int64[1, ?] y) { at = NonZero(x) y = Neg(at) }")
    record = json.loads(profile_of(model, np.float32([0, 1, 0, 2, 3, 0])).to_json())
    assert (record["nodes"][-1]["operator"], record["nodes"][-1]["output"]) == ("Neg", [1, 3])
    assert "between segments" in [part["what"] for part in record["outside"]]


def test_a_join_of_strings_is_under_its_nodes_name():
    g = tilert.Graph()
    g.output(g.reduce_join(g.input("x", (2, 2), "string"), 1, name=AWKWARD), "y")
    nodes = nodes_of(profile_of(g, np.array([["a", "b"], ["c", "d"]])))
    assert any(node["names"] == [AWKWARD] and node["tiles"] for node in nodes)


def test_a_model_with_unknown_operators_can_be_profiled_with_dummies():
    model = parse("(float[6] x) => (float[6] y) <float[6] t> { t = my.Magic(x) y = Relu(t) }")
    nodes = nodes_of(profile_of(model, np.ones(6, "float32"), unsupported="dummy"))
    assert len(nodes) == 2
    assert nodes[-1]["operator"] == "Relu"


@pytest.mark.parametrize("workers", [0, 1])
def test_a_run_with_nothing_to_compute_has_a_profile(workers, tmp_path):
    model = parse("(float[0] x) => (float[0] y) { y = Relu(x) }")
    profile = profile_of(model, np.ones(0, "float32"), workers=workers)
    assert nodes_of(profile) == []
    assert "by worker" in str(profile)
    assert [event["ph"] for event in events_of(profile, tmp_path)] == ["M"]


@pytest.mark.parametrize("runs", [0, -1, 1.5, True, "3", None])
def test_a_wrong_number_of_runs_is_refused(runs):
    with pytest.raises(tilert.InputError, match="runs must be"):
        tilert.Session(network(), workers=0).profile(X, runs=runs)


def test_a_trace_that_cannot_be_written_names_its_path(tmp_path):
    with pytest.raises(tilert.InputError, match=r"cannot write .*missing"):
        profile_of(network()).save_trace(tmp_path / "missing" / "trace.json")
