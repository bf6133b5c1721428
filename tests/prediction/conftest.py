"""These tests reach `predict/` through the command, and so use the command's fixtures."""

from tests.cli.conftest import _in_a_folder_of_its_own, model, pixels, tilert  # noqa: F401
