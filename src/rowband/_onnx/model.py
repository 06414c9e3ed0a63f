"""A loaded model: specialised to its inputs' shapes on first use, and then called directly."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from rowband._allocation import check_memory, is_large, remember
from rowband._arguments import whole
from rowband._arrays import as_array, as_input, as_output, check_apart
from rowband._dask import holds_dask
from rowband._dask.graphs import check_lazy
from rowband._model import Model, Port
from rowband._network import Network, Options
from rowband._onnx.batching import Batching
from rowband._onnx.nodes import ELEMENTS, Declared, Source, from_record, to_record
from rowband._onnx.parting import Parts
from rowband._onnx.pipelines import ImageModel, Store
from rowband._onnx.plan import PartsPlan
from rowband._onnx.program import Program, held
from rowband._onnx.specialising import Fork, Signature, Specialiser
from rowband._operator import _is_symbolic, check_pickle_version, pickled
from rowband._requests import by_name, conditions
from rowband._tensors import Tensor
from rowband.machine.errors import GeometryError, UnsupportedError
from rowband.planner.plan import Plan


def _port(declared: Declared) -> Port:
    return Port(declared.name, list(declared.shape), f"tensor({ELEMENTS[declared.element][0]})")


def _image_model(model: "LoadedModel", signature: Signature) -> ImageModel:
    return model._image_model(
        dict(zip(model._input_names, signature.shapes, strict=True)), signature.channels_last
    )[0]


class LoadedModel(Model):
    """Made by `load`."""

    def __init__(self, source: Source) -> None:
        self._source, self._store = source, Store()
        self._names = [port.name for port in source.inputs], source.output_names
        self._fed: dict[Hashable, LoadedModel] = {}
        self._specialised: dict[Hashable, Parts | Fork] = {}

    def _build(self) -> Network:
        raise UnsupportedError(
            "a loaded model depends on its input's size, so it cannot be part of another model; "
            "call the models one after the other"
        )

    def _apply(self, inputs: Sequence[Tensor]) -> Any:
        return self._build()

    def get_inputs(self) -> list[Port]:
        return list(map(_port, self._source.inputs))

    def get_outputs(self) -> list[Port]:
        return list(map(_port, self._source.outputs))

    def _feeding(self, given: Any) -> "LoadedModel":
        """The model whose inputs include the initializers that are given values."""
        optional = self._source.optional if isinstance(given, Mapping) else ()
        if not (names := frozenset(port.name for port in optional if port.name in given)):
            return self
        if (model := self._fed.get(names)) is None:
            remember(self._fed, names, model := LoadedModel(self._source.feeding(names)))
        return model

    def _specialise(self, signature: Signature) -> Parts | Fork:
        found = self._specialised.get(signature)
        if found is None:
            found = Specialiser(self._source, self._store, signature).parts({})
            remember(self._specialised, signature, found)
        return found

    def _follow(self, fork: Fork, arrays: list[Any], options: Options) -> Parts | Fork:
        if fork.probe is None:
            found = [held(arrays[place]) for place in fork.reads]
        else:
            found = self._run(fork.probe, arrays, Options(options.threads, options.memory_limit))
        key = tuple([array.tobytes() for array in found])
        branch = fork.branches.get(key)
        if branch is None:
            branch = fork.pinning(dict(zip(fork.keys, map(np.array, found), strict=True)))
            remember(fork.branches, key, branch)
        return branch

    def _program(self, parts: Parts, streamed: bool, options: Options) -> Program:
        under = conditions(options.threads, options.memory_limit)
        if options.plan is not None:
            return Program(PartsPlan.checked(options.plan, parts, options))
        key = under, streamed, options.out is not None
        program: Program | None = parts.programs.get(key)
        if program is None:
            program = Program(PartsPlan(parts, *key))
            remember(parts.programs, key, program)
        return program

    def _run(
        self, parts: Parts, arrays: list[Any], options: Options, key: Hashable = None
    ) -> list[Any]:
        """With a key, the call is remembered as a shortcut, if it needs no check the next time."""
        given = [] if options.out is None else by_name(options.out, list(parts.outputs), "out")
        pairs = zip(given, parts.outputs.values(), strict=False)
        outs = [as_output(out, "out", value.shape) for out, value in pairs]
        check_apart(arrays, outs)
        if options.progress is not None and not callable(options.progress):
            raise TypeError(
                f"progress must be a function of (done, total), not {options.progress!r}"
            )
        streamed = not all(isinstance(array, np.ndarray) for array in (*arrays, *outs))
        program = self._program(parts, streamed, options)
        needed = program.plan.workspace_bytes + program.plan.output_bytes * (not outs)
        check_memory(needed, "the output and the workspace", "pass out, or set a memory_limit")
        results = program.run_watched(arrays, outs, options.progress)
        if key is not None and not is_large(needed):
            remember(parts.shortcuts, key, program.run)
        return given or results

    def _results(self, x: Any, options: Options, key: Any = None) -> list[Any]:
        threads, limit, out, channels_last, progress, plan = options
        names = self._names[0]
        if type(x) is dict and len(x) == len(names) and all(map(x.__contains__, names)):
            given = [x[name] for name in names]
        elif self._source.optional and (fed := self._feeding(x)) is not self:
            return fed._results(x, options)
        else:
            given = by_name(x, names, "the input")
        plain = all([type(array) is np.ndarray for array in given])
        arrays = given if plain else list(map(as_input, given, names))
        lazy = not plain and out is None and holds_dask(given)
        if lazy:
            for array, name in zip(arrays, names, strict=True):
                check_lazy(array, name)
        shapes = tuple([tuple(array.shape) for array in arrays])
        signature = shapes, tuple([array.dtype for array in arrays]), bool(channels_last)
        parts = self._specialised.get(signature)
        if parts is None:
            # This also widens a type such as bfloat16, which no kept signature has.
            arrays = list(map(as_input, arrays, names))
            plain = plain and all(type(array) is np.ndarray for array in arrays)
            dtypes = tuple(np.dtype(array.dtype) for array in arrays)
            parts = self._specialise(signature := Signature(shapes, dtypes, bool(channels_last)))
        while isinstance(parts, Fork):
            # What is to be computed depends on values, so a task could not be described.
            parts, lazy = self._follow(parts, arrays, options), False
        if parts.pipeline is not None:
            model = self._adopt(parts, Signature(*signature))
            results = model(
                given[0] if len(given) == 1 else given,
                *options._replace(channels_last=bool(parts.channels_last)),
            )
            return [results] if len(parts.outputs) == 1 else list(results)
        if lazy:
            return Batching(self, parts, Signature(*signature)).lazy(arrays, options)
        if plain and out is None and progress is None and plan is None:
            # The types are part of the key because True and 1.0 equal 1, yet are refused.
            key = threads, type(threads), limit, type(limit)
            try:
                shortcut = parts.shortcuts.get(key)
            except TypeError:
                shortcut = key = None
            if shortcut is not None:
                return shortcut(arrays)  # type: ignore[no-any-return]
        return self._run(parts, arrays, options, key)

    def __call__(
        self,
        x: Any,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        out: Any = None,
        channels_last: bool = False,
        progress: Callable[[int, int], object] | None = None,
        plan: Plan | None = None,
    ) -> Any:
        """As for any model. `channels_last` applies to every input and output of four axes."""
        if type(x) is not np.ndarray and type(x) is not dict and _is_symbolic(x):
            return self._build()
        options = Options(threads, memory_limit, out, channels_last, progress, plan)
        results = self._results(x, options)
        return results[0] if len(results) == 1 else tuple(results)

    def _dry_run(self, shape: Any, channels_last: bool) -> tuple[Parts, Signature]:
        arrays: list[Any] = []
        shapes, dtypes = [], []
        for port, each in zip(
            self._source.inputs, by_name(shape, self._names[0], "shape"), strict=True
        ):
            is_array = isinstance(each, np.ndarray | np.generic | int) and port.dtype.kind != "f"
            is_array = is_array or (isinstance(each, np.ndarray) and each.dtype.kind in "fV")
            if not is_array and (isinstance(each, str | bytes) or not hasattr(each, "__len__")):
                raise TypeError(f"{port.name}: a shape must be a sequence of sizes, not {each!r}")
            arrays.append(as_array(each, port.name) if is_array else None)
            sizes = arrays[-1].shape if is_array else each
            what = f"{port.name}: a size in its shape"
            shapes.append(tuple(whole(size, what, 0, math.inf) for size in sizes))
            dtypes.append(arrays[-1].dtype if is_array else port.dtype)
        signature = Signature(tuple(shapes), tuple(dtypes), bool(channels_last))
        parts = self._specialise(signature)
        while isinstance(parts, Fork):
            missing = [self._names[0][i] for i in parts.reads if arrays[i] is None]
            if not missing:
                parts = self._follow(parts, arrays, Options())
            elif parts.is_condition:
                parts = parts.pinning({parts.needed.key: np.ones(parts.needed.shape, bool)})
            else:
                raise GeometryError(
                    f"the plan depends on the values of {missing}; give their arrays for shapes"
                )
        return parts, signature

    def _adopt(self, parts: Parts, signature: Signature) -> ImageModel:
        assert parts.pipeline is not None
        parts.pipeline.model.recipe = _image_model, (self, signature)
        return parts.pipeline.model

    def _image_model(self, shape: Any, channels_last: bool = False) -> tuple[ImageModel, bool]:
        """The ordinary model that this is for those shapes, and its channels_last."""
        parts, signature = self._dry_run(shape, channels_last)
        if parts.pipeline is None:
            raise UnsupportedError("this needs a model that is one pipeline from images to images")
        return self._adopt(parts, signature), bool(parts.channels_last)

    def plan(
        self,
        shape: Any,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        machine: Any = None,
        costs: Any = None,
        channels_last: bool = False,
        *,
        streamed: bool = False,
        **more: Any,
    ) -> Plan:
        """As for any model. Where the values of an input matter, give its array for its shape."""
        if (fed := self._feeding(shape)) is not self:
            settings = threads, memory_limit, machine, costs, channels_last
            return fed.plan(shape, *settings, streamed=streamed, **more)
        parts, signature = self._dry_run(shape, channels_last)
        given = {name for name, value in more.items() if value is not None}
        if parts.pipeline is None and given <= {"mesh"}:
            under = conditions(threads, memory_limit, machine, costs)
            if given:
                return Batching(self, parts, signature).plan(more["mesh"], under, bool(streamed))
            return PartsPlan(parts, under, bool(streamed), False)
        model, last = self._image_model(shape, channels_last)
        shapes = dict(zip(self._names[0], signature.shapes, strict=True))
        return model.plan(
            shapes, threads, memory_limit, machine, costs, last, streamed=streamed, **more
        )

    def __getstate__(self) -> dict[str, Any]:
        return pickled(source=to_record(self._source))

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_pickle_version(state)
        LoadedModel.__init__(self, from_record(state["source"]))

    def __repr__(self) -> str:
        return f"<ONNX model {self._names[0]} -> {self._names[1]}>"
