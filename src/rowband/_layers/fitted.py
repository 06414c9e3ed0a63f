"""A layer or model that pads its input to fit."""

from collections.abc import Sequence
from typing import Any

from rowband._graph.axes import Sizes
from rowband._layers.fitting import Fit, FittedBody
from rowband._layers.model import Model, Pipeline
from rowband._layers.operator import Operator
from rowband._pickles import check_pickle_version, pickled


class Fitted(Model):
    """It is pickled only on its way to a worker."""

    _body: FittedBody

    def __init__(self, operator: Any, mode: str, full_size: bool = False) -> None:
        self._arguments: Sequence[Any] = operator, mode, full_size
        model = operator if isinstance(operator, Model) else Pipeline([operator])
        self._body = FittedBody(model._body, mode, full_size)

    def fit(self, shapes: Sequence[Sizes]) -> Fit:
        return self._body.fit(shapes)

    def _fitted(self, mode: Any) -> Operator:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return pickled(arguments=self._arguments)

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_pickle_version(state)
        Fitted.__init__(self, *state["arguments"])
