"""Runs Programs in worker processes, and recovers when one of them dies.

On the caller's side, `WorkerPool.run` waits for a lease of some workers (`admission.py`). A
`WorkerRunner` then lays the run out in shared memory (`Transfer`), and has its tiles computed
(`Dispatch`) by those workers (`WorkerGroup`). `worker.py` is the other side, and `channel.py` lists
the messages between the two.
"""
