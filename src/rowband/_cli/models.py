"""The model named on the command line, and what every plan and call of it is told."""

import argparse
import functools
from typing import Any

import rowband
from rowband._importers.torch.checkpoints import converted, is_checkpoint
from rowband._layers.fitted import Fitted


def load_model(path: str) -> Any:
    return rowband.load(converted(path) if is_checkpoint(path) else path)


@functools.lru_cache(1)
def fitted(model: Any, mode: str | None, full_size: bool) -> Fitted:
    """The same one for each file of a folder, so that it keeps its traces."""
    return Fitted(model, mode or ("replicate" if full_size else "reflect"), full_size)


def call_keywords(options: argparse.Namespace, folder: str) -> dict[str, Any]:
    """For both `model.plan()` and `model()`. `folder` is the output's."""
    limits = {
        "threads": options.threads,
        "memory_limit": options.memory_limit,
        "precision": options.precision,
    }
    return {**limits, "scratch": None if options.no_scratch else options.scratch or folder}
