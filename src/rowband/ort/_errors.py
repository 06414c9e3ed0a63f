"""ONNX Runtime's errors. Each is also the error that rowband raises for the same cause."""

from rowband.machine.errors import FormatError, GeometryError, RowbandError, UnsupportedError


class Fail(RowbandError):
    """A run was stopped."""


class InvalidArgument(GeometryError):
    """The inputs or the outputs' names do not suit the model."""


class BindingError(InvalidArgument, RuntimeError):
    """For a run with bound arrays, ONNX Runtime raises a plain RuntimeError."""


class NoSuchFile(RowbandError, FileNotFoundError):
    """There is no model at the path."""


class InvalidProtobuf(FormatError):
    """The file is not a sound ONNX model."""


class NotImplemented(UnsupportedError):
    """The model or the request needs something that rowband lacks."""


# Programs name these in `except` clauses. Nothing here raises them.
class InvalidGraph(FormatError):
    pass


class NoModel(RowbandError):
    pass


class EngineError(RowbandError):
    pass


class EPFail(RowbandError):
    pass


class RuntimeException(RowbandError):
    pass
