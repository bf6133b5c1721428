"""The valid inputs from which each target's fuzzing starts.

python -m tests.fuzz.seeds FOLDER TARGET...    writes them to FOLDER/TARGET/corpus
"""

import io
import json
import sys
from copy import deepcopy
from pathlib import Path

import nibabel
import numpy as np
import soundfile
import tifffile
from flatbuffers import flexbuffers
from onnx import TensorProto, helper, numpy_helper

from tests.formats.onnx import suite
from tests.formats.onnx.calls import Call, Stored, floats, ints, noise
from tests.formats.onnx.models import parse
from tests.formats.tflite import test_signatures
from tests.formats.tflite.cases import CASES, real, weights
from tests.formats.tflite.files import Operator, Tensor, computed, options, write
from tests.formats.tflite.test_operators import doubling_loop, subgraph
from tests.formats.tflite.test_weights import integer_cases, integer_form, sparse
from tests.fuzz.targets import LONGEST_BYTES, SUFFIXES
from tests.hosts.mutations import layers
from tilert.storage.tiff import geo, tags

STORED_ELEMENTS = 24
"""An input of ONNX's suite with up to this many elements becomes a weight, and so is mutated."""


def flatbuffer():
    yield doubling_loop(1)
    yield test_signatures.model(test_signatures.USUAL)
    yield Operator("DENSIFY", [sparse(np.triu(weights(4, 6)), (2, 2))]).alone()[0]
    table = np.int32([2, 16, 17, 19]).tobytes() + b"abc"
    words = Tensor(np.array(["a", "bc"], object), stored=True, data=table)
    yield Operator("GATHER", [words, [1]], options("Gather"), [computed(object)]).alone()[0]
    choice = options("If", thenSubgraphIndex=1, elseSubgraphIndex=2)
    branches = (subgraph(Operator(kind, [real(2)])) for kind in ("NEG", "EXP"))
    yield write(subgraph(Operator("IF", [Tensor(np.array([True])), real(2)], choice)), *branches)
    for operator, dtype in (x.values for x in list(integer_cases())[::7]):
        yield integer_form(operator, dtype).alone()[0]


def tflite():
    yield from flatbuffer()
    operands, moves = [real(1, 3, 3, 2), weights(4, 2, 2, 2), weights(4)], np.int32([1, 2, 2])
    yield Operator("Convolution2DTransposeBias", operands, moves.tobytes()).alone()[0]
    x, spectrum, size = real(2, 3, 5), computed("complex64"), computed()
    steps = (
        Operator("RFFT2D", [x, [4, 8]], outputs=[spectrum]),
        Operator("COMPLEX_ABS", [spectrum], outputs=[size]),
    )
    yield write(([x], steps, [size]))
    seeded = options("Random", seed=1, seed2=2)
    for kind in "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL":
        yield Operator(kind, [[2, 3]], seeded).alone()[0]
    yield Operator("MULTINOMIAL", [real(1, 4), 5], seeded, [computed("int64")]).alone()[0]
    # A model is fed ones, which are no shape that a RESHAPE could take.
    yield from (x.alone()[0] for x in CASES if x.kind != "RESHAPE" or len(x.fed) == 1)


def flexbuffer():
    yield from (x.options for x in CASES if isinstance(x.options, bytes))
    yield bytes(flexbuffers.Dumps({"wide": 2**40, "text": "a", "list": [1, 2], "half": 0.5}))


def onnx():
    yield from (call.model().SerializeToString() for call in [*layers(), *contributed()])
    function = (
        '<domain: "my", opset_import: ["" : 21]> F <a> (x) => (y) { y = Elu<alpha: float = @a>(x) }'
    )
    calling = "(float[n] x) => (float[n] y) { y = my.F<a = 0.5>(x) }"
    yield parse(calling, functions=function).SerializeToString()
    thin = parse("(float[4] x) => (float[4] y) { y = Add(x, w) }")
    stored = numpy_helper.from_array(floats(1, 2), "w"), numpy_helper.from_array(ints(0, 3))
    thin.graph.sparse_initializer.append(helper.make_sparse_tensor(*stored, [4]))
    yield thin.SerializeToString()
    left_out, forms = suite.listed(suite.UNSUPPORTED), {}
    for name, case in sorted(suite.cases().items()):
        inputs, outputs = (list(map(suite.as_array, arrays)) for arrays in case.data_sets[0])
        is_small = all(isinstance(x, np.ndarray) and x.size < 2000 for x in inputs + outputs)
        if is_small and "expanded" not in name and name not in left_out:
            forms.setdefault(_form(case.model), (case.model, inputs))
    yield from (_with_weights(*case).SerializeToString() for case in forms.values())


