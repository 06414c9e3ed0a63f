"""Activations: the names, classes and functions that `activation=` takes."""

import ctypes
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rowband._calls.arguments import one_of, real
from rowband._calls.arrays import as_array, per_channel
from rowband._layers.layer import Layer
from rowband.engine.weights import Floats, Held, Parameters, UserActivation
from rowband.machine.errors import GeometryError
from rowband.planner.kernels import specs
from rowband.planner.ops.elementwise import Activate

ActivationLike: TypeAlias = "str | Activation | Callable[[Any], Any] | tuple[Any, ...] | None"

_NAMED = {
    "relu": specs.Activation("clip", "relu", low=0.0),
    "relu6": specs.Activation("clip", "relu6", low=0.0, high=6.0),
    "leaky_relu": specs.Activation("leaky_relu", "leaky_relu", slope=0.01),
    **{
        name: specs.Activation(name, name)
        for name in (
            "sigmoid", "tanh", "silu", "gelu", "gelu_tanh", "mish", "softplus", "exp", "log", "abs",
            "square", "sqrt", "reciprocal", "erf",
        )
    },
    "elu": specs.Activation("elu", "elu", slope=1.0),
    **{
        name: specs.Activation(name, name, slope=1 / 6, offset=0.5)
        for name in ("hard_sigmoid", "hard_swish")
    },
}  # fmt: skip


class Resolved(NamedTuple):
    planned: specs.Activation | None
    held: UserActivation = UserActivation()


def _checked(function: Callable[[Any], Any]) -> Callable[[Floats], NDArray[Any]]:
    def apply(values: Floats) -> NDArray[Any]:
        result = as_array(function(values), "the activation's result")
        if result.shape != values.shape:
            raise GeometryError(
                f"the activation turned shape {values.shape} into {result.shape}; "
                "it must be elementwise"
            )
        return result

    return apply


def _c_function(callable_: Any) -> Held:
    if callable_.signature.replace(" ", "") != "float(float)":
        raise TypeError(
            f"activation has the signature {callable_.signature!r}; it must be 'float (float)'"
        )
    # A LowLevelCallable is a tuple that starts with a capsule, whose name is the signature.
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    capsule = tuple.__getitem__(callable_, 0)
    return Held(get_pointer(capsule, callable_.signature.encode()), callable_)


def resolve(activation: Any, layer: str) -> Resolved:
    if activation is None:
        return Resolved(None)
    if isinstance(activation, str):
        return Resolved(_NAMED[one_of(activation, f"{layer}: activation", list(_NAMED))])
    if isinstance(activation, Activation):
        return activation._resolved
    if isinstance(activation, getattr(sys.modules.get("scipy"), "LowLevelCallable", ())):
        held = UserActivation(c_function=_c_function(activation))
        return Resolved(specs.Activation("c_function", "C function"), held)
    if not callable(activation) or isinstance(activation, type | Layer):
        raise TypeError(
            f"{layer}: activation={activation!r} must be a name, an instance of LeakyReLU, PReLU "
            "or Clip, an elementwise function, or a scipy.LowLevelCallable"
        )
    function = _checked(activation)
    # A function that cannot work should fail now, not once half of `out` is written.
    with np.errstate(all="ignore"):
        function(np.full((2, 1, 3), 0.5, np.float32))
    label = str(getattr(activation, "__name__", "function"))
    return Resolved(specs.Activation("numpy_function", label), UserActivation(function=function))


class Activation(Layer):
    """An activation as a layer of its own. It is fused into the step before it where it can be."""

    _kind = "activation"

    def __init__(self, function: ActivationLike, *, name: str | None = None) -> None:
        if function is None:
            raise TypeError("Activation needs a name such as 'relu', or a function")
        self._adopt(resolve(function, self._label(name)), name, function=function)

    def _adopt(self, resolved: Resolved, name: str | None, **arguments: Any) -> None:
        assert resolved.planned is not None
        self._resolved = resolved
        parameters = Parameters(activation=resolved.held)
        self._define(Activate(resolved.planned), parameters, name, **arguments)


class LeakyReLU(Activation):
    """x where x >= 0, and slope * x elsewhere."""

    def __init__(self, slope: float = 0.01, *, name: str | None = None) -> None:
        slope = real(slope, "LeakyReLU: slope")
        self._adopt(Resolved(_NAMED["leaky_relu"]._replace(slope=slope)), name, slope=slope)


class PReLU(Activation):
    """A leaky ReLU with a slope for each channel, or one for all."""

    def __init__(self, slopes: ArrayLike, *, name: str | None = None) -> None:
        values = per_channel(slopes, "PReLU: slopes")
        planned = specs.Activation(
            "prelu", "prelu", channels=values.size if values.size > 1 else None
        )
        self._adopt(Resolved(planned, UserActivation(slopes=values)), name, slopes=values)


class Clip(Activation):
    """x held within [low, high]. None leaves a side open."""

    def __init__(
        self, low: float | None = None, high: float | None = None, *, name: str | None = None
    ) -> None:
        low = -math.inf if low is None else real(low, "Clip: low")
        high = math.inf if high is None else real(high, "Clip: high")
        if low > high:
            raise GeometryError(f"Clip: low={low} must not exceed high={high}")
        self._adopt(Resolved(specs.Activation("clip", "clip", low, high)), name, low=low, high=high)
