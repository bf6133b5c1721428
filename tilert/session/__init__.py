"""`Session`, which plans a model for each shape of its inputs, keeps the plans, and runs them."""

from tilert.session.session import Session

__all__ = ["Session"]
