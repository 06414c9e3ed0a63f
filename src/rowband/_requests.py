"""From the arguments of `plan()` or of a call to the planner's request."""

import functools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rowband._arguments import whole
from rowband.machine.errors import GeometryError
from rowband.machine.limits import Machine, this_machine
from rowband.machine.sizes import parse_bytes
from rowband.machine.system import threads_from_environment
from rowband.planner.costs import Costs
from rowband.planner.geometry import Shape
from rowband.planner.plan import Request


def by_name(values: Any, names: Sequence[str], what: str) -> list[Any]:
    """One value for each name, from a mapping, a sequence or, for a single name, the value."""
    if isinstance(values, Mapping):
        if set(values) != set(names):
            raise GeometryError(f"{what} has the keys {list(values)}, but needs {list(names)}")
        return [values[name] for name in names]
    if len(names) == 1:
        return [values]
    if not isinstance(values, list | tuple) or len(values) != len(names):
        raise GeometryError(
            f"{what} must be a dict or a list with an entry for each of {list(names)}"
        )
    return list(values)


def _image_shape(name: str, shape: Any, channels_last: bool) -> tuple[tuple[int, ...], Shape]:
    """The batch axis, if there is one, and the shape of an image."""
    if isinstance(shape, str | bytes) or not hasattr(shape, "__len__"):
        raise TypeError(f"{name}: a shape must be a sequence of sizes, not {shape!r}")
    if len(shape) not in (3, 4):
        axes = "HWC or NHWC" if channels_last else "CHW or NCHW"
        hint = ("; a gray image needs a channel axis of 1") * (len(shape) == 2)
        raise GeometryError(f"{name}: shape {tuple(shape)} must be {axes}{hint}")
    sizes = tuple(whole(size, f"{name}: a size in its shape", 0, math.inf) for size in shape)
    first, second, third = sizes[-3:]
    if 0 in sizes[-3:]:
        raise GeometryError(f"{name}: shape {sizes} is empty; only the batch axis may be 0")
    return sizes[:-3], Shape(third, first, second) if channels_last else Shape(first, second, third)


@functools.lru_cache(4)
def _costs_from_environment(path: str) -> Costs:
    try:
        return Costs.load(path) if path else Costs()
    except OSError as error:
        raise type(error)(f"ROWBAND_COSTS={path!r} cannot be read: {error.strerror}") from None


def _described(value: Any, kind: Any, argument: str) -> Any:
    """A Machine or Costs, given as one, as its dict or as its file."""
    if isinstance(value, kind):
        return value
    if isinstance(value, Mapping):
        return kind.from_dict(value)
    if isinstance(value, str | os.PathLike):
        return kind.load(value)
    raise TypeError(f"{argument} must be a {kind.__name__} or the path of one, not {value!r}")


def thread_ceiling(threads: Any) -> int | None:
    return None if threads is None else whole(threads, "threads")


def limit_bytes(memory_limit: Any) -> int | None:
    return None if memory_limit is None else parse_bytes(memory_limit, "memory_limit")


class Conditions(NamedTuple):
    """What any plan is made under, with the defaults filled in."""

    threads: int
    memory_limit: int | None
    machine: Machine
    costs: Costs


def conditions(
    threads: Any = None, memory_limit: Any = None, machine: Any = None, costs: Any = None
) -> Conditions:
    threads = thread_ceiling(threads)
    if machine is None:
        machine, threads = this_machine(), threads or threads_from_environment()
    machine = _described(machine, Machine, "machine")
    if costs is None:
        costs = _costs_from_environment(os.environ.get("ROWBAND_COSTS", ""))
    return Conditions(
        threads or machine.cores,
        limit_bytes(memory_limit),
        machine,
        _described(costs, Costs, "costs"),
    )


def make_request(
    shapes: Mapping[str, Any],
    threads: Any = None,
    memory_limit: Any = None,
    channels_last: bool = False,
    streamed: bool = False,
    machine: Any = None,
    costs: Any = None,
) -> Request:
    split = {name: _image_shape(name, shape, channels_last) for name, shape in shapes.items()}
    batch, *others = dict.fromkeys(batch for batch, _ in split.values())
    if others:
        given = {name: tuple(shape) for name, shape in shapes.items()}
        raise GeometryError(f"the inputs {given} must have the same rank and batch size")
    under = conditions(threads, memory_limit, machine, costs)
    return Request(
        tuple(shape for _, shape in split.values()),
        batch[0] if batch else 1,
        bool(batch),
        bool(channels_last),
        under.threads,
        under.memory_limit,
        bool(streamed),
        under.machine,
        under.costs,
    )
