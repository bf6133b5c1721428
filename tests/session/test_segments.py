import tracemalloc

import numpy as np
from onnx import parser

import tilert

COUNT_UP = """
<ir_version: 9, opset_import: ["": 18]>
g (float[N] x, float limit) => (float[N] y) {
    go = Constant<value = bool {1}>()
    y = Loop("", go, x) <body = step (int64 i, bool c, float[N] a) => (bool more, float[N] b) {
        one = Constant<value = float {1}>()
        b = Add(a, one)
        top = ReduceMax<keepdims = 0>(b)
        more = Less(top, limit)
    }>
}"""


def test_a_loop_does_not_keep_its_state_of_every_step():
    x = np.zeros(1 << 18, np.float32)
    with tilert.Session(parser.parse_model(COUNT_UP), workers=0) as session:
        session.run({"x": x, "limit": np.float32(2)})
        for steps in (20, 20, 30, 10):  # traced, cached, and leaving the cache late and early
            tracemalloc.start()
            try:
                y = session.run({"x": x, "limit": np.float32(steps)})["y"]
                _, peak = tracemalloc.get_traced_memory()
            finally:
                tracemalloc.stop()
            np.testing.assert_array_equal(y, steps)
            assert peak < 8 * x.nbytes
