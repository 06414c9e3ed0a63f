"""A recurrent problem, and MIOpen's formulas for its sizes."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeAlias

from rowband.machine.errors import FormatError
from rowband.miopen._problem import DATA_TYPES, Problem, Sizes
from rowband.planner.geometry import ceil_div

MAX_SEQUENCE_LENGTH = 100_000

# (value, repeats) pairs. A short line can ask for a long sequence, and must stay cheap to decode.
Runs: TypeAlias = tuple[tuple[int, int], ...]


class Cell(NamedTuple):
    gates: int
    workspace_scale: int


# In the order of miopenRNNMode_t.
CELLS = {"relu": Cell(1, 1), "tanh": Cell(1, 1), "lstm": Cell(4, 6), "gru": Cell(3, 4)}
RNN_DATA_TYPES = ("float32", "float16", "bfloat16")


def _merged(runs: Iterable[tuple[int, int]]) -> Runs:
    groups = itertools.groupby((run for run in runs if run[1]), key=lambda run: run[0])
    return tuple((value, sum(repeats for _, repeats in group)) for value, group in groups)


def runs_of(values: Sequence[int], length: int) -> Runs:
    """The driver's rule for lists: a long one is cut, and a short one repeats its last value."""
    given = ((value, 1) for value in values[:length])
    return _merged((*given, (values[-1], max(length - len(values), 0))))


def _expanded(runs: Runs) -> list[int]:
    return [value for value, repeats in runs for _ in range(repeats)]


def batch_fields(runs: Runs) -> dict[str, Any]:
    rows = sum(batch * steps for batch, steps in runs)
    return {"batch_runs": runs, "max_batch": runs[0][0], "total_rows": rows}


def sample_fields(lengths: Sequence[int], batch: int, seq_len: int) -> dict[str, Any]:
    """The fields of a problem that gives each sample's length."""
    if len(lengths) > batch or not 0 < max(lengths) <= seq_len:
        raise FormatError(
            f"there are {len(lengths)} sample lengths up to {max(lengths)}; there must be at most "
            f"{batch}, the batch size, and the longest must be from 1 to {seq_len}"
        )
    runs = runs_of(lengths, batch)
    samples = Counter[int]()
    for length, repeats in runs:
        samples[length] += repeats
    steps, active, done = [], batch, 0
    for length in sorted(samples):
        steps.append((active, length - done))
        active, done = active - samples[length], length
    return {
        **batch_fields(_merged((*steps, (0, seq_len - done)))),
        "max_batch": batch,
        "sample_lengths": tuple(_expanded((*runs[:-1], (runs[-1][0], 1)))),
    }


