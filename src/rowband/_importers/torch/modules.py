"""The search for an export of a torch module that holds at as many sizes as it can.

Tracing is quick, but keeps whatever Python decided for the example. So an export is trusted only
once it agrees with the module at other sizes, and torch's slower exporter is tried if it does not.
An axis that has not been seen to agree at another size is held to the example's.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rowband._importers.onnx.file import onnx_package
from rowband._importers.onnx.protos import read_onnx
from rowband._importers.torch.exports import (
    export_at,
    exporting,
    faults,
    first_line,
    held_to_sizes,
    share_wrong,
)
from rowband._importers.torch.hazards import run_without_lost_writes
from rowband._importers.torch.reading import reading_of_values
from rowband._importers.torch.samples import (
    Axis,
    Sample,
    Survey,
    like,
    sample_of,
    survey,
    torch_package,
)
from rowband._session.compiler import Compiler
from rowband._session.session import Session
from rowband.machine.errors import GeometryError, RowbandError, UnsupportedError

_TRACING, _DYNAMO = "tracing", "torch.export"


class Exported(NamedTuple):
    data: bytes  # an ONNX file, which takes the example's size at least
    is_open: bool
    gap: str  # why it refuses some sizes that the module takes, if it does
    example: Sample
    survey: Survey


class _Usable(NamedTuple):
    takes_ragged: bool
    open_axes: int
    data: bytes
    gap: str


def _judged(model: Any, first: Sample, found: Survey) -> _Usable | str:
    """Or else its first problem."""
    data, others = held_to_sizes(model, first.inputs), found.others
    session = Session(Compiler(read_onnx(data)))
    wrong, refused = faults(session, [first, *others])
    wrong = wrong or faults(session, found.further)[0]
    # One that takes only aligned sizes will do, since it refuses the rest.
    is_aligned = bool(refused) and len(others) == 2 and refused[0].startswith(f"at {others[1]},")
    if wrong or (refused and not is_aligned):
        return (wrong or refused)[0]
    closed, gaps = set[Axis](), list(refused)
    for group, samples in found.optional.items():
        wrong, untried = faults(session, samples)
        if wrong or len(untried) == len(samples):
            closed.update(group)
            gaps += wrong + untried
    data = held_to_sizes(model, first.inputs, closed) if closed else data
    return _Usable(not refused, len(found.labels) - len(closed), data, gaps[0] if gaps else "")


class _Search:
    """It remembers each exporter's first problem, and does not go back to one that has failed."""

    def __init__(self, first: Sample) -> None:
        self._first, self._problems, self._failed = first, dict[str, str](), set[str]()
        if function := reading_of_values(first.module, first.inputs):
            self._fail(
                _TRACING,
                f"Python reads the input's values, by Tensor.{function}, and would keep the "
                "example's; leave them in tensors, as torch.where does",
            )
        try:
            run_without_lost_writes(first.module, [x.clone() for x in first.inputs], [])
        except UnsupportedError as error:
            self._fail(_TRACING, str(error))

    def _fail(self, way: str, reason: str) -> None:
        self._problems.setdefault(way, f"it failed: {reason}")
        self._failed.add(way)

    def attempt(self, way: str, sample: Sample, found: Survey) -> list[_Usable]:
        if way in self._failed:
            return []
        try:
            model = export_at(sample.module, sample, found, way == _DYNAMO)
            verdict = _judged(model, self._first, found)
        except Exception as error:  # the exporters raise errors of many kinds
            text = " ".join(str(error).split()) if isinstance(error, RowbandError) else ""
            self._fail(way, text[:300] or first_line(error.__cause__ or error))
            return []
        if isinstance(verdict, str):
            self._problems.setdefault(way, verdict)
            return []
        return [verdict]

    def traced(self, found: Survey) -> list[_Usable]:
        """A module may pad only where it must, which a trace at an aligned size would miss."""
        usable: list[_Usable] = []
        for sample in (self._first, *found.others[::-1]):
            if not any(each.takes_ragged for each in usable):
                usable += self.attempt(_TRACING, sample, found)
        return usable

    def __str__(self) -> str:
        return "; ".join(f"by {way}, {problem}" for way, problem in self._problems.items())


