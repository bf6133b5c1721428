"""Runs a Session's model on Dask: Dask arrays in, lazy Dask arrays out."""

from importlib.util import find_spec

from tilert.extras import install_command

if not (find_spec("dask") and find_spec("distributed")):
    raise ModuleNotFoundError(
        f"a run on Dask needs dask and distributed: {install_command('dask')}"
    )

from tilert.dask.arrays import run

__all__ = ["run"]
