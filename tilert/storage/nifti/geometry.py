"""Where voxels lie in space and time: from a header to spacings, and back for a result."""

from typing import Any, NamedTuple

import numpy as np

from tilert.region import Array
from tilert.storage.metadata import Metadata, Spacing

_SPACE_BITS, _TIME_BITS = 0o07, 0o70
"""The two parts of the field xyzt_units."""
_METRE, _MILLIMETRE, _MICROMETRE, _SECOND, _MILLISECOND, _MICROSECOND = 1, 2, 3, 8, 16, 24
_UNITS = {
    "meter": (_METRE, 1),
    "millimeter": (_MILLIMETRE, 1),
    "micrometer": (_MICROMETRE, 1),
    "second": (_SECOND, 1),
    "millisecond": (_MILLISECOND, 1),
    "microsecond": (_MICROSECOND, 1),
    "kilometer": (_METRE, 1e3),
    "centimeter": (_MILLIMETRE, 10),
    "inch": (_MILLIMETRE, 25.4),
    "nanometer": (_MICROMETRE, 1e-3),
    "angstrom": (_MICROMETRE, 1e-4),
    "picometer": (_MICROMETRE, 1e-6),
    "day": (_SECOND, 86400),
    "hour": (_SECOND, 3600),
    "minute": (_SECOND, 60),
    "nanosecond": (_MICROSECOND, 1e-3),
}
"""For each unit, the code of the nearest that NIfTI has, and how many of those it is."""
_NAMES = {code: name for name, (code, count) in _UNITS.items() if count == 1}
_MICROMETRES = {_METRE: 1e6, _MILLIMETRE: 1e3, _MICROMETRE: 1}
_ROWS, _OFFSETS = ("srow_x", "srow_y", "srow_z"), ("qoffset_x", "qoffset_y", "qoffset_z")


class NiftiHeader(NamedTuple):
    """A source's header, as `Metadata.header`."""

    fields: Any
    """nibabel's Nifti1Header or Nifti2Header, without extensions."""


def spacings_of(header: Any, axes: str) -> dict[str, Spacing]:
    """A Spacing cannot flip or turn, so origins in space are 0 unless the affine does neither."""
    affine, units = header.get_best_affine(), int(header["xyzt_units"])
    sizes = header["pixdim"][1:5].tolist()
    is_upright = np.allclose(affine[:3, :3], np.diag(sizes[:3]), atol=1e-6 * min(sizes[:3]))
    origins = [*(affine[:3, 3].tolist() if is_upright else [0] * 3), float(header["toffset"])]
    codes = [*[units & _SPACE_BITS] * 3, units & _TIME_BITS]
    return {
        axis: Spacing(size, _NAMES.get(code, ""), origin)
        for axis, size, code, origin in zip(axes, sizes, codes, origins, strict=False)
        if 0 < size < np.inf
    }


def place(header: Any, metadata: Metadata) -> None:
    """Sets the affine, the voxel sizes and the units in a result's header, which has its shape."""
    if isinstance(metadata.header, NiftiHeader):
        _place_as_source(header, metadata.header.fields, metadata)
    else:
        _place_by_spacings(header, metadata)


def _place_as_source(header: Any, source: Any, metadata: Metadata) -> None:
    """The quaternion is copied, since computing it from a matrix would change its last bits."""
    grids = [metadata.grid(axis) for axis in "xyz"]
    steps = [float(grid.step) for grid in grids]
    to_source = _affine(steps, [float(grid.first_centre) for grid in grids])
    for field in ("qform_code", "sform_code", "quatern_b", "quatern_c", "quatern_d", *_OFFSETS):
        header[field] = source[field]
    header["pixdim"][:4] = source["pixdim"][:4] * np.array([1, *steps])
    for field, row in zip(_ROWS, source.get_sform() @ to_source, strict=False):
        header[field] = row
    if source["qform_code"]:
        for field, row in zip(_OFFSETS, source.get_qform() @ to_source, strict=False):
            header[field] = row[3]
    elif not source["sform_code"]:
        # A file without an affine is centred on its middle voxel, which a window would move.
        wanted = source.get_base_affine() @ to_source
        if not np.allclose(header.get_base_affine(), wanted):
            header.set_sform(wanted, "aligned")
    header["xyzt_units"] = source["xyzt_units"] & _SPACE_BITS
    if "t" in metadata.axes and (time := metadata.spacing("t")):
        header["pixdim"][4], header["toffset"] = time.size, time.origin
        header["xyzt_units"] = header["xyzt_units"] | (source["xyzt_units"] & _TIME_BITS)


def _place_by_spacings(header: Any, metadata: Metadata) -> None:
    """NIfTI has one unit for all of space, so the finest of those that are given is taken."""
    spacings = [metadata.spacing(axis) or Spacing(1) for axis in "xyz"]
    units = [_UNITS.get(spacing.unit, (0, 1)) for spacing in spacings]
    finest = max((code for code, _ in units if code in _MICROMETRES), default=0)
    factors = [
        count * _MICROMETRES[code] / _MICROMETRES[finest] if code in _MICROMETRES else 1
        for code, count in units
    ]
    sizes, origins = np.array([(x.size, x.origin) for x in spacings]).T * factors
    header.set_qform(affine := _affine(sizes, origins), "aligned")
    header.set_sform(affine, "aligned")
    header["xyzt_units"] = finest
    if "t" in metadata.axes and (time := metadata.spacing("t")):
        code, count = _UNITS.get(time.unit, (0, 1))
        header["pixdim"][4], header["toffset"] = time.size * count, time.origin * count
        header["xyzt_units"] = finest | (code & _TIME_BITS)


def _affine(scales: Any, shifts: Any) -> Array:
    affine: Array = np.diag([*scales, 1.0])
    affine[:3, 3] = shifts
    return affine