def _form(model):
    """What cases share if they differ in numbers alone."""
    nodes = model.graph.node
    return tuple((x.op_type, len(x.input), *((a.name, a.s) for a in x.attribute)) for x in nodes)


def _with_weights(model, inputs):
    """All inputs but the first are stored if they are small, and in fields rather than as bytes."""
    model = deepcopy(model)
    for position, array in reversed(list(enumerate(inputs))[1:]):
        if array.size <= STORED_ELEMENTS:
            port = model.graph.input.pop(position)
            code, cells = port.type.tensor_type.elem_type, array.ravel().tolist()
            is_plain = array.dtype.isbuiltin == 1 and array.dtype.kind in "iuf"
            model.graph.initializer.append(
                helper.make_tensor(port.name, code, array.shape, cells)
                if is_plain
                else numpy_helper.from_array(array, port.name)
            )
    return model


def contributed():
    """ONNX Runtime's own operators, which ONNX's suite lacks."""
    x, row, heads = noise(1, 3, 8), Stored(noise(8)), {"num_heads": 2}
    cells, scale = noise(1, 2, 4, 4, dtype="u1"), (Stored(np.float32(0.1)), Stored(np.uint8(3)))
    blocks = Stored(noise(2, 1, 8, dtype="u1")), Stored(noise(2))
    lengths = Stored(np.int32([2])), Stored(np.int32(3))
    for kind, operands, attributes in [
        ("Attention", (x, Stored(noise(8, 24)), Stored(noise(24))), heads),
        ("MultiHeadAttention", (x, x, x), heads | {"unidirectional": 1}),
        ("GroupQueryAttention", (x, x, x, None, None, *lengths), heads | {"kv_num_heads": 2}),
        ("RotaryEmbedding", (x, Stored(ints(0)), *[Stored(noise(4, 2))] * 2), {"interleaved": 1}),
        ("SkipLayerNormalization", (x, x, row, row), {"epsilon": 0.1}),
        ("BiasGelu", (x, row), {}),
        ("FusedMatMul", (x, x), {"transA": 1, "alpha": 0.5}),
        ("MatMulNBits", (noise(1, 16), *blocks), {"K": 16, "N": 2, "bits": 4, "block_size": 16}),
        ("QLinearAdd", (cells, *scale, cells, *scale, *scale), {}),
        ("QLinearAveragePool", (cells, *scale, *scale), {"kernel_shape": [2, 2]}),
    ]:
        yield Call(f"com.microsoft::{kind}", *operands, **attributes)


