"""The images of one level as a band graph, with its weights and the arrays at its two ends."""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rowband._graph.axes import SPATIAL, C, H, N, Sizes, trimmed
from rowband._graph.images import NO_PARAMETERS, band_op
from rowband._graph.passes.banding import Entry, ImageView
from rowband._graph.passes.linear import with_fewer_products
from rowband._graph.values import Value, in_order
from rowband._graph.weights import Store
from rowband.planner.geometry import Pair, Shape
from rowband.planner.graph import BandGraph, Node
from rowband.planner.ops.base import Source
from rowband.planner.ops.resizing import Upsample
from rowband.planner.sizes import active_trace, always_equal


def distinct(names: Iterable[str]) -> list[str]:
    """Names that repeat are numbered from 1."""
    names = list(names)
    counts, numbers, taken = Counter(names), Counter[str](), set(names)
    for index, name in enumerate(names):
        while counts[name] > 1 and names[index] in taken:
            numbers[name] += 1
            names[index] = f"{name}_{numbers[name]}"
        taken.add(names[index])
    return names


def _forms(is_volume: bool, channels_last: bool) -> tuple[Sizes, Sizes]:
    """The arrays that the engine takes as they are."""
    spatial = SPATIAL[: 2 + is_volume]
    image = (*spatial, C) if channels_last else (C, *spatial)
    return (N, *image), image


def _needs(image: Value) -> list[Value]:
    """An image is enlarged just before it is read, so that a cut stores the small one. A single
    pixel comes first, so that no image is made early and stored across the cut for it."""
    pixels = [x for x in image.inputs if all(always_equal(size, 1) for size in x.shape[H:])]
    small = (x.inputs[0] if isinstance(band_op(x), Upsample) else x for x in image.inputs)
    return [*pixels, *small, *image.inputs]


def _shape(image: Value) -> Shape:
    """Channels that vary are priced by their class, so those that cannot must be plain numbers."""
    return Shape(active_trace().settled(image.shape[C]), *image.shape[H:])


class Pipeline:
    piece: tuple[Pair, Pair] | None = None  # as in the planner's request

    def __init__(
        self, exits: Mapping[ImageView, Value], ends: Sequence[Value], store: Store, last: bool
    ) -> None:
        """`ends` are the model's inputs and outputs in order; `last` is its channels_last."""
        rank = {value: place for place, value in enumerate(ends)}

        def ordered(views: Iterable[ImageView]) -> list[ImageView]:
            return sorted(views, key=lambda view: rank.get(view.value, len(rank)))

        self.exits = ordered(exits)
        outputs = with_fewer_products([exits[view] for view in self.exits], store)
        order = in_order(outputs, _needs)
        entries = {image.op.view: image for image in order if isinstance(image.op, Entry)}
        self.entries, self.batch = ordered(entries), outputs[0].shape[N]
        self.reads = [view.value for view in self.entries]
        self.writes = [view.value for view in self.exits]
        self.name = self.writes[0].name
        self.parameters: list[Any] = []  # of each node, or their symbols
        self.prototypes: dict[Any, Any] = {}  # its steps with their weights, kept by the engine
        inner = [image for image in order if not isinstance(image.op, Entry)]
        self.graph = self._graph([entries[view] for view in self.entries], inner, outputs)
        self.is_volume = any(image.rank == 5 for image in order)
        forms = ((form, each) for each in (last, not last) for form in _forms(self.is_volume, each))
        form, self.channels_last = next(filter(self._has_form, forms), (None, False))
        # Then its arrays need no views.
        self.is_plain, self.batched = form is not None, form is None or N in form

    def cut_out(
        self, graph: Any, images: int, piece: tuple[Pair, Pair] | None, *ends: list[Value]
    ) -> "Pipeline":
        """`graph` is its own or a segment of it, which reads and writes the `ends`."""
        own = copy.copy(self)
        own.graph, own.batch, own.piece, (own.reads, own.writes) = graph, images, piece, ends
        own.entries, own.exits = ([ImageView(value, ()) for value in side] for side in ends)
        return own

    def _has_form(self, pair: tuple[Sequence[int], bool]) -> bool:
        form, views = pair[0], [*self.entries, *self.exits]
        return all(x.rank == len(form) and axes == trimmed(form, x.shape) for x, axes in views)

    def _graph(self, entries: list[Value], inner: list[Value], outputs: list[Value]) -> BandGraph:
        nodes = [Node(x.name, Source(), (), _shape(x)) for x in entries]
        index_of = {image: index for index, image in enumerate(entries)}
        self.parameters += [NO_PARAMETERS] * len(entries)
        for image in inner:
            band: Any = image.op
            sources, index_of[image] = tuple(map(index_of.__getitem__, image.inputs)), len(nodes)
            nodes.append(Node(image.name, band.op, sources, _shape(image)))
            self.parameters.append(band.parameters)
        count = len(entries)
        names = (
            name
            for part in (nodes[:count], nodes[count:])
            for name in distinct(n.name for n in part)
        )
        nodes = [node._replace(name=name) for node, name in zip(nodes, names, strict=True)]
        return BandGraph(nodes, [index_of[image] for image in outputs])