@dataclass(frozen=True, kw_only=True)
class RnnProblem(Problem):
    """A call of a vanilla RNN, an LSTM or a GRU."""

    mode: str
    input_size: int
    hidden_size: int
    num_layers: int
    bidirectional: bool
    bias: bool
    skip_input: bool
    seq_len: int
    max_batch: int | None = None
    total_rows: int | None = None
    batch_runs: Runs | None = None
    inference: bool = False
    algorithm: int = 0
    padded: bool = False
    dropout: float | None = 0.0
    dropout_seed: tuple[int, int] = (0, 0)
    # Only the sequence API has these. The last length holds for all further samples.
    io_layout: int | None = None
    sample_lengths: tuple[int, ...] | None = None

    @property
    def kind(self) -> str:
        return "rnn"

    @property
    def directions(self) -> int:
        return 1 + self.bidirectional

    @property
    def training(self) -> bool:
        """Whether the forward pass keeps a reserve for the backward ones."""
        return not self.inference or self.passes != ("fwd",)

    @property
    def batch_sizes(self) -> list[int] | None:
        """The batch of each step."""
        return None if self.batch_runs is None else _expanded(self.batch_runs)

    @property
    def w_desc(self) -> tuple[int, int]:
        """The lengths of MIOpen's weight descriptor: a size, not the layout in memory."""
        matrices = (self.num_layers - 1) * (self.directions + 1) + 1
        rows = matrices * self.hidden_size + 2 * self.num_layers * self.bias
        columns = self.directions * CELLS[self.mode].gates * self.hidden_size
        return rows + (0 if self.skip_input else self.input_size), columns

    def _row_bytes(self, element_bytes: int, dropout: bool) -> tuple[int, int]:
        """What one batch row adds to the workspace and to the reserve, from MIOpen 2.2 on."""
        width = self.hidden_size * self.directions
        unit, scale = self.num_layers * width * element_bytes, CELLS[self.mode].workspace_scale
        units = 7 if self.mode == "lstm" and self.algorithm == 0 else 2 * scale
        masks = dropout * (self.num_layers - 1) * width * (element_bytes + 1)
        return scale * unit, units * unit + masks

    @property
    def miopen_bytes(self) -> Sizes:
        """The workspace is a lower bound: padded input and ROCm 6.2 or later add scratch to it."""
        if self.dtype is None:
            return Sizes()
        element_bytes = DATA_TYPES[self.dtype].size_bytes
        weights = self.w_desc[0] * self.w_desc[1] * element_bytes
        if self.total_rows is None:
            return Sizes(weights)
        workspace, reserve = self._row_bytes(element_bytes, bool(self.dropout))
        return Sizes(
            weights, workspace * self.total_rows, reserve * self.total_rows * self.training
        )

    def _assumed_batches(self) -> Runs:
        """The most even batch sizes that agree with all that is known."""
        first = self.max_batch or ceil_div(self.total_rows or 1, self.seq_len)
        later = self.seq_len - 1
        batch, larger = divmod((self.total_rows or first * self.seq_len) - first, max(later, 1))
        return _merged(((first, 1), (batch + 1, larger), (batch, later - larger)))

    def completed(self) -> Self:
        batches = {} if self.batch_runs else batch_fields(self._assumed_batches())
        return replace(self, dtype=self.dtype or "float32", dropout=self.dropout or 0.0, **batches)

    def _unknowns(self) -> list[str]:
        unknowns = super()._unknowns()
        if self.batch_runs is None:
            if self.total_rows is None:
                assumed = f"{self.max_batch or 1} at every step is assumed"
            else:
                assumed = f"an even spread of the {self.total_rows} rows is assumed"
            unknowns.append(f"the log does not tell the per-step batch sizes; {assumed}")
        if self.dropout is None:
            unknowns.append("the log does not tell the dropout rate; 0 is assumed")
        return unknowns

    def _with_command(self, command: Problem) -> Problem | None:
        if not isinstance(command, RnnProblem):
            return None
        told = (
            "mode input_size hidden_size num_layers bidirectional bias skip_input seq_len "
            "max_batch passes inference"
        )
        if any(getattr(self, name) not in (None, getattr(command, name)) for name in told.split()):
            return None
        return replace(
            command,
            algorithm=self.algorithm,
            line=self.line,
            call=self.call,
            logged_bytes=self.logged_bytes,
            contradictions=self.contradictions or command.contradictions,
        )

    def _words(self) -> tuple[str, list[tuple[str, object]]]:
        uniform = self.io_layout or len(self.batch_runs or ()) == 1
        flags: list[tuple[str, object]] = [
            ("-n", self.max_batch if uniform else ",".join(map(str, self.batch_sizes or ()))),
            ("-W", self.input_size),
            ("-H", self.hidden_size),
            ("-l", self.num_layers),
            ("-b", int(self.bias)),
            ("-m", self.mode),
            ("-p", int(self.skip_input)),
            ("-r", int(self.bidirectional)),
            ("-k", self.seq_len),
        ]
        # Older drivers lack some of the other flags, so they are written only when needed.
        if self.io_layout:
            flags += [("-K", ",".join(map(str, self.sample_lengths or ()))), ("-I", self.io_layout)]
        elif self.padded:
            flags.append(("-q", 1))
        if self.algorithm:
            flags.append(("-a", self.algorithm))
        if self.inference:
            flags.append(("-c", 1))
        if self.dropout:
            low, high = self.dropout_seed
            flags += [("-U", 1), ("-P", self.dropout), ("-L", low), ("-M", high)]
        return "rnn_seq" if self.io_layout else "rnn", flags

    def _fields(self) -> dict[str, Any]:
        names = (
            "mode input_size hidden_size num_layers seq_len max_batch batch_sizes total_rows "
            "bidirectional bias skip_input training algorithm padded dropout io_layout"
        )
        return {
            **{name: getattr(self, name) for name in names.split()},
            "sample_lengths": self.sample_lengths and list(self.sample_lengths),
            "w_desc": list(self.w_desc),
        }

    def __str__(self) -> str:
        parts = [
            f"{'bidirectional ' * self.bidirectional}{self.mode} "
            f"{self.input_size}->{self.hidden_size}",
            f"{self.num_layers} layer{'s' * (self.num_layers > 1)}",
            f"{self.seq_len} step{'s' * (self.seq_len > 1)}",
            f"batch {self.max_batch or '?'}",
        ]
        if self.total_rows not in (None, self.seq_len * (self.max_batch or 0)):
            parts.append(f"{self.total_rows} rows")
        options = {
            "bias": self.bias,
            "skip input": self.skip_input,
            "inference": self.inference,
            "padded": self.padded,
            f"dropout {self.dropout}": self.dropout,
        }
        return ", ".join([*parts, *(name for name, used in options.items() if used)])


def skip_contradictions(problem: RnnProblem) -> tuple[str, ...]:
    if not problem.skip_input or problem.input_size == problem.hidden_size:
        return ()
    sizes = f"{problem.input_size} and {problem.hidden_size}"
    return (f"skip input needs equal input and hidden sizes, but they are {sizes}",)
