"""From the API block of a recurrent call to its problem."""

import math
import re
from dataclasses import replace
from typing import Any

from rowband.machine.errors import FormatError
from rowband.miopen._data_types import DataTypes
from rowband.miopen._problem import DATA_TYPES, Sizes
from rowband.miopen._records import Block
from rowband.miopen._rnn_problem import (
    CELLS,
    MAX_SEQUENCE_LENGTH,
    RNN_DATA_TYPES,
    RnnProblem,
    batch_fields,
    sample_fields,
    skip_contradictions,
)
from rowband.miopen._values import (
    LARGEST_INT,
    Tensor,
    byte_count,
    choice,
    number,
    numbers,
    required,
    shown,
    tensor,
)

RNN_CALLS = {
    "miopenRNNForwardTraining": "fwd",
    "miopenRNNForwardInference": "fwd",
    "miopenRNNBackwardData": "bwd_data",
    "miopenRNNBackwardWeights": "bwd_weights",
    "miopenRNNForward": "fwd",
    "miopenRNNBackwardSeqData": "bwd_data",
    "miopenRNNBackwardWeightsSeqTensor": "bwd_weights",
}
_HIDDEN_STATES = ("hxDesc", "hyDesc", "dhyDesc", "dhxDesc", "hDesc")
_CELL_STATES = ("cxDesc", "cyDesc", "dcyDesc", "dcxDesc", "cDesc")
_SEQUENCE_PART = re.compile(r"\b(lens|layout|sequence_len)[{\[]([^{}\[\]]*+)[}\]]")
_SWITCH = (False, True)


def _descriptor(text: str) -> tuple[dict[str, Any], list[str]]:
    """The fields that rnnDesc gives, and what contradicts itself in it."""
    values = text.replace(",", " ").split()
    if len(values) not in (9, 10):
        raise FormatError(f"rnnDesc is {shown(text)}: {len(values)} fields, not 9 or 10")
    mode = choice(values[4], "rnnDesc's mode", tuple(CELLS))
    layers = number(values[1], "rnnDesc's layer count")
    fields = {
        "hidden_size": number(values[0], "rnnDesc's hidden size"),
        "num_layers": layers,
        "mode": mode,
        "bidirectional": choice(values[5], "rnnDesc's direction", _SWITCH),
        "algorithm": number(values[6], "rnnDesc's algorithm", 0, 2),
        "skip_input": choice(values[7], "rnnDesc's input mode", _SWITCH),
        "bias": choice(values[8], "rnnDesc's bias mode", _SWITCH),
        # Dropout came with the tenth field, and acts only between layers.
        "dropout": None if len(values) == 10 and layers > 1 else 0.0,
    }
    cell = numbers(" ".join(values[2:4]), "rnnDesc", 0)
    if cell == CELLS[mode]:
        return fields, []
    return fields, [
        f"rnnDesc has {cell[0]} gates and workspace scale {cell[1]}, but {mode} has "
        f"{CELLS[mode].gates} and {CELLS[mode].workspace_scale}"
    ]


def _sequence(text: str) -> dict[str, Any]:
    """The fields that the sequence API's xDesc gives."""
    parts = {name: numbers(each, "xDesc", 0) for name, each in _SEQUENCE_PART.findall(text)}
    if len(parts.get("lens", ())) != 3 or 0 in parts["lens"]:
        raise FormatError(f"xDesc is {shown(text)}, without lens{{batch, steps, vector size}}")
    if "sequence_len" in text and "sequence_len" not in parts:
        raise FormatError("xDesc ends inside its sequence_len")
    batch, steps, input_size = parts["lens"]
    number(str(steps), "xDesc's sequence length", 1, MAX_SEQUENCE_LENGTH)
    layout = 3 if parts.get("layout", ())[:1] == (0,) else 1 + ("padded_seq_layout" in text)
    return {
        **sample_fields(parts.get("sequence_len") or (steps,), batch, steps),
        "seq_len": steps,
        "input_size": input_size,
        "io_layout": layout,
        "padded": layout > 1,
    }


def _with_input_size(problem: RnnProblem, weights: Tensor) -> tuple[RnnProblem, list[str]]:
    """`problem` comes with an input size of 0, so its w_desc counts all the other rows."""
    other_rows, columns = problem.w_desc
    logged = f"{weights.name} is {list(weights.lengths[:8])}"
    # PyTorch passes its flat buffer, {count, 1, 1}, so only the product counts.
    rows, remainder = divmod(math.prod(weights.lengths[:8]), columns)
    spare = rows - other_rows
    if problem.skip_input:
        # Releases up to 1.3 have one bias row fewer, or none.
        fits = not remainder and spare in (0, -problem.bias, -2 * problem.num_layers * problem.bias)
        found = [] if fits else [f"{logged}, but rnnDesc gives {[other_rows, columns]}"]
        return replace(problem, input_size=problem.hidden_size), found
    if remainder or not 0 < spare <= LARGEST_INT:
        raise FormatError(
            f"{logged}, which contradicts rnnDesc: that needs {columns} columns, and {other_rows} "
            "rows plus the input size"
        )
    matrix = len(weights.lengths) == 2 and min(weights.lengths) > 1
    odd = matrix and weights.lengths[1] != columns
    found = [f"{logged}, but rnnDesc gives {columns} columns"] if odd else []
    return replace(problem, input_size=spare), found


def _states(block: Block, mode: str) -> list[Tensor]:
    # The other cells never read the cell state, so callers pass anything for it.
    names = _HIDDEN_STATES + (_CELL_STATES if mode == "lstm" else ())
    states = (tensor(name, block.arguments[name]) for name in names if name in block.arguments)
    return [state for state in states if state.lengths]


