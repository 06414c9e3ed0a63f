"""Models joined by the names of their inputs and outputs, whatever the ranks and types of those."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rowband._calls.pickles import check_pickle_version, pickled
from rowband._graph.bodies import Body, Port
from rowband._graph.passes.folding import Builder
from rowband._graph.values import Value
from rowband._layers.model import Model


class Link(NamedTuple):
    """It may give a name that it reads, which then means the new value."""

    step: Model | Callable[..., Value]
    reads: Sequence[str]
    gives: Sequence[str]


class _ChainBody(Body):
    def __init__(
        self, inputs: Sequence[Port], links: Sequence[Link], outputs: Sequence[Port]
    ) -> None:
        self.inputs, self._links, self.outputs = inputs, links, outputs
        self.output_names = [port.name for port in outputs]

    def build(self, inputs: Sequence[Value], builder: Builder, path: str = "") -> list[Value]:
        scope: dict[str, Value] = dict(zip((p.name for p in self.inputs), inputs, strict=True))
        for number, (step, reads, gives) in enumerate(self._links):
            given = [scope[name] for name in reads]
            if isinstance(step, Model):
                made = step._build(given, builder, f"{path}{number}\0")
            else:
                builder.settle(made := [step(*given)], gives[0])
            scope.update(zip(gives, made, strict=True))
        return [scope[name] for name in self.output_names]

    def __repr__(self) -> str:
        return f"{len(self._links)} links"


class Chain(Model):
    """It is pickled only on its way to a worker."""

    def __init__(
        self, inputs: Sequence[Port], links: Sequence[Link], outputs: Sequence[Port]
    ) -> None:
        self._arguments = inputs, links, outputs
        self._body = _ChainBody(inputs, links, outputs)

    def __getstate__(self) -> dict[str, Any]:
        return pickled(arguments=self._arguments)

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        check_pickle_version(state)
        Chain.__init__(self, *state["arguments"])


def whole(model: Model) -> Link:
    """A model under its own names."""
    return Link(model, [port.name for port in model.get_inputs()], model._body.output_names)
