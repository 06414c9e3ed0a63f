"""InferenceSession."""

import functools
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rowband._calls.requests import Options, chosen_precision, limit_bytes, thread_ceiling
from rowband._graph.bodies import Port
from rowband._graph.values import Array
from rowband._importers.onnx.file import File, onnx_package
from rowband._importers.onnx.protos import body_of
from rowband._session.compiler import Compiler
from rowband._session.session import Session
from rowband.machine.documents import identity
from rowband.machine.errors import FormatError, GeometryError, UnsupportedError, import_extra
from rowband.ort import _errors
from rowband.ort._environment import CPU, settings
from rowband.ort._options import RunOptions, SessionOptions
from rowband.ort._ports import Inference, NodeArg
from rowband.ort._values import IOBinding, OrtValue


@dataclass
class ModelMetadata:
    custom_metadata_map: dict[str, str]
    description: str
    domain: str
    graph_description: str
    graph_name: str
    producer_name: str
    version: int


def _declared_dtype(port: Port) -> np.dtype[Any]:
    if port.element == "bfloat16":
        scalar: type[np.generic] = import_extra("ml_dtypes", "ml_dtypes", "bfloat16").bfloat16
        return np.dtype(scalar)
    return np.dtype(np.float16) if port.element == "float16" else port.dtype


class _Input:
    """ONNX Runtime takes only the declared type, rank and fixed sizes."""

    def __init__(self, port: Port) -> None:
        self.port, self.dtype = port, _declared_dtype(port)
        self._passed: Any = None  # the last shape that did

    def checked(self, given: Any) -> Array:
        array = np.asarray(given, self.dtype if isinstance(given, list | tuple) else None)
        name, declared, kind = self.port
        if array.dtype != self.dtype:
            raise _errors.InvalidArgument(
                f"Unexpected input data type for {name!r}: {array.dtype}, expected {kind}"
            )
        if declared and (shape := array.shape) != self._passed:
            pairs = zip(declared, shape, strict=False)
            if len(shape) != len(declared) or any(isinstance(a, int) and a != b for a, b in pairs):
                what = "Got invalid dimensions" if len(shape) == len(declared) else "Invalid rank"
                raise _errors.InvalidArgument(
                    f"{what} for input: {name} Got: {list(shape)} Expected: {declared}"
                )
            self._passed = shape
        return array


def _check_providers(providers: Any, options: Any) -> None:
    if providers is None:
        return
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise ValueError("'providers' should be a sequence of names, or of (name, options)")
    if options is not None and len(options) != len(providers):
        raise ValueError("'providers' and 'provider_options' should be the same length")
    for provider in providers:
        name = provider[0] if isinstance(provider, tuple) and len(provider) == 2 else provider
        if not isinstance(name, str):
            raise ValueError("'providers' values must be either strings or (string, dict) tuples")
        if name != CPU:
            warnings.warn(
                f"Specified provider {name!r} is not in available provider names. "
                f"Available providers: {CPU!r}",
                stacklevel=3,
            )


def _save_copy(source: Any, path: str) -> None:
    """Tools read the optimised model back. The model itself computes the same."""
    onnx = onnx_package()
    if isinstance(source, bytes):
        onnx.save(source, path, "protobuf")
    elif identity(source) != identity(path):
        onnx.save(onnx.load(source, "protobuf"), path, "protobuf")


def _watching(options: RunOptions) -> Callable[..., None]:
    def check(*progress: int) -> None:
        if options.terminate:
            raise _errors.Fail("Exiting due to terminate flag being set to true.")

    return check


