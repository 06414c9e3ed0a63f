"""The predicted time of a recurrent pass under one split."""

from typing import NamedTuple

from rowband.machine.limits import Machine
from rowband.planner.costs import Costs
from rowband.planner.geometry import ceil_div
from rowband.planner.kernels.prices import overflow
from rowband.planner.recurrent.geometry import Batch, Recurrence
from rowband.planner.recurrent.memory import Split, weight_floats

# Exponential activations for each unit.
_ACTIVATIONS = {"lstm": 5, "gru": 3, "tanh": 1}

# The share of an exchange between threads that their products do not hide.
_UNHIDDEN = 0.15


class LayerSeconds(NamedTuple):
    inputs: float
    steps: float
    backward: float


class Pricing:
    def __init__(
        self,
        net: Recurrence,
        batch: Batch,
        machine: Machine,
        costs: Costs,
        training: bool,
        fast: bool,
    ) -> None:
        self.net, self.batch, self.machine, self.costs = net, batch, machine, costs
        self.training, self.lanes = training, machine.vectors.lanes
        self.units = ceil_div(net.hidden_size, self.lanes)
        # Of a weight that is read, and of the time of its product in float32.
        self.size, self.share = (2, machine.vectors.integer_share) if fast else (4, 1.0)
        self.all_weight_bytes = self.size * weight_floats(net, machine.vectors, training)

    def _byte_seconds(self, cycled_bytes: float, threads: int) -> float:
        """Of weights that come round again after `cycled_bytes`, which the threads share out."""
        l2_miss = overflow(cycled_bytes / threads, 1.3 * self.machine.l2_bytes)
        l3_miss = overflow(cycled_bytes, self.machine.l3_bytes)
        return (
            self.costs.stream_l2_byte * (1 - l2_miss)
            + self.costs.stream_l3_byte * max(l2_miss - l3_miss, 0)
            + self.costs.stream_memory_byte * l3_miss
        )

    def _product(self, rows: float, vectors: float, byte_seconds: float) -> float:
        """Some rows times weights of so many vectors. Their reading hides behind the arithmetic."""
        arithmetic, reading = (
            rows * self.share * self.costs.fma,
            self.size * self.lanes * byte_seconds,
        )
        return vectors * (max(arithmetic, reading) + min(arithmetic, reading) / 4)

    def _meeting(self, team: int, moved_floats: float) -> float:
        if team == 1:
            return 0.0
        moved_bytes = 4 * moved_floats * _UNHIDDEN / team
        return self.costs.barrier + moved_bytes * self.costs.repartition_byte

    def layer(self, index: int, split: Split) -> LayerSeconds:
        net, batch, costs = self.net, self.batch, self.costs
        rounds = ceil_div(net.directions * split.slices, split.teams)
        rows, steps = batch.rows / split.slices, max(batch.steps, 1)
        step_rows = max(rows / steps, 1)
        bands = ceil_div(steps, max(int(split.band_rows / step_rows), 1))
        inputs = net.layer_input_size(index)
        depth = 1 if net.skip_input and not index else inputs

        def share(team: int) -> int:
            return ceil_div(self.units, team)

        cold = self._byte_seconds(self.all_weight_bytes, split.threads)
        input_vectors = net.gates * share(split.band_team) * depth
        handed_over = rows / bands * net.gates * net.hidden_size * (split.step_team == 1)
        band = self._product(rows / bands, input_vectors, cold) + costs.step
        band += self._meeting(split.band_team, handed_over + rows / bands * inputs)
        gathering = rows * ceil_div(inputs, self.lanes) * costs.move_vector

        per_unit = net.gates * net.state_size + net.proj_size
        vectors = share(split.step_team) * per_unit
        warm = self._byte_seconds(self.size * self.lanes * self.units * per_unit, split.step_team)
        gate = _ACTIVATIONS.get(net.cell, 0) * costs.activation_vector
        gate += (1 + net.gates * self.training) * costs.move_vector
        step = self._product(step_rows, vectors, warm) + step_rows * share(split.step_team) * gate
        meeting = self._meeting(split.step_team, step_rows * net.state_size)
        step += (1 + net.two_phases) * (meeting + costs.step / 2)
        first_step = self._product(step_rows, vectors, max(cold - warm, 0)) * (cold > warm)
        spans = ceil_div(steps, split.span_steps or steps)
        resuming = (spans - 1) * (first_step + costs.step + costs.barrier * (split.teams > 1))

        # The input's gradient, and those of both matrices, are whole products that all share.
        products = net.directions * batch.rows * self.units * (2 * net.gates * depth + per_unit)
        backward = rounds * steps * step + 1.15 * products * costs.fma / split.threads
        backward += 3 * net.directions * self._product(1, self.units * net.gates * depth, cold)
        return LayerSeconds(
            rounds * (bands * band + gathering),
            rounds * (steps * step + first_step + resuming),
            backward * self.training,
        )

    def seconds(self, split: Split) -> float:
        if not self.batch.rows:
            return self.costs.call
        layers = sum(self.layer(0, split)) + (self.net.num_layers - 1) * sum(self.layer(1, split))
        return layers + 2 * self.costs.call + self.costs.wake * (split.threads > 1)


def product_threads(rows: int, weight_vectors: int, threads: int, costs: Costs) -> int:
    """For one whole matrix product: as many as each have more work than waking them costs."""
    seconds = weight_vectors * max(rows * costs.fma, 64 * costs.stream_l2_byte)
    return max(min(threads, int(seconds / (2 * (costs.wake + costs.barrier)))), 1)