def _sample(module: Any, inputs: Sequence[Any], what: str) -> Sample:
    try:
        return sample_of(module, inputs)
    except MemoryError:
        raise
    except Exception as error:
        raise GeometryError(f"the module refuses {what}: {first_line(error)}") from error


def exported_for(module: Any, inputs: Sequence[Any]) -> bytes:
    """For their sizes alone. It is checked on other values too, since these may be zeros."""
    first = _sample(module, inputs, str(Sample(tuple(inputs), [])))
    search, found = _Search(first), Survey({}, [], [], {})
    noise = [like(x, {}, seed=1) for x in inputs]
    with contextlib.suppress(GeometryError):  # it may take only values of some form
        found.further.append(_sample(module, noise, "noise"))
    for way in (_TRACING, _DYNAMO):
        for usable in search.attempt(way, first, found):
            return usable.data
    raise UnsupportedError(f"{type(module).__name__} cannot be exported for {first}: {search}")


def _best_export(first: Sample, only_spatial: bool) -> Exported:
    module, inputs = first.module, first.inputs
    again = sample_of(module, inputs).outputs
    if [y.shape for y in again] != [y.shape for y in first.outputs] or share_wrong(again, first):
        raise UnsupportedError(
            f"{type(module).__name__} gives another result at each call, so it cannot be checked"
        )
    found, search = survey(module, inputs), _Search(first)
    usable = search.traced(found)
    if not any(each.takes_ragged for each in usable) and {"batch"} < set(found.names.values()):
        # Windows are often put back together with a batch that went through `int()`.
        usable += search.traced(survey(module, inputs, holds_batch=True))

    def is_enough(each: _Usable) -> bool:
        return each.takes_ragged if only_spatial else not each.gap

    if not any(is_enough(each) or each.open_axes == len(found.labels) for each in usable):
        usable += search.attempt(_DYNAMO, (*found.others, first)[0], found)
    if not usable:
        return Exported(exported_for(module, inputs), False, str(search), first, found)
    best = max(usable, key=lambda each: (each.takes_ragged, each.open_axes))
    return Exported(best.data, True, "" if is_enough(best) else best.gap, first, found)


def _with_contrast(first: Sample) -> Sample:
    """With noise for a blank image, of which a norm would leave only the rounding errors."""
    is_blank = [x.ndim > 3 and not x.min() < x.max() for x in first.inputs]
    noise = [like(x, {}, 2) if own else x for x, own in zip(first.inputs, is_blank, strict=True)]
    with contextlib.suppress(GeometryError):  # it may take only values of some form
        return _sample(first.module, noise, "noise") if any(is_blank) else first
    return first


@contextlib.contextmanager
def _in_eval_mode(module: Any) -> Iterator[None]:
    """The module is left in the modes that it had."""
    modes = [(each, each.training) for each in module.modules()]
    try:
        module.eval()
        yield
    finally:
        for each, mode in modes:
            each.training = mode


def exported(module: Any, example: Any, only_spatial: bool = False) -> Exported:
    """The example is a tensor or an array, or a tuple of those. With `only_spatial`, it is no gap
    that another axis is held."""
    torch = torch_package()
    onnx_package()
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    given = example if isinstance(example, tuple | list) else [example]
    if not given or not all(isinstance(x, np.ndarray) or torch.is_tensor(x) for x in given):
        raise TypeError("example must be a tensor or an array, or a tuple of them")
    with exporting(), _in_eval_mode(module):
        inputs = [
            torch.tensor(x.copy()) if isinstance(x, np.ndarray) else x.detach().clone()
            for x in given
        ]
        if not all(x.numel() for x in inputs):
            raise GeometryError("example must not be empty")
        if not (first := _sample(module, inputs, "the example")).outputs:
            raise TypeError("the module must return a tensor, or a list, tuple or dict of tensors")
        return _best_export(_with_contrast(first), only_spatial)
