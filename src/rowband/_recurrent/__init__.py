"""Recurrent layers."""

from rowband._recurrent.cells import GRU, LSTM, RNN
from rowband._recurrent.passes import Reserve

__all__ = ["GRU", "LSTM", "RNN", "Reserve"]
