"""Runs Programs in worker processes, and recovers when one of them dies.

On the caller's side, `WorkerPool.run` lays a run out in shared memory (`Transfer`), and has its
tiles computed (`Dispatch`) by the workers (`WorkerGroup`). `worker.py` is the other side, and
`channel.py` lists the messages between the two.
"""
