"""A model whose norms and global pools leave out the missing pixels of its picture."""

from collections.abc import Sequence

from rowband._graph.axes import Sizes
from rowband._graph.bodies import Body, Port
from rowband._graph.image_ports import axes_of
from rowband._graph.ops.masking import Masking
from rowband._graph.ops.reductions import MASKING
from rowband._graph.passes.folding import Builder
from rowband._graph.values import Value
from rowband._layers.model import Model


class _MaskedBody(Body):
    def __init__(self, body: Body, name: str) -> None:
        self._body = body
        self.inputs = [*body.inputs, Port(name, [None, 1, None, None])]
        self.outputs, self.output_names = body.outputs, body.output_names

    def check(self, shapes: Sequence[Sizes], channels_last: bool) -> None:
        self._body.check(shapes[:-1], channels_last)

    def build(self, inputs: Sequence[Value], builder: Builder, path: str = "") -> list[Value]:
        *own, mask = inputs
        channels_last = any(axes_of(port) == "NHWC" for port in self._body.inputs)
        token = MASKING.set(Masking(mask, channels_last))
        try:
            return self._body.build(own, builder, path)
        finally:
            MASKING.reset(token)

    def __repr__(self) -> str:
        return f"{self._body!r}, without missing pixels"


class Masked(Model):
    """Its last input is the mask: N1HW at the picture's size, with 1 for data and 0 for none."""

    def __init__(self, model: Model, name: str = "mask") -> None:
        self._body = _MaskedBody(model._body, name)
