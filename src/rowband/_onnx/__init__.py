"""ONNX models.

A file is read into plain nodes (`reading`, `flattening`, `converting`). For each set of input
shapes the nodes are interpreted into a graph of a few primitives, with constants folded
(`specialising`, `interpreting`, `ops_*`, `fusing`). Primitives go on bands where they can
(`banding`, `pipelines`) and the rest run on whole arrays (`wholes`). These parts are planned and
run in order (`parting`, `plan`, `program`).
"""

from rowband._model import Model
from rowband.machine.documents import FilePath
from rowband.machine.errors import RowbandError


def load(source: FilePath | bytes) -> Model:
    """Read an ONNX model from a path or from bytes. It takes any input size that its graph allows.

    Whatever is unsupported is listed in one UnsupportedError. A damaged file is a FormatError.
    """
    from rowband._onnx.converting import convert
    from rowband._onnx.interpreting import simplified
    from rowband._onnx.model import LoadedModel
    from rowband._onnx.reading import File

    file = File(source)
    try:
        return LoadedModel(simplified(convert(file)))
    except RowbandError as error:
        if file.path is not None and not str(error).startswith(file.label):
            error.args = (f"{file.label}: {error}",)
        raise
