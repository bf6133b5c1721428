"""The optional libraries, by the extras of pyproject.toml that group them."""

_LARGE = ("imagecodecs", "tifffile", "zarr")
LIBRARIES = {
    "dask": ("dask[array]", "distributed", "zarr"),
    "large": _LARGE,
    "nifti": ("nibabel",),
    "sound": ("soundfile",),
    "urls": ("fsspec[http]", *_LARGE),
}


def install_command(extra: str) -> str:
    """The command that adds an extra's libraries to an installation, for an error to suggest.

    It names them one by one. This project is on no package index, so a command that asked for it
    by name could fetch someone else's package.
    """
    # Double quotes are the ones that Windows' shells take too.
    return "pip install " + " ".join(f'"{x}"' if "[" in x else x for x in LIBRARIES[extra])
