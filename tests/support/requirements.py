"""Data and programs whose absence skips a test. Call these inside a test or fixture."""

import shutil
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]


def require_shared_path(relative):
    """Return the path `relative` in the third-party test data next to the checkout, or skip the test."""
    path = (REPOSITORY.parent / "shared" / relative).resolve()  # Reports contain resolved paths.
    if not path.exists():
        pytest.skip(f"needs the test data in ../shared/{relative}")
    return path


def require_program(name):
    """Return the path of the executable `name`, or skip the test."""
    return shutil.which(name) or pytest.skip(f"needs {name} on PATH")
