"""What layers and models share: they are called, planned and pickled alike."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rowband._calls.allocation import FLOAT32, new_result
from rowband._calls.arguments import one_of
from rowband._calls.requests import Options, by_name, conditions, limits_key
from rowband._layers.tensors import Tensor, as_tensors
from rowband._session.session import Session
from rowband.engine._executor import run_whole
from rowband.machine.caching import CachedProperty
from rowband.machine.documents import FilePath
from rowband.machine.errors import GeometryError
from rowband.machine.limits import Machine
from rowband.planner.costs import Costs
from rowband.planner.plan import Plan

_SHORT_RUN_SECONDS = 2.0


def _is_symbolic(x: Any) -> bool:
    if type(x) is dict or isinstance(x, Mapping):
        x = list(x.values())
    return isinstance(x[0] if isinstance(x, list | tuple) and x else x, Tensor)


class Operator(ABC):
    @abstractmethod
    def _new_session(self) -> Session: ...

    @abstractmethod
    def _outputs_for(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Extend a graph."""

    @property
    def _input_names(self) -> Sequence[str]:
        return ("input",)

    @CachedProperty
    def _session(self) -> Session:
        return self._new_session()

    @CachedProperty
    def _fitted_by_mode(self) -> dict[str, "Operator"]:
        return {}

    @abstractmethod
    def _new_fitted(self, mode: str) -> "Operator": ...

    def _fitted(self, mode: Any) -> "Operator":
        from rowband._layers.fitting import PAD_MODES

        known = self._fitted_by_mode
        mode = one_of(mode, "pad_to_fit", list(PAD_MODES))
        return known.get(mode) or known.setdefault(mode, self._new_fitted(mode))

    def _lazy(self, session: Session, arrays: list[Any], options: Options) -> list[Any] | None:
        from rowband._clusters.meshes import lazy_call

        return lazy_call(self, session, arrays, options)

    def __call__(
        self,
        x: Any,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        out: Any = None,
        channels_last: bool = False,
        progress: Callable[[int, int], object] | None = None,
        plan: Plan | None = None,
        *,
        scratch: FilePath | None = None,
        pad_to_fit: str | None = None,
        precision: str | None = None,
    ) -> Any:
        """Run on an array, or extend the graph if `x` is one of its tensors.

        `x` is CHW or NCHW (HWC or NHWC with `channels_last`), or a dict or list of several inputs.
        A volume has D before H.
        The result is float32 in the same axis order, or `out`; several outputs come as a tuple.
        `threads` and `memory_limit` are ceilings that never change the result. `progress` is
        called with (done, total). `plan` runs a plan made earlier, once it is checked.
        `scratch` is a folder for what does not fit the limit; without it, no disk is touched.
        `pad_to_fit` is "reflect", "replicate" or "zeros": the bottom and right are padded to the
        nearest size that the model takes, and the result is cropped to match.
        `precision` is "float32" or "fast", which lets products use 16-bit integers.
        For a Dask array, and no `out`, the result is a lazy one; the ceilings are each task's.
        """
        if pad_to_fit is not None or (plan is not None and getattr(plan, "_pad_to_fit", None)):
            fitted = self._fitted(pad_to_fit or plan._pad_to_fit)  # type: ignore[union-attr]
            if fitted is not self:
                arguments = threads, memory_limit, out, channels_last, progress, plan
                return fitted(x, *arguments, scratch=scratch, precision=precision)
        key: Any = None
        plain = out is None and progress is None and plan is None and scratch is None
        if plain and type(x) is np.ndarray and x.dtype is FLOAT32:
            key = x.shape, channels_last, limits_key(threads, memory_limit, precision)
            try:
                shortcut = self._session.calls.shortcuts.find(key)
            except TypeError:
                shortcut = key = None
            if shortcut is not None:
                program, shape, size_bytes = shortcut
                result = new_result(shape, size_bytes)
                run_whole(program, (x,), (result,))
                return result
        elif _is_symbolic(x):
            given = as_tensors(by_name(x, self._input_names, "the input"), "the inputs")
            outputs = self._outputs_for(given)
            return outputs[0] if len(outputs) == 1 else tuple(outputs)
        options = Options(
            threads, memory_limit, out, channels_last, progress, plan, scratch, precision
        )
        results = self._session.call(x, options, self._lazy, key)
        return results[0] if len(results) == 1 else tuple(results)

    def profile(
        self,
        x: Any,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        out: Any = None,
        channels_last: bool = False,
        progress: Callable[[int, int], object] | None = None,
        *,
        scratch: FilePath | None = None,
        pad_to_fit: str | None = None,
        precision: str | None = None,
    ) -> Plan:
        """Run as a call does, and give the plan with each step's measured time.

        A short run that has no `out` is made twice, so that it is measured warm.
        """
        session = (self if pad_to_fit is None else self._fitted(pad_to_fit))._session
        options = Options(
            threads, memory_limit, out, channels_last, progress, None, scratch, precision
        )
        plan = session.profile(x, options)
        if out is None and (plan.measured_seconds or 0) < _SHORT_RUN_SECONDS:
            plan = session.profile(x, options._replace(progress=None))
        return dataclasses.replace(plan, _pad_to_fit=pad_to_fit)

    def plan(
        self,
        shape: Sequence[int] | Mapping[str, Sequence[int]],
        threads: int | None = None,
        memory_limit: int | str | None = None,
        machine: Machine | FilePath | None = None,
        costs: Costs | FilePath | None = None,
        channels_last: bool = False,
        *,
        scratch: FilePath | None = None,
        pad_to_fit: str | None = None,
        precision: str | None = None,
        streamed: bool = False,
        mesh: int | Sequence[int] | None = None,
        input_mapping: Sequence[int] | None = None,
        output_mapping: Sequence[int] | None = None,
    ) -> Plan:
        """A dry run from the input's shape, or a dict of shapes: no array is allocated.

        `streamed` plans for arrays that are read or written by slices, such as zarr's. `mesh` is
        a number of workers, each like `machine`, or the shape of a grid of them. The mappings say
        how the inputs arrive on it, and how the outputs are wanted. Where the values of an input
        matter, give its array for its shape.
        """
        if pad_to_fit is not None:
            arguments = shape, threads, memory_limit, machine, costs, channels_last
            plan = self._fitted(pad_to_fit).plan(
                *arguments,
                scratch=scratch,
                precision=precision,
                streamed=streamed,
                mesh=mesh,
                input_mapping=input_mapping,
                output_mapping=output_mapping,
            )
            return dataclasses.replace(plan, _pad_to_fit=pad_to_fit)
        session = self._session.feeding(shape)
        sized, signature = session.sized(shape, channels_last, precision)
        under = conditions(threads, memory_limit, machine, costs, scratch, precision)
        if mesh is not None:
            from rowband._clusters.meshes import plan_on_mesh

            mapped = mesh, input_mapping, output_mapping
            return plan_on_mesh(session, sized, signature, under, bool(streamed), *mapped)
        if input_mapping is not None or output_mapping is not None:
            raise GeometryError("input_mapping and output_mapping need a mesh")
        return session.plan(sized, signature, under, bool(streamed))
