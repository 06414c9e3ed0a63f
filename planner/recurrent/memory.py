"""Where a recurrent pass keeps everything. All figures count floats, and the engine follows them.

Hidden units are padded to whole vectors. A row of gate sums is ordered [unit vector][gate][lane],
so a run of units has all its gates side by side.
"""

from typing import NamedTuple

from rowband.machine.isa import Isa
from rowband.planner.geometry import ceil_div, round_up
from rowband.planner.kernels.specs import MOST_ROUNDED_TERMS
from rowband.planner.recurrent.geometry import Batch, Recurrence

LINE_FLOATS = 16
CHUNK_VECTORS = 12  # of recurrent sums, between a product and its gates
GRADIENT_BLOCK = 256  # rows, and columns, in one block of a weight gradient's product

# Vectors that the backward pass needs for each unit vector of each row.
_SAVED_VECTORS = {"lstm": 6, "gru": 4}


def pitch(floats: int) -> int:
    """An odd number of cache lines, so that the rows of a tile fall in different cache sets."""
    return (ceil_div(floats, LINE_FLOATS) | 1) * LINE_FLOATS


def packed_floats(depth: int, columns: int, isa: Isa) -> int:
    """Of a matrix stored in panels, each one register tile wide."""
    width = isa.registers // 8 * isa.lanes
    return ceil_div(columns, width) * pitch(depth * width)


def rounded_pitch(depth: int) -> int:
    """Of rows in 16-bit integers, each after its scale and a flag."""
    return pitch(2 + round_up(depth, 16) // 2)


def rounds(depth: int, columns: int, isa: Isa) -> bool:
    """Whether a fast pass has this matrix in 16-bit integers. No batch may change that."""
    return isa.integer_share < 1 and 32 <= depth <= MOST_ROUNDED_TERMS and columns >= 64


class Split(NamedTuple):
    """Slice s of a batch is its samples s, s + slices, ..., in order of falling length."""

    slices: int
    band_rows: int  # rows whose inputs are multiplied together
    teams: int = 1  # each takes one direction of one slice at a time
    band_team: int = 1  # threads that share a band's input product, by hidden units
    step_team: int = 1  # threads that share each step, by hidden units
    span_steps: int = 0  # that pass through all the layers of a stack together; 0 for every step

    @property
    def threads(self) -> int:
        return max(self.teams, self.band_team, self.step_team)


class Pitches(NamedTuple):
    """The distance between rows, and where the parts of a compound row start."""

    inputs: int  # a layer's input
    sums: int
    state: int
    rounded: int
    record: int  # in the reserve: the saved gates, the previous state, the unprojected output
    record_previous: int
    record_unprojected: int
    gradient: int  # of the input sums, of the recurrent sums, of the projected state
    gradient_recurrent: int
    gradient_state: int


class Offsets(NamedTuple):
    # In a team's memory.
    state: int
    next_state: int
    cells: int
    between: int  # what the first phase of a step hands to the second
    band_inputs: int
    band_sums: int
    rounded: int  # the rows of one product, in a fast pass
    chunks: int
    chunk_floats: int  # for each thread of a team
    team_floats: int
    # In the workspace, which starts with the teams' memory.
    sequences: int  # two spans that layers hand on, or one, or none
    sequence_floats: int
    blocks: int
    block_floats: int  # for each thread of a weight gradient
    workspace_floats: int
    # In the reserve, which starts with each layer's input.
    records: int
    reserve_floats: int
    gradient_floats: int


def pitches(net: Recurrence, lanes: int) -> Pitches:
    units, state = round_up(net.hidden_size, lanes), round_up(net.state_size, lanes)
    sums, saved = net.gates * units, _SAVED_VECTORS.get(net.cell, 1) * units
    projected = net.proj_size > 0
    recurrent = sums if net.cell == "gru" else 0
    return Pitches(
        pitch(max(net.input_size, net.output_size)),
        pitch(sums),
        pitch(max(units, state)),
        rounded_pitch(max(net.input_size, net.output_size, units)),
        pitch(saved + state + projected * units),
        saved,
        saved + state,
        pitch(recurrent + sums + projected * state),
        recurrent,
        recurrent + sums,
    )


def offsets(
    net: Recurrence, batch: Batch, split: Split, isa: Isa, training: bool, fast: bool
) -> Offsets:
    rows = pitches(net, isa.lanes)
    samples = ceil_div(batch.samples, split.slices)
    state = samples * rows.state
    band_sums = 4 * state + split.band_rows * rows.inputs
    rounded = band_sums + split.band_rows * rows.sums
    chunks = rounded + fast * split.band_rows * rows.rounded
    chunk = round_up(samples * CHUNK_VECTORS * isa.lanes, LINE_FLOATS) + LINE_FLOATS
    team = chunks + split.step_team * chunk
    sequence = min(batch.rows, (split.span_steps or batch.steps) * batch.samples) * rows.inputs
    blocks = split.teams * team + (2 if training else min(net.num_layers - 1, 2)) * sequence
    block = training * packed_floats(GRADIENT_BLOCK, GRADIENT_BLOCK + isa.lanes, isa)
    compound_rows = training * net.num_layers * net.directions * batch.rows
    records = training * net.num_layers * sequence
    return Offsets(
        state=0,
        next_state=state,
        cells=2 * state,
        between=3 * state,
        band_inputs=4 * state,
        band_sums=band_sums,
        rounded=rounded,
        chunks=chunks,
        chunk_floats=chunk,
        team_floats=team,
        sequences=split.teams * team,
        sequence_floats=sequence,
        blocks=blocks,
        block_floats=block,
        workspace_floats=blocks + split.threads * block,
        records=records,
        reserve_floats=records + compound_rows * rows.record,
        gradient_floats=compound_rows * rows.gradient,
    )


def _matrices(net: Recurrence, layer: int, isa: Isa) -> list[tuple[int, int]]:
    sums = net.gates * round_up(net.hidden_size, isa.lanes)
    matrices = [(net.state_size, sums)]
    if layer or not net.skip_input:
        matrices.append((net.layer_input_size(layer), sums))
    return [*matrices, (net.hidden_size, net.proj_size)] if net.proj_size else matrices


def has_rounded_matrices(net: Recurrence, isa: Isa) -> bool:
    layers = range(min(net.num_layers, 2))
    return any(rounds(*matrix, isa) for layer in layers for matrix in _matrices(net, layer, isa))


def weight_floats(net: Recurrence, isa: Isa, training: bool, fast: bool = False) -> int:
    """Of the reordered weights. Training also needs each matrix transposed, and a fast pass has
    them in 16-bit integers beside float32."""

    def layer(index: int) -> int:
        matrices = _matrices(net, index, isa)
        if training:
            matrices += [(columns, depth) for depth, columns in matrices]
        if fast:
            matrices += [(2 + depth // 2, n) for depth, n in matrices if rounds(depth, n, isa)]
        biases = 3 * net.gates * round_up(net.hidden_size, isa.lanes)
        return sum(packed_floats(*matrix, isa) for matrix in matrices) + biases

    return net.directions * (layer(0) + (net.num_layers - 1) * layer(1))
