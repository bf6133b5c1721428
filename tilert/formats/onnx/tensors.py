"""ONNX's types and tensors, as tilert's."""

from collections.abc import Callable, Iterable
from functools import partial
from math import prod

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tilert.dtypes import BOOL, TEXT, DType, bit_width, kind, zero_of
from tilert.errors import ModelError, UnsupportedError
from tilert.formats import limits
from tilert.formats.onnx.external import ExternalWeights
from tilert.graph.constant import Constant, weight
from tilert.model.base import Port
from tilert.ops.base import TensorSpec, require
from tilert.region import Array, Shape, ceil_div


def dtype_of(code: int) -> DType:
    """From a TensorProto.DataType."""
    try:
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        known = f"that the installed onnx {onnx.__version__} knows"
        raise ModelError(f"{code} is not an element type {known}") from None
    if kind(dtype) == "?":
        raise UnsupportedError(f"type {dtype}")
    return dtype


def port_of(info: onnx.ValueInfoProto) -> Port:
    form = info.type.WhichOneof("value")
    require(form, f'"{info.name}" has no type')
    if form != "tensor_type":
        name = str(form).removesuffix("_type").replace("_", " ")
        raise UnsupportedError(f"{name}s as inputs or outputs of a model")
    tensor = info.type.tensor_type
    limits.check(len(tensor.shape.dim), limits.RANK, "axes")
    sizes = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None
        for dim in tensor.shape.dim
    )
    return Port(info.name, sizes if tensor.HasField("shape") else None, dtype_of(tensor.elem_type))


def stored_bytes(tensor: TensorProto) -> int:
    """The length of the raw data that its shape and type call for."""
    return ceil_div(prod(tensor.dims) * bit_width(dtype_of(tensor.data_type)), 8)


def constant_of(tensor: TensorProto, external: ExternalWeights) -> Constant:
    """Checks the amount of data, without decoding a large tensor."""
    spec = TensorSpec(_shape(tensor.dims, tensor.name), dtype_of(tensor.data_type))
    if tensor.HasField("segment"):
        raise UnsupportedError("tensors stored in segments")
    size = stored_bytes(tensor)
    if tensor.data_location == TensorProto.EXTERNAL:
        require(spec.dtype != TEXT, f'the strings of "{tensor.name}" cannot be in another file')
        read = external.locate(tensor, size)
        return weight(spec, partial(_from_bytes, read, spec, tensor.data_type))
    if tensor.HasField("raw_data") and spec.dtype != TEXT:
        _check_amount(tensor, len(tensor.raw_data), size, "bytes")
        return weight(spec, partial(_from_bytes, lambda: tensor.raw_data, spec, tensor.data_type))
    items = getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type))
    _check_amount(
        tensor, len(items), size if bit_width(spec.dtype) in (2, 4) else spec.size, "items"
    )
    return weight(spec, partial(_from_items, tensor))


def sparse_constant_of(tensor: onnx.SparseTensorProto, external: ExternalWeights) -> Constant:
    name = tensor.values.name
    values, indices = constant_of(tensor.values, external), constant_of(tensor.indices, external)
    spec, places = TensorSpec(_shape(tensor.dims, name), values.spec.dtype), indices.array()
    limits.check(spec.size, limits.SPARSE_ELEMENTS, "elements in a sparse tensor")
    count, flat = values.spec.size, places.ndim == 1
    agree = values.spec.rank == 1 and places.shape in ((count,), (count, spec.rank))
    require(agree and places.dtype.kind == "i", f'the indices of "{name}" do not match its values')
    inside = (places >= 0) & (places < (spec.size if flat else np.array(spec.shape)))
    require(inside.all(), f'an index of "{name}" lies outside its shape {spec.shape}')

    def read() -> Array:
        dense = np.full(spec.shape, zero_of(spec.dtype), spec.dtype)
        dense.flat[places if flat else np.ravel_multi_index(places.T, spec.shape)] = values.array()
        return dense

    return weight(spec, read)


def text_of(data: bytes | str) -> str:
    """Protobuf gives bytes for a name that is not UTF-8."""
    try:
        return data if isinstance(data, str) else data.decode()
    except UnicodeDecodeError:
        raise ModelError(f"{data[:40]!r} is not UTF-8 text") from None


def _shape(dims: Iterable[int], name: str) -> Shape:
    shape = tuple(dims)
    limits.check(len(shape), limits.RANK, "axes")
    try:
        np.broadcast_to(np.complex128(0), shape)
    except ValueError:
        raise ModelError(f'"{name}" has the impossible shape {shape}') from None
    return shape


def _check_amount(tensor: TensorProto, found: int, needed: int, unit: str) -> None:
    if found != needed:
        shape = tuple(tensor.dims)
        raise ModelError(f'"{tensor.name}" has {found} {unit}, but shape {shape} needs {needed}')


def _from_bytes(read: Callable[[], bytes | memoryview], spec: TensorSpec, code: int) -> Array:
    bits = bit_width(spec.dtype)
    if bits in (2, 4):
        cells = _unpacked(np.frombuffer(read(), np.uint8), bits)
        return cells[: spec.size].view(spec.dtype).reshape(spec.shape)
    if bits < 8:
        tensor = TensorProto(dims=spec.shape, data_type=code, raw_data=bytes(read()))
        return numpy_helper.to_array(tensor)
    if spec.dtype == BOOL:
        return np.frombuffer(read(), np.uint8).astype(BOOL).reshape(spec.shape)
    return np.frombuffer(read(), spec.dtype).reshape(spec.shape)


def _unpacked(data: Array, bits: int) -> Array:
    """A byte for each field of `bits` in `data`, lowest field first. It makes no temporaries."""
    cells = np.empty((data.size, 8 // bits), np.uint8)
    for field in range(8 // bits):
        np.right_shift(data, field * bits, out=cells[:, field])
    cells &= (1 << bits) - 1
    return cells.reshape(-1)


def _from_items(tensor: TensorProto) -> Array:
    if tensor.data_type == TensorProto.STRING:
        return np.array(list(map(text_of, tensor.string_data)), TEXT).reshape(tensor.dims)
    if tensor.data_type == TensorProto.BOOL:
        return np.array(tensor.int32_data, BOOL).reshape(tensor.dims)
    return numpy_helper.to_array(tensor)