class InferenceSession:
    """A model from a path or from bytes. Any number of threads may run it at once."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, dict[Any, Any]]] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        try:
            _check_providers(providers, provider_options)
        except ValueError as error:
            if not int(kwargs.get("enable_fallback", 1)):
                raise
            warnings.warn(f"{error}. Falling back to {CPU!r}", stacklevel=2)
        self._sess_options = options = sess_options or SessionOptions()
        threads = thread_ceiling(max(options.intra_op_num_threads, 0) or None)
        limit = limit_bytes(options._entries.get("rowband.memory_limit"))
        precision = chosen_precision(options._entries.get("rowband.precision"))
        self._options = Options(threads, limit, precision=precision)
        try:
            body = body_of(file := File(path_or_bytes))
        except FileNotFoundError:
            raise _errors.NoSuchFile(
                f"Load model from {path_or_bytes!s} failed: no such file"
            ) from None
        except FormatError as error:
            raise _errors.InvalidProtobuf(str(error)) from None
        except UnsupportedError as error:
            raise _errors.NotImplemented(str(error)) from None
        body.seed = settings.get("seed")
        self._inference = Inference(file.model)
        if options.optimized_model_filepath:
            _save_copy(path_or_bytes, options.optimized_model_filepath)
        # Some programs read these four.
        self._providers, self._provider_options = self.get_providers(), self.get_provider_options()
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._body, self._session, self._sizes = body, Session(Compiler(body)), dict(options._sizes)
        ports = *body.inputs, *body.optional.values()
        self._inputs = {port.name: _Input(self._overridden(port)) for port in ports}
        self._required = frozenset(port.name for port in body.inputs)
        self._places = {port.name: place for place, port in enumerate(body.outputs)}
        # The outputs that are computed in a wider type than they are declared in.
        self._narrowed = {
            place: dtype
            for place, port in enumerate(body.outputs)
            if (dtype := _declared_dtype(port)) != port.dtype
        }

    def _overridden(self, port: Port) -> Port:
        return port._replace(shape=[self._sizes.get(size, size) for size in port.shape])

    def _described(self, ports: Any) -> list[NodeArg]:
        return [NodeArg(port.name, functools.partial(self._overridden, port)) for port in ports]

    def _inferred(self, port: Port) -> Port:
        is_known = port.shape and all(isinstance(size, int) for size in port.shape)
        return port if is_known else self._overridden(self._inference.completed(port))

    def get_inputs(self) -> list[NodeArg]:
        return self._described(self._body.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg(p.name, functools.partial(self._inferred, p)) for p in self._body.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._described(self._body.optional.values())

    def get_modelmeta(self) -> ModelMetadata:
        described = ModelMetadata(**self._body.metadata)
        described.custom_metadata_map = dict(described.custom_metadata_map)
        return described

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        _check_providers(providers, provider_options)

    def disable_fallback(self) -> None:
        """There is one provider."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """The name of the profile's file: there is none."""
        return ""

    def get_profiling_start_time_ns(self) -> int:
        return 0

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them for None, in the types that the model declares."""
        input_feed = {name: x for name, x in input_feed.items() if x is not None}
        if not self._required <= input_feed.keys():
            missing = [port.name for port in self._body.inputs if port.name not in input_feed]
            raise ValueError(
                f"Required inputs ({missing}) are missing from input feed ({list(input_feed)})."
            )
        inputs, options = self._inputs, self._options
        try:
            places = [self._places[name] for name in output_names or ()]
            feed = {name: inputs[name].checked(x) for name, x in input_feed.items()}
        except KeyError as error:
            side = "input" if set(output_names or ()) <= self._places.keys() else "output"
            raise _errors.InvalidArgument(f"Invalid {side} name: {error.args[0]}") from None
        if run_options is not None:
            options = options._replace(progress=(check := _watching(run_options)))
            check()
        try:
            results = self._session.call(feed, options)
        except GeometryError as error:
            raise _errors.InvalidArgument(str(error)) from None
        for place, dtype in self._narrowed.items():
            with np.errstate(over="ignore"):
                results[place] = results[place].astype(dtype)
        return [results[place] for place in places] if places else results

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls back with the results, `user_data`, and an error's text or ""."""

        def work() -> None:
            try:
                results, problem = self.run(output_names, input_feed, run_options), ""
            except Exception as error:
                results, problem = [], str(error)
            callback(results, user_data, problem)

        threading.Thread(target=work).start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        iobinding._run(run_options)