def _with_batch(problem: RnnProblem, states: list[Tensor]) -> tuple[RnnProblem, list[str]]:
    batches = (state.lengths[1] for state in states if len(state.lengths) > 2)
    batch = problem.max_batch or next(batches, None)
    if batch is not None:
        number(str(batch), "the states' batch size")
    expected = (problem.num_layers * problem.directions, batch, problem.hidden_size)
    found = [
        f"{name} is {list(lengths[:8])}, but {problem.num_layers} layers, {problem.directions} "
        f"direction{'s' * problem.bidirectional}, batch {batch or '?'} and hidden size "
        f"{problem.hidden_size} need [{', '.join(str(n or '?') for n in expected)}]"
        for name, lengths, _ in states
        if lengths[:3] != expected or set(lengths[3:]) - {1}  # PyTorch pads with ones
    ]
    return replace(problem, max_batch=batch), found


def _readings(problem: RnnProblem, dtypes: list[str]) -> tuple[str, dict[str, int]]:
    """The best evidence in the byte counts, and the batch rows it gives for each data type."""
    _, workspace, reserve = problem.logged_bytes
    assert workspace is not None
    least = problem.max_batch or 1
    most = (problem.max_batch or LARGEST_INT) * problem.seq_len
    both, by_reserve, by_workspace = {}, {}, {}
    for dtype in dtypes:
        for dropout in (True, False) if problem.dropout is None else (False,):
            row_workspace, row_reserve = problem._row_bytes(DATA_TYPES[dtype].size_bytes, dropout)
            rows, scratch = divmod(workspace, row_workspace)
            if not scratch and least <= rows <= most:
                by_workspace[dtype] = rows
                # Before MIOpen 2.2 every reserve was twice the workspace.
                if reserve in (rows * row_reserve, 2 * workspace):
                    both[dtype] = rows
            # From ROCm 6.2 the workspace also holds scratch, and is only a bound.
            reserved, remainder = divmod(reserve or 0, row_reserve)
            if not remainder and least <= reserved <= min(rows, most):
                by_reserve[dtype] = reserved
    if by_reserve and not both:
        return "reserve", by_reserve
    return "workspace", both or by_workspace


def _with_rows(problem: RnnProblem) -> tuple[RnnProblem, list[str]]:
    """Recover the total batch rows, and with them perhaps the data type, from the byte counts."""
    workspace = problem.logged_bytes.workspace
    if workspace is None:
        return problem, []
    dtypes = [problem.dtype] if problem.dtype else ["float32", "float16"]
    least = problem._row_bytes(DATA_TYPES[dtypes[-1]].size_bytes, False)[0]
    least *= problem.max_batch or 1
    if workspace < least:
        return problem, [f"the workspace has {workspace} bytes, but one step needs {least}"]
    evidence, readings = _readings(problem, dtypes)
    if len(readings) == 1:
        ((dtype, rows),) = readings.items()
        either = " (or bfloat16)" * (dtype == "float16" and not problem.dtype)
        remark = f"{rows} batch rows in {dtype}{either} follow from the {evidence} bytes"
        problem = replace(problem, dtype=dtype, total_rows=rows)
    elif readings:
        options = " or ".join(f"{rows} in {dtype}" for dtype, rows in readings.items())
        remark = f"the {evidence} bytes do not tell the batch rows: they fit {options}"
    else:
        remark = "the workspace bytes fit no number of batch rows; the caller may have passed more"
    return replace(problem, remarks=(*problem.remarks, remark)), []


def _with_certain_batches(problem: RnnProblem) -> RnnProblem:
    batch, steps = problem.max_batch, problem.seq_len
    if batch and (steps == 1 or problem.total_rows == batch * steps):
        return replace(problem, **batch_fields(((batch, steps),)))
    return problem


def decode_rnn_block(block: Block, types: DataTypes) -> RnnProblem:
    fields, contradictions = _descriptor(required(block, "rnnDesc")[1])
    sequence_api = block.function == "miopenRNNForward" or "Seq" in block.function
    if sequence_api:
        fields |= _sequence(required(block, "xDesc")[1])
        fields["inference"] = choice(block.arguments.get("fwdMode", "0"), "fwdMode", _SWITCH)
    else:
        name, text = required(block, "sequenceLen", "seqLen")
        fields["seq_len"] = number(text, name, 1, MAX_SEQUENCE_LENGTH)
        fields |= {"input_size": 0, "inference": block.function.endswith("Inference")}
    states = _states(block, fields["mode"])
    key = "rnn", fields["hidden_size"], fields["num_layers"], list(CELLS).index(fields["mode"])
    dtype, remarks = types.find(key, *(state.lengths for state in states))
    if dtype not in RNN_DATA_TYPES:
        dtype, remarks = None, ()
    if fields["bias"] and not (block.prefixed or sequence_api or fields["skip_input"]):
        missing = 2 * fields["num_layers"]
        remarks += (f"if the log is from MIOpen 1.2.1, the input size is {missing} larger",)
    counts = ("weightSpaceSize", "workSpaceNumBytes", "reserveSpaceNumBytes")
    problem = RnnProblem(
        **fields,
        dtype=dtype,
        passes=(RNN_CALLS[block.function],),
        line=block.line,
        call=block.function,
        logged_bytes=Sizes(*(byte_count(block, name) for name in counts)),
        remarks=remarks,
    )
    problem, in_states = _with_batch(problem, states)
    contradictions += in_states
    if sequence_api:
        contradictions += skip_contradictions(problem)
    else:
        problem, in_weights = _with_input_size(problem, tensor(*required(block, "wDesc", "dwDesc")))
        problem, in_bytes = _with_rows(problem)
        problem = _with_certain_batches(problem)
        contradictions += in_weights + in_bytes
    return replace(problem, contradictions=tuple(contradictions))
