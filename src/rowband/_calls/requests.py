"""From the arguments of `plan()` or of a call to the conditions of a plan."""

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rowband._calls.arguments import one_of, whole
from rowband._calls.arrays import mapping_of
from rowband.engine import _pool
from rowband.engine._executor import precision_variable
from rowband.engine.kernel_set import kernels
from rowband.engine.scratch import free_bytes
from rowband.machine.errors import GeometryError
from rowband.machine.isa import describe_isa
from rowband.machine.limits import Machine, this_machine
from rowband.machine.sizes import parse_bytes
from rowband.machine.system import system, threads_from_environment
from rowband.planner.costs import Costs, typical_costs
from rowband.planner.requests import PRECISIONS, Conditions


def limits_key(threads: Any, memory_limit: Any, precision: Any) -> tuple[Any, ...]:
    """With their types, because True and 1.0 equal 1, yet are refused."""
    return threads, type(threads), memory_limit, type(memory_limit), precision, precision_variable()


@dataclass(frozen=True)
class SharedFolder:
    """A scratch folder on a disk that must also take `reserved_bytes` of the job's results."""

    path: str
    reserved_bytes: int

    def __fspath__(self) -> str:
        return self.path

    __str__ = __fspath__


class Options(NamedTuple):
    """Of a call, as the user gave them."""

    threads: Any = None
    memory_limit: Any = None
    out: Any = None
    channels_last: bool = False
    progress: Callable[[int, int], object] | None = None
    plan: Any = None
    scratch: Any = None
    precision: Any = None
    # Given a list, each leg of the call is timed, and adds its plan and its runner to that.
    timed: list[Any] | None = None
    # For a worker's piece: the rows and columns to compute of each stage.
    rectangles: Sequence[Any] | None = None

    def limits(self) -> "Options":
        """Those that any work for the call must keep to."""
        return Options(
            self.threads, self.memory_limit, scratch=self.scratch, precision=self.precision
        )

    def limits_key(self) -> tuple[Any, ...]:
        limits = limits_key(self.threads, self.memory_limit, self.precision)
        return limits if self.scratch is None else (*limits, scratch_folder(self.scratch))

    def conditions(self) -> Conditions:
        return conditions(
            self.threads, self.memory_limit, None, None, self.scratch, self.precision, self.out
        )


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


@functools.lru_cache(4)
def _default_costs(architecture: str, isa: str) -> Costs:
    """If this process has those kernels, it times one for a fraction of a millisecond."""
    here = this_machine()
    is_here = (architecture, isa) == (here.architecture, here.isa)
    vectors: Any = describe_isa(architecture, isa)
    return typical_costs(vectors, kernels.fma_seconds() if is_here else None)


@functools.lru_cache(4)
def _costs_from_environment(path: str) -> Costs:
    try:
        return Costs.load(path)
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


def scratch_folder(scratch: Any) -> str | None:
    if scratch is None:
        return None
    if not isinstance(scratch, str | os.PathLike):
        raise TypeError(f"scratch must be the path of a folder, not {scratch!r}")
    if not os.path.isdir(folder := os.fsdecode(scratch)):
        kind = NotADirectoryError if os.path.exists(folder) else FileNotFoundError
        raise kind(f"scratch={folder!r} must be a folder that exists")
    return os.path.abspath(folder)


def _unwritten_bytes(out: Any, folder: str) -> int:
    """What the memmaps in `out` have yet to take of the folder's disk: a new one is all holes."""
    if isinstance(out, Mapping):
        out = list(out.values())
    mappings = map(mapping_of, out if isinstance(out, list | tuple) else [out])
    names = {str(each.filename) for each in mappings if each is not None}
    files, disk = [os.stat(name) for name in names if os.path.exists(name)], os.stat(folder).st_dev
    return sum(system.unwritten_bytes(file) for file in files if file.st_dev == disk)


def _scratch_room(scratch: Any, folder: str, out: Any) -> int:
    reserved = scratch.reserved_bytes if isinstance(scratch, SharedFolder) else 0
    return max(free_bytes(folder) - reserved - _unwritten_bytes(out, folder), 0)


def chosen_precision(precision: Any) -> str:
    if precision is not None:
        return one_of(precision, "precision", PRECISIONS)
    wanted = os.fsdecode(precision_variable()).strip().lower()
    return one_of(wanted or "float32", "ROWBAND_PRECISION", PRECISIONS)


def conditions(
    threads: Any = None,
    memory_limit: Any = None,
    machine: Any = None,
    costs: Any = None,
    scratch: Any = None,
    precision: Any = None,
    out: Any = None,
) -> Conditions:
    """The disk of a `machine` that is given is not known, and so sets no limit."""
    threads, folder, room = thread_ceiling(threads), scratch_folder(scratch), math.inf
    if machine is None:
        room = room if folder is None else _scratch_room(scratch, folder, out)
        machine, threads = this_machine(), threads or threads_from_environment()
        _pool.use_cores(machine.cores)
    machine = _described(machine, Machine, "machine")
    if costs is None and (path := os.environ.get("ROWBAND_COSTS")):
        costs = _costs_from_environment(path)
    elif costs is None:
        costs = _default_costs(machine.architecture, machine.isa)
    return Conditions(
        threads or machine.cores,
        limit_bytes(memory_limit),
        machine,
        _described(costs, Costs, "costs"),
        folder,
        chosen_precision(precision),
        room,
    )
