"""The plan of a model that is more than one image pipeline: the plans of its parts, in order."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from rowband._network import Options, check_conditions
from rowband._onnx.parting import Part, Parts
from rowband._onnx.pipelines import Pipeline
from rowband._onnx.values import Value
from rowband._onnx.wholes import WholePlan, plan_whole
from rowband._requests import Conditions
from rowband.machine.errors import CapacityError, GeometryError
from rowband.machine.limits import Machine
from rowband.machine.sizes import format_bytes
from rowband.planner.plan import Plan


def _plan_part(part: Part, parts: Parts, under: Conditions, streamed: bool) -> Plan | WholePlan:
    if isinstance(part, Value):
        return plan_whole(part, parts.store, under)
    ends = {*parts.inputs.values(), *parts.outputs.values()}
    streams = streamed and not ends.isdisjoint([*part.reads, *part.writes])
    return part.model.plan(part.shapes, *under, streamed=streams)


def _outline(parts: Parts) -> list[Any]:
    return [
        (part.op, part.shape)
        if isinstance(part, Value)
        else (part.model._network.graph, part.shapes)
        for part in parts.parts
    ]


def _refusal(smallest: int, limit: int, under: Conditions, part: Part) -> CapacityError:
    name = part.name if isinstance(part, Value) else part.exit_names[0]
    need = f"{smallest} bytes ({format_bytes(smallest)}), for the whole arrays around {name!r}"
    if smallest > under.machine.memory_bytes:
        available = format_bytes(under.machine.memory_bytes)
        return CapacityError(
            f"the workspace needs {need}, but the machine has {available} available"
        )
    source = "memory_limit" if under.memory_limit else "the default memory_limit"
    return CapacityError(
        f"{source} is {format_bytes(limit)}, too small for this model and input; the smallest "
        f"that works is {need}",
        smallest,
    )


def _whole_stage(members: Sequence[tuple[Value, WholePlan, int]]) -> dict[str, Any]:
    """With the keys of a band stage, so that one report serves both."""
    layers = [
        {
            "name": value.name,
            "kind": "whole",
            "shape": list(value.shape),
            "algorithm": plan.algorithm,
            **dict.fromkeys(("band_rows", "halo_rows", "columns", "halo_bytes"), 0),
            **{"fused": [], "alternatives": [], "repartition": False, "recomputed": False},
            "band_bytes": value.size_bytes + plan.workspace_bytes,
            "split": "nothing",
            "predicted_seconds": plan.predicted_seconds,
        }
        for value, plan, _ in members
    ]
    _, peak, held = max(members, key=lambda member: member[1].workspace_bytes + member[2])
    return {
        "whole": True,
        "extent": [1, 1],
        **dict.fromkeys(("band_rows", "bands", "strip_columns", "strips", "piece_rows"), 1),
        **{"band_bytes": 0, "halo_bytes": 0, "region": None, "arrival": None},
        **{"stores": [], "recomputes": [], "alternatives": [], "shared_bands": False},
        "threads": max(plan.threads for _, plan, _ in members),
        "split": "its kernels",
        "stored_bytes": held,
        "workspace_bytes": held + peak.workspace_bytes,
        "predicted_seconds": sum(plan.predicted_seconds for _, plan, _ in members),
        "layers": layers,
    }


class PartsPlan(Plan):
    """Each part has the memory limit less the whole arrays that are alive while it runs."""

    def __init__(self, parts: Parts, under: Conditions, streamed: bool, copied_out: bool) -> None:
        self._parts, self._under = parts, under
        self._held = parts.held_bytes(streamed, copied_out or streamed)
        self._plans: list[Plan | WholePlan] = []
        memory = under.machine.memory_bytes
        limit = min(under.memory_limit or memory // 2, memory)
        shortfalls = []
        for part, held in zip(parts.parts, self._held, strict=True):
            try:
                plan = _plan_part(
                    part, parts, under._replace(memory_limit=max(limit - held, 1)), streamed
                )
                self._plans.append(plan)
                needed = plan.workspace_bytes
            except CapacityError as error:
                if error.smallest_limit_bytes is None:
                    raise
                needed = error.smallest_limit_bytes
            if held + needed > limit:
                shortfalls.append((held + needed, part))
        if shortfalls:
            smallest, part = max(shortfalls, key=lambda pair: pair[0])
            raise _refusal(smallest, limit, under, part)
        layered = (
            getattr(plan, "layer_by_layer_bytes", plan.workspace_bytes) for plan in self._plans
        )
        vars(self).update(  # the fields of a frozen dataclass
            memory_limit=limit,
            weight_bytes=sum(plan.weight_bytes for plan in self._plans),
            layer_by_layer_bytes=max(map(sum, zip(self._held, layered, strict=True))),
        )

    @classmethod
    def checked(cls, plan: Any, parts: Parts, options: Options) -> "PartsPlan":
        """A caller's plan, for the parts of this call."""
        if not isinstance(plan, Plan):
            raise TypeError(f"plan must come from plan(), not be {type(plan).__name__}")
        shapes = {name: value.shape for name, value in parts.inputs.items()}
        if list(plan.input_shapes.values()) != list(shapes.values()):
            raise GeometryError(f"the plan is for input {plan.input_shapes}, not for {shapes}")
        if not isinstance(plan, cls) or _outline(plan._parts) != _outline(parts):
            raise GeometryError(
                "the plan was made for another network, or for other types or values of its "
                "inputs; call this one's plan()"
            )
        if plan.sharding:
            raise GeometryError("this plan is for the shares of a mesh; plan again without mesh")
        check_conditions(plan, options)
        adopted = copy.copy(plan)
        adopted._parts = parts
        return adopted

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: value.shape for name, value in self._parts.inputs.items()}

    @property
    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: value.shape for name, value in self._parts.outputs.items()}

    @property
    def output_bytes(self) -> int:
        return sum(value.size_bytes for value in self._parts.outputs.values())

    @property
    def workspace_bytes(self) -> int:
        return max(
            n + plan.workspace_bytes for n, plan in zip(self._held, self._plans, strict=True)
        )

    @property
    def predicted_seconds(self) -> float:
        if self.sharding:
            return self.sharding.predicted_seconds
        return sum(plan.predicted_seconds for plan in self._plans)

    @property
    def threads(self) -> int:
        return max(plan.threads for plan in self._plans)

    @property
    def machine(self) -> Machine:
        return self._under.machine

    @property
    def binding_limit(self) -> str:
        slowest = max(self._plans, key=lambda plan: plan.predicted_seconds)
        return slowest.binding_limit if isinstance(slowest, Plan) else slowest.algorithm

    def _stages(self) -> Iterator[dict[str, Any]]:
        members: Any = zip(self._parts.parts, self._plans, self._held, strict=True)
        for banded, group in itertools.groupby(members, lambda each: isinstance(each[0], Pipeline)):
            if not banded:
                yield _whole_stage(list(group))
            for _, plan, held in group if banded else ():
                for stage in plan.to_dict()["stages"]:
                    sizes = {key: stage[key] + held for key in ("stored_bytes", "workspace_bytes")}
                    yield stage | sizes

    def to_dict(self) -> dict[str, Any]:
        shapes = [list(shape) for shape in self.output_shapes.values()]
        figures = (
            "threads", "memory_limit", "workspace_bytes", "weight_bytes", "output_bytes",
            "layer_by_layer_bytes", "predicted_seconds", "binding_limit",
        )  # fmt: skip
        passes = (plan._schedule.pass_images for plan in self._plans if isinstance(plan, Plan))
        return {
            "inputs": {name: list(shape) for name, shape in self.input_shapes.items()},
            "outputs": dict(zip(self.output_shapes, shapes, strict=True)),
            "output_shape": shapes[0] if len(shapes) == 1 else shapes,
            "channels_last": self._parts.transposed,
            "machine": self.machine.to_dict(),
            **{name: getattr(self, name) for name in figures},
            "images_per_pass": min(passes, default=1),
            "stages": list(self._stages()),
            **({"sharding": self.sharding.to_dict()} if self.sharding else {}),
        }
