"""Saving arrays as a run does."""

from tilert import storage
from tilert.runtime.copies import copy_out


def write(files):
    """`files` has the arrays for each path, by name."""
    with storage.Writer() as writer:
        for path, named in files.items():
            storage.check_destination(path)
            for name, array in named.items():
                dense = array.astype(array.dtype.newbyteorder("="), "C")
                copy_out(dense, writer.slot(path, name, dense.shape, dense.dtype))
        writer.publish()
