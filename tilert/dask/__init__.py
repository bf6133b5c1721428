"""Runs a Session's model on Dask: Dask arrays in, lazy Dask arrays out."""

from importlib.util import find_spec

if not (find_spec("dask") and find_spec("distributed")):
    raise ModuleNotFoundError(
        "a run on Dask needs dask and distributed: pip install 'tilert[dask]'"
    )

from tilert.dask.arrays import run

__all__ = ["run"]
