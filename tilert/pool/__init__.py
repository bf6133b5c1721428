"""Shared memory, worker processes, and running a Plan on them or in the calling thread."""
