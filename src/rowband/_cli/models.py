"""The models named on the command line, and what every plan and call of them is told."""

import argparse
import functools
from typing import Any, NamedTuple

import rowband
from rowband._importers.torch.checkpoints import is_checkpoint
from rowband._layers.masked import Masked
from rowband._layers.model import Fitted

_MOVING = (
    *("Cast", "Clip", "Expand", "Gather", "Identity", "Pad", "Reshape", "Resize", "Slice", "Split"),
    *("Squeeze", "Transpose", "Unsqueeze", "Upsample"),
)


class Loaded(NamedTuple):
    path: str
    model: Any
    folds: tuple["Loaded", ...] = ()  # those that it runs in sliding windows

    @property
    def files(self) -> list[str]:
        parts = self.folds or [self]
        return [path for each in parts for path in (each.path, *each.model._body.external_paths)]

    @property
    def source(self) -> Any:
        """The nodes of its ONNX file."""
        return (self.folds or [self])[0].model._body._source


def load_model(path: str, may_write: bool = True) -> Loaded:
    if not is_checkpoint(path):
        return Loaded(path, rowband.load(path))
    from rowband._cli.checkpoints import load_checkpoint  # whose imports take a while

    return Loaded(path, load_checkpoint(path, may_write))


@functools.lru_cache(8)
def last_step(loaded: Loaded, output: str) -> str | None:
    """The ONNX operator that gives an output its values, passing over those that only move them."""
    source = loaded.source
    makers = {name: node for node in source.body.nodes for name in node.outputs}
    node = makers.get(source.body.outputs[source.output_names.index(output)])
    while node and node.op in _MOVING:
        node = makers.get(node.inputs[0])
    return node and node.op


@functools.lru_cache(8)
def fitted(model: Any, mode: str | None, full_size: bool) -> Fitted:
    """The same one for each file of a folder, so that it keeps its traces."""
    return Fitted(model, mode or ("replicate" if full_size else "reflect"), full_size)


@functools.lru_cache(8)
def masked(model: Any, name: str) -> Masked:
    return Masked(model, name)


def call_keywords(options: argparse.Namespace, folder: str) -> dict[str, Any]:
    """For both `model.plan()` and `model()`. `folder` is the output's."""
    limits = {
        "threads": options.threads,
        "memory_limit": options.memory_limit,
        "precision": options.precision,
    }
    return {**limits, "scratch": None if options.no_scratch else options.scratch or folder}
