"""A loop in the graph. Its body is a model of its own, which is called once a round."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rowband._calls.requests import Options
from rowband._graph.axes import Sizes
from rowband._graph.bodies import Body
from rowband._graph.ops.random import Unrepeatable
from rowband._graph.values import Array, Op
from rowband._graph.weights import Store
from rowband._session.compiler import Compiler
from rowband._session.session import Session
from rowband.machine.errors import CapacityError, GeometryError
from rowband.machine.records import record
from rowband.machine.sizes import format_bytes
from rowband.planner.requests import Conditions
from rowband.planner.wholes import WholePlan


class Rounds(NamedTuple):
    states: int  # how many arrays go from one round to the next
    scanned: int  # how many are read a row a round
    number_shape: Sizes  # in which the body takes the round's number
    empties: tuple[tuple[Sizes, np.dtype[Any]], ...]  # what is gathered if there is no round


class _Gathered:
    """Rows that are added one by one, and are never copied as a whole."""

    def __init__(self, shape: Sizes, dtype: np.dtype[Any]) -> None:
        self.data, self.rows, self.shape, self.dtype = bytearray(), 0, shape[1:], dtype

    def add(self, row: Array) -> None:
        if self.rows and row.shape != self.shape:
            raise ValueError(f"one round gives {self.shape} to gather, and another {row.shape}")
        self.data.extend(row.reshape(-1).view(np.uint8).data)
        self.rows, self.shape, self.dtype = self.rows + 1, row.shape, row.dtype

    def array(self) -> Array:
        return np.frombuffer(self.data, self.dtype).reshape(self.rows, *self.shape)


def _left(limit: int, held: int, number: int) -> int:
    """What a round may use. It changes seldom, since each limit has its own plan."""
    if held >= limit:
        raise CapacityError(
            f"after {number:,} rounds a loop holds {format_bytes(held)}, but memory_limit leaves "
            f"it {format_bytes(limit)}; raise the limit"
        )
    left = limit - held
    return left - left % (1 << max(left.bit_length() - 3, 0))


@record
class Loop(Unrepeatable):
    """The inputs are the most rounds, whether to start, the states, what is scanned, and the rest.
    The body takes the round's number in place of the first two. It gives whether to go on, the
    states, and rows to gather. The result is the last states and the gathered arrays."""

    body: Body
    constants: Sequence[Array]  # that the body has taken in
    recipe: Hashable  # all else that the body depends on
    rounds: Rounds
    is_steady: bool  # then the account has its results, and all its rounds are alike
    session: Any = None
    is_quiet = True

    def with_weights(self, store: Store) -> Op:
        session = store.made_from(self.constants, self.recipe, lambda: Session(Compiler(self.body)))
        return dataclasses.replace(self, session=session)

    def plan(self, plan: WholePlan, shapes: Sequence[Sizes], under: Conditions) -> WholePlan:
        """Of one round, if the shapes alone tell it. Either way each round keeps to the limit."""
        states, scanned, number_shape, _ = self.rounds
        given = [number_shape, *shapes[2:]]
        rows = slice(1 + states, 1 + states + scanned)
        given[rows] = [shape[1:] for shape in given[rows]]
        plan = plan._replace(algorithm="loop", precision=under.precision)
        named, results = dict(zip(self.session.input_names, given, strict=True)), 0
        try:
            sized, signature = self.session.sized(named, False)
            results = sized.output_bytes()
            limit = max(under.limit_bytes - results, 1)
            within = under._replace(memory_limit=limit, scratch=None, scratch_room=math.inf)
            own = self.session.plan(sized, signature, within, False)
        except GeometryError:
            return plan
        except CapacityError as error:
            if error.smallest_limit_bytes is None:
                raise
            raise CapacityError(str(error), error.smallest_limit_bytes + results) from None
        return plan._replace(
            workspace_bytes=own.workspace_bytes + results,
            memory_limit=limit if self.is_steady else plan.memory_limit,
            predicted_seconds=own.predicted_seconds * (shapes[2 + states][0] if scanned else 1),
            threads=own.threads,
            weight_bytes=own.weight_bytes,
        )

    def function(self, plan: WholePlan, threads: int) -> Callable[..., Any]:
        session, limit = self.session, plan.memory_limit
        usual = Options(threads, limit, precision=plan.precision)
        (count, scanned, number_shape, empties), names = self.rounds, self.session.input_names

        def loop(most: Array, goes_on: Array, *inputs: Any) -> Array:
            states, sources = inputs[:count], inputs[count : count + scanned]
            rest = [np.asarray(each) for each in inputs[count + scanned :]]
            gathered, options = [_Gathered(*form) for form in empties], usual
            states = tuple([np.array(each) for each in states])
            for number in range(most.item()):
                if not goes_on.item():
                    break
                if not self.is_steady:
                    # The round makes new states, which may well be twice the old.
                    held = sum([3 * each.nbytes for each in states])
                    held += sum([len(each.data) for each in gathered])
                    options = usual._replace(memory_limit=_left(limit, held, number))
                rows = [source[number, ...] for source in sources]
                given = np.array(number).reshape(number_shape), *states, *rows, *rest
                goes_on, *made = session.call(dict(zip(names, given, strict=True)), options)
                states = tuple(made[:count])
                for each, row in zip(gathered, made[count:], strict=True):
                    each.add(row)
            results = np.empty(count + len(gathered), object)
            for place, array in enumerate([*states, *(each.array() for each in gathered)]):
                results[place] = array
            return results

        return loop
