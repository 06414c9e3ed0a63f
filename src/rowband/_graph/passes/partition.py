"""A graph as a list of parts: pipelines, and operators that are computed on whole arrays."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from rowband._graph.axes import N, Sizes, reshaped, trimmed
from rowband._graph.images import Band
from rowband._graph.layouts import axes_of
from rowband._graph.ops.movement import Copy, Reshape
from rowband._graph.passes.banding import Banding, Entry, ImageView
from rowband._graph.passes.pipelines import Pipeline
from rowband._graph.passes.windows import Result, Windows, with_wide_windows
from rowband._graph.values import INPUT, Constant, Input, Op, Value, in_order
from rowband._graph.weights import Store
from rowband.planner.sizes import Slots, active_trace, greatest, resolved, slots_in


class Whole:
    """An operator on whole arrays. Its sizes are known by their slots."""

    def __init__(self, value: Value, maker: Value, store: Store) -> None:
        """The `maker` has its operator and inputs. It is the value, or one that equals it."""
        self.value, self.name, self.reads, self.writes = value, value.name, maker.inputs, [value]
        self.op, slot = maker.op.with_weights(store), active_trace().slot
        self.action: Any = None  # the runner's, if it holds at any size
        self.varies, scratch = bool(slots_in(self.op)), self.op.scratch_bytes(maker)
        self.scratch_bytes, traversed = slot(scratch), self.op.traversed(maker)
        self.moved_bytes = slot(scratch + sum(each.size_bytes for each in traversed))
        self.largest_size = slot(greatest(*(each.size for each in traversed), 0))

    def op_at(self, slots: Slots) -> Op:
        return resolved(self.op, slots) if self.varies else self.op


class Windowed(Whole):
    """Sliding windows, which read and write their arrays by regions."""

    op: Windows

    def __init__(self, results: Sequence[Value], store: Store) -> None:
        (maker,) = results[0].inputs
        super().__init__(results[0], maker, store)
        self.name, self.writes = maker.name, list(results)


Part: TypeAlias = Pipeline | Whole


class Partition:
    """A model for all the sizes that its trace's guards allow. It is made under that trace."""

    def __init__(
        self, inputs: Mapping[str, Value], outputs: Mapping[str, Value], store: Store, last: bool
    ) -> None:
        """`last` is the caller's channels_last."""
        outputs = with_wide_windows(outputs)
        self.inputs, self.outputs, self.channels_last = dict(inputs), dict(outputs), last
        active_trace().batch = next((x.shape[0] for x in inputs.values() if x.rank > 1), 1)
        self._store, banding, seen = store, Banding(list(outputs.values()), store), set[Value]()
        for name, value in outputs.items():
            # No result shares its memory with an input, a constant or another result.
            stored, maker = banding.exit(value), banding.makers.get(value, value)
            fresh = stored or (maker.inputs and not maker.op.is_view)
            if not fresh or value in seen:
                self.outputs[name] = Value(
                    Copy(), (value,), value.shape, value.dtype, name=value.name
                )
            seen.add(value)
        self._link(self._divide(banding))
        slot = active_trace().slot
        self._shapes = {value: list(map(slot, value.shape)) for value in self.arrays}
        self._bytes = {value: slot(value.size_bytes) for value in self.arrays}

    def _link(self, parts: list[Part]) -> None:
        self.parts, self.ends = parts, {*self.inputs.values(), *self.outputs.values()}
        # The whole arrays, the inputs first. A run holds them in a list in this order.
        touched = (value for part in self.parts for value in (*part.reads, *part.writes))
        self.arrays = list(dict.fromkeys([*self.inputs.values(), *touched]))
        self.place = {value: place for place, value in enumerate(self.arrays)}
        self.constants = [value.contents if value.is_fixed else None for value in self.arrays]
        wholes = [part for part in self.parts if type(part) is Whole]
        # The inputs that cannot be streamed, and the outputs that can.
        self.read_whole = {each for part in wholes for each in part.reads if each.op is INPUT}
        others = [part for part in self.parts if type(part) is not Whole]
        self.written_directly = {value for part in others for value in part.writes}
        self.written_directly -= {value for part in self.parts for value in part.reads}
        self._lives = self._find_lives()
        self.is_quiet = all(part.op.is_quiet for part in wholes)
        # For each part, the places of the arrays that no later one needs.
        self.spent: list[list[int]] = [[] for _ in self.parts]
        last_uses = {x: i for i, part in enumerate(self.parts) for x in (*part.reads, *part.writes)}
        for value, number in last_uses.items():
            if value not in self.ends:
                self.spent[number].append(self.place[value])

    @property
    def pipeline(self) -> Pipeline | None:
        """The only part, if it is a pipeline that takes the caller's arrays as they are."""
        only = self.parts[0]
        if len(self.parts) > 1 or not isinstance(only, Pipeline) or not only.is_plain:
            return None
        sides = [list(side.values()) for side in (self.inputs, self.outputs)]
        return only if [only.reads, only.writes] == sides else None

    def _divide(self, banding: Banding) -> list[Part]:
        def needs(value: Value) -> Sequence[Value]:
            if isinstance(value.op, Entry):
                return [value.op.view.value]
            placed = banding.exit(value)
            return [placed.image] if placed else banding.makers.get(value, value).inputs

        levels: dict[int, list[Part]] = defaultdict(list)
        groups: dict[int, list[tuple[int, dict[ImageView, Value]]]] = defaultdict(list)
        order = in_order(self.outputs.values(), needs)
        for value in order:
            if placed := banding.exit(value):
                image, axes = placed.image, axes_of(placed.layout)
                assert axes is not None
                # Sizes can be compared, but to hash one would pin it.
                group = groups[max(banding.level(image), 0)]
                if not any(batch == image.shape[N] for batch, _ in group):
                    group.append((image.shape[N], {}))
                exits = next(exits for batch, exits in group if batch == image.shape[N])
                exits[ImageView(value, axes)] = image
            elif isinstance(value.op, Windows):
                made = {y.op.place: y for y in order if type(y.op) is Result and value in y.inputs}
                part = Windowed([made[place] for place in range(len(made))], self._store)
                levels[max(banding.level(value), 0)].append(part)
            elif not isinstance(value.op, Band | Entry | Constant | Input | Result):
                whole = Whole(value, banding.makers.get(value, value), self._store)
                levels[max(banding.level(value), 0)].append(whole)
        ends = [*self.inputs.values(), *self.outputs.values()]
        for level, group in groups.items():
            levels[level] += [
                Pipeline(each, ends, self._store, self.channels_last) for _, each in group
            ]
        return [part for level in sorted(levels) for part in levels[level]]

    def _find_lives(self) -> dict[Value, list[int]]:
        """For each array that owns memory: the part that makes it, and the last that needs it."""
        lives: dict[Value, list[int]] = {}
        owners: dict[Value, list[Value]] = defaultdict(list)
        contiguous: set[Value] = set()
        for number, part in enumerate(self.parts):
            for value in (owner for each in part.reads for owner in owners[each]):
                lives[value][1] = number
            for value in part.writes:
                is_view = isinstance(part, Whole) and part.op.is_view
                if is_view:
                    owners[value] += owners[part.reads[0]]
                if not is_view or _may_copy(part, contiguous):
                    lives[value] = [number, number]
                    owners[value].append(value)
            contiguous.update(part.writes if isinstance(part, Pipeline) else ())
        return lives

    def shape(self, value: Value, slots: Slots) -> Sizes:
        return tuple([slots[slot] for slot in self._shapes[value]])

    def size_bytes(self, value: Value, slots: Slots) -> Any:
        return slots[self._bytes[value]]

    def held_bytes(self, slots: Slots, streamed: bool, copied_out: bool) -> list[int]:
        """For each part, the whole arrays that are alive beside the caller's."""
        end, lives = len(self.parts), dict(self._lives)
        if streamed:
            lives |= {value: [0, end] for value in self.read_whole}
        for value in self.outputs.values():
            copied = copied_out and value not in self.written_directly
            lives[value] = [lives[value][0], end if copied else -1]
        changes = [0] * (end + 2)
        for value, (first, last) in lives.items():
            if first <= last:
                changes[first] += slots[self._bytes[value]]
                changes[last + 1] -= slots[self._bytes[value]]
        return list(itertools.accumulate(changes[:end]))


class Cutout(Partition):
    """A lone pipeline as a worker runs it: on some of the images, and perhaps only one segment."""

    def __init__(self, pipeline: Pipeline) -> None:
        """The arrays at its ends have plain numbers for sizes."""
        self.inputs, self.outputs = (
            {str(place): value for place, value in enumerate(side)}
            for side in (pipeline.reads, pipeline.writes)
        )
        self.channels_last = pipeline.channels_last
        self._link([pipeline])

    def shape(self, value: Value, slots: Slots) -> Sizes:
        return value.shape

    def size_bytes(self, value: Value, slots: Slots) -> Any:
        return value.size_bytes

    def held_bytes(self, slots: Slots, streamed: bool, copied_out: bool) -> list[int]:
        return [0]


def _may_copy(part: Any, contiguous: set[Value]) -> bool:
    (x,), value = part.reads, part.value
    if not isinstance(part.op, Reshape) or x in contiguous:
        return False
    return reshaped(trimmed([0] * x.rank, x.shape), x.shape, value.shape) is None
