"""A recurrent network without its weights, and a batch of sequences without its values."""

from typing import NamedTuple

from rowband.machine.errors import UnsupportedError

GATES = {"tanh": 1, "relu": 1, "identity": 1, "lstm": 4, "gru": 3}


class Recurrence(NamedTuple):
    cell: str  # a key of GATES
    input_size: int
    hidden_size: int
    num_layers: int = 1
    bidirectional: bool = False
    bias: bool = True
    skip_input: bool = False  # the first layer adds its input to every gate, with no matrix
    proj_size: int = 0
    reverse: bool = False  # the only direction runs from the last step to the first
    reset_after: bool = True  # a GRU resets the recurrent product, not the state before it
    peepholes: bool = False
    clip: float | None = None

    @property
    def gates(self) -> int:
        return GATES[self.cell]

    @property
    def directions(self) -> int:
        return 1 + self.bidirectional

    @property
    def state_size(self) -> int:
        return self.proj_size or self.hidden_size

    @property
    def output_size(self) -> int:
        return self.directions * self.state_size

    @property
    def two_phases(self) -> bool:
        """Whether a step has a second product, which needs all the units of the first."""
        return self.proj_size > 0 or not self.reset_after

    def layer_input_size(self, layer: int) -> int:
        return self.output_size if layer else self.input_size

    def weight_shapes(self, layer: int) -> dict[str, tuple[int, ...]]:
        """Of one direction, under torch's names."""
        rows = self.gates * self.hidden_size
        present = {
            "weight_ih": (layer or not self.skip_input) and (rows, self.layer_input_size(layer)),
            "weight_hh": (rows, self.state_size),
            "bias_ih": self.bias and (rows,),
            "bias_hh": self.bias and (rows,),
            "weight_hr": self.proj_size and (self.proj_size, self.hidden_size),
            "weight_peephole": self.peepholes and (3 * self.hidden_size,),
        }
        return {name: shape for name, shape in present.items() if isinstance(shape, tuple)}

    def check_trainable(self) -> None:
        features = {
            "peepholes": self.peepholes,
            "clip": self.clip is not None,
            "reset_after=False (the reset-before GRU)": not self.reset_after,
        }
        if used := [name for name, present in features.items() if present]:
            raise UnsupportedError(f"{' and '.join(used)}: for inference only, not for training")

    def __str__(self) -> str:
        name = self.cell.upper() if self.gates > 1 else f"{self.cell} RNN"
        traits = {
            f"{self.num_layers} layers": self.num_layers > 1,
            "bidirectional": self.bidirectional,
            "reverse": self.reverse,
            f"projected to {self.proj_size}": self.proj_size,
            "skip input": self.skip_input,
            "no bias": not self.bias,
            "reset before": not self.reset_after,
            "peepholes": self.peepholes,
            f"clip {self.clip}": self.clip is not None,
        }
        present = [trait for trait, held in traits.items() if held]
        return ", ".join([f"{name} {self.input_size} to {self.hidden_size}", *present])


class Batch(NamedTuple):
    """A row is one step of one sequence. Padding has no rows."""

    steps: int
    samples: int
    rows: int
