"""The locks that `os.fork` waits for, each around work that a child could not pick up halfway.

They are made here, before any run, since a fork that is under way ignores a lock made meanwhile.
No thread may wait for one of them while it holds another.
"""

from tilert.forking import awaited_lock

FINDING_BLAS = awaited_lock()
"""Held while BLAS is looked for, which takes the locks of the importer and the dynamic loader."""
DESCRIPTORS = awaited_lock()
"""Held while a MemoryBlock's descriptor is duplicated or closed."""
STARTING_WORKERS = awaited_lock()
"""Held while `tilert.pool` is imported, and while a worker starts. A child that was forked then
would inherit a locked import, or keep pipes open that it does not know of."""
