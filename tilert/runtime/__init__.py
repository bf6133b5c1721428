"""Executes a Plan in one process, which may be a worker or the caller's own.

A `Program` is a Plan with its machine code and constants. An `Executor` computes its tiles, which
it claims through the loop in `driver.py`. `InlineRunner` does a whole run in the calling thread;
`tilert.pool` does the same with worker processes.
"""
