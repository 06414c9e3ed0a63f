"""Decode MIOpen's logs and driver commands into problems that rowband can plan and replay."""

from rowband.miopen._conv_problem import ConvProblem
from rowband.miopen._decoding import LogWarning, decode, scan
from rowband.miopen._dry_run import DryRun, plan
from rowband.miopen._lines import MAX_LINE_LENGTH, LogError
from rowband.miopen._problem import Problem, Sizes
from rowband.miopen._replay import Replay, replay
from rowband.miopen._rnn_problem import MAX_SEQUENCE_LENGTH, RnnProblem

__all__ = [
    "MAX_LINE_LENGTH",
    "MAX_SEQUENCE_LENGTH",
    "ConvProblem",
    "DryRun",
    "LogError",
    "LogWarning",
    "Problem",
    "Replay",
    "RnnProblem",
    "Sizes",
    "decode",
    "plan",
    "replay",
    "scan",
]
