"""Keeps plans by input shape, runs them, and reports."""

from tilert.session.session import Session

__all__ = ["Session"]
