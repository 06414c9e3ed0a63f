"""The model named on the command line, and what every plan and call of it is told."""

import argparse
from typing import Any

import rowband


def load_model(path: str) -> Any:
    return rowband.load(path)


def call_keywords(options: argparse.Namespace) -> dict[str, Any]:
    """For both `model.plan()` and `model()`."""
    return {"threads": options.threads, "memory_limit": options.memory_limit}
