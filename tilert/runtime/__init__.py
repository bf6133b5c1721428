"""Executes a Plan in any one process, be that a worker or the caller's own."""