def external_weights():
    for code, length in (TensorProto.FLOAT, 24), (TensorProto.INT4, 3), (TensorProto.BOOL, 6):
        tensor = TensorProto(dims=[2, 3], data_type=code, data_location=TensorProto.EXTERNAL)
        for key, value in {"location": "weights.bin", "offset": 8, "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))
        yield tensor.SerializeToString()
    for code in TensorProto.FLOAT16, TensorProto.UINT4, TensorProto.UINT64:
        yield helper.make_tensor("w", code, [2], [1, 2]).SerializeToString()


def equation():
    return b"ij,jk->ik", b"...ii->...i", b"bhqd, bhkd", b"ab,bc,cd,d...->a...", b"i,,i->"


def pattern():
    yield from (rb"(?i)www\.[\w.-]+\.com$", rb"\Qa.b\E|[^\]\d]{2,3}?", rb"(?P<a>\x{41}\b)(?s:.)*\z")


def option():
    return (
        *(b"mean 1,2.5,3e2", b"std auto", b"axes zcyx", b"model_axes bcyx", b"channels 3,2,1"),
        *(
            b"percentiles 1,99.8",
            b"patch 96x96",
            b"post threshold:0.5",
            b"dtype uint16",
            b"dtype <f4",
        ),
        *(b"out_scale 255", b"window y=0:512,x=:-8", b"memory_limit 1.5 GiB"),
        *(b"shape x=1x3x8x8", "labels \ufeffcat\r\ndog\n".encode()),
    )


def _saved(save, *arguments, **settings):
    """The bytes of the file that a library writes."""
    save(file := io.BytesIO(), *arguments, **settings)
    return file.getvalue()


def tiff():
    grey, colours = noise(6, 8, dtype="u1"), noise(6, 8, 3, dtype="u1")
    stack = noise(2, 2, 6, 8, dtype="u2")
    numbers = {geo.PIXEL_SCALE: (10, 20, 0), geo.TIE_POINTS: (0, 0, 0, 5e5, 4e6, 0)}
    keys = {geo.KEYS: (1, 1, 0, 1, 1025, 0, 1, 2)}
    turned = {geo.TRANSFORMATION: tuple(np.eye(4).flat), geo.RPC: (1.0,) * 92}
    sizes = {"axes": "ZCYX", "PhysicalSizeX": 0.5, "PhysicalSizeXUnit": "nm"}
    for cells, layout in [
        (grey, {"rowsperstrip": 2, "resolution": (300, 150), "metadata": None}),
        (colours, {"tile": (16, 16), "compression": "deflate", "metadata": None}),
        (colours, {"bigtiff": True, "byteorder": ">", "iccprofile": bytes(16) + b"RGB "}),
        (grey, {"extratags": geo.GeoHeader(numbers | keys, b"WGS 84|").extratags()}),
        (grey, {"extratags": geo.GeoHeader(turned).extratags()}),
        (grey, {"extratags": [(tags.GDAL_NODATA, "s", 0, "7")], "compression": "packbits"}),
        (grey, {"description": "Aperio Image|MPP = 0.25", "tile": (16, 16), "metadata": None}),
        (stack, {"imagej": True, "resolution": (2, 2), "metadata": {"unit": "um", "spacing": 3}}),
        (stack, {"ome": True, "metadata": sizes | {"UUID": "urn:uuid:0"}}),
        (stack[0], {"metadata": None, "photometric": "minisblack", "rowsperstrip": 4}),
    ]:
        yield _saved(tifffile.imwrite, cells, **layout)


def array_file():
    cells, affine = noise(3, 4, 2), np.diag([2, 3, 4, 1])
    sound = np.tanh(noise(20, 2)), 8000
    for suffix, data in [
        (".npy", _saved(np.save, cells)),
        (".npy", _saved(np.save, np.array([["a", "bc"], ["", "d"]]).T)),
        (".npz", _saved(np.savez, x=cells)),
        (".nii", nibabel.Nifti1Image(cells, affine).to_bytes()),
        (".nii", nibabel.Nifti2Image(noise(2, 2, 2, 2, dtype="i2"), affine).to_bytes()),
        (".wav", _saved(soundfile.write, *sound, format="WAV")),
        (".wav", _saved(soundfile.write, *sound, format="WAVEX", subtype="FLOAT")),
    ]:
        yield data + bytes([SUFFIXES.index(suffix)])


def ome_zarr():
    def moved(scale):
        steps = {"scale": [1, scale, scale]}, {"translation": [0, 0.5, 3]}
        return {"coordinateTransformations": [{"type": min(x)} | x for x in steps]}

    axes = [{"name": "c", "type": "channel"}]
    axes += ({"name": name, "type": "space", "unit": "micrometer"} for name in "yx")
    levels = [{"path": str(n)} | moved(2**n) for n in range(2)]
    images = {"multiscales": [{"axes": axes, "datasets": levels} | moved(10)]}
    others = {"well": {"images": [{"path": "0"}]}, "plate": {"wells": [{"path": "0"}]}}
    old = {"multiscales": [{"axes": list("cyx"), "datasets": [{"path": "0"}]}], "image-label": {}}
    for attributes in images, {"ome": images}, old | others, old | {"bioformats2raw.layout": 3}:
        yield json.dumps(attributes).encode()


def seeds(target):
    """The seeds of the target with this name."""
    made = globals()[target]()
    return [data for data in dict.fromkeys(made) if len(data) <= LONGEST_BYTES]


if __name__ == "__main__":
    for target in sys.argv[2:]:
        (corpus := Path(sys.argv[1], target, "corpus")).mkdir(parents=True, exist_ok=True)
        for number, data in enumerate(seeds(target)):
            (corpus / f"seed-{number}").write_bytes(data)
