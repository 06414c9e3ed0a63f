"""From a log to its problems: decode each record, and count a call once however it is shown."""

import warnings
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

from rowband.machine.errors import FormatError, RowbandError
from rowband.miopen._commands import decode_command
from rowband.miopen._conv_blocks import CONV_CALL, decode_conv_block
from rowband.miopen._data_types import DataTypes
from rowband.miopen._lines import LogError, Source, read_lines
from rowband.miopen._problem import Problem
from rowband.miopen._records import Block, Command, Form, read_records
from rowband.miopen._rnn_blocks import RNN_CALLS, decode_rnn_block

# Streams and processes interleave, so the forms of one call can be this many calls apart.
_RECENT_CALLS = 16

# The loader's warnings or a code fence may come between a typed command and its echo.
_MOST_LINES_BEFORE_ECHO = 3


class LogWarning(UserWarning, RowbandError):
    """`decode` skipped a malformed part of the log, or met a contradiction."""


def _decode_call(block: Block, types: DataTypes) -> Problem:
    if match := CONV_CALL.fullmatch(block.function):
        return decode_conv_block(block, match[1], types)
    return decode_rnn_block(block, types)


def _decode_block(block: Block, types: DataTypes) -> Problem | None:
    if block.function not in RNN_CALLS and not CONV_CALL.fullmatch(block.function):
        types.learn(block)
        return None
    if block.closed:
        return _decode_call(block, types)
    if not block.braced and not block.arguments:
        return None  # a prototype, as in a compiler's message
    # The cut may be inside the last value. That shows in a descriptor, but not in a lone number.
    if block.arguments and "," not in next(reversed(block.arguments.values())):
        block.arguments.popitem()
    try:
        problem = _decode_call(block, types)
        if problem.contradictions:
            raise FormatError(problem.contradictions[0])
    except FormatError as error:
        raise FormatError(f"the block is cut off, and {error}") from None
    remark = f"the block at line {block.line} is cut off, after the arguments that give its shapes"
    return replace(problem, remarks=(remark, *problem.remarks))


@dataclass
class _Call:
    problem: Problem
    forms: set[Form]
    # The same plain line again. It is an echo unless a third follows: then all three are a list.
    twin: Problem | None = None
    listed: bool = False


def _absorb_plain(recent: deque[_Call], command: Command, problem: Problem) -> bool:
    """The driver prints its command once when it is run, and other output follows."""
    if not recent or (last := recent[-1]).problem != problem:
        return False
    if last.forms == {Form.TYPED} and command.gap <= _MOST_LINES_BEFORE_ECHO:
        last.forms.add(Form.PLAIN)
    elif last.forms != {Form.PLAIN} or command.gap:
        return False
    elif last.twin or last.listed:
        calls = filter(None, (last.twin, problem))
        recent.extend(_Call(each, {Form.PLAIN}, listed=True) for each in calls)
    else:
        last.twin = problem
    return True


def _absorb(recent: deque[_Call], command: Command, problem: Problem) -> bool:
    """Whether the command repeats a recent call, and is now accounted for in `recent`."""
    form = command.form
    if form in (Form.TYPED, Form.PLAIN):
        return form is Form.PLAIN and _absorb_plain(recent, command, problem)
    for call in reversed(recent):
        if form in call.forms or call.forms & {Form.TYPED, Form.PLAIN}:
            continue
        if call.forms == {Form.BLOCK}:
            merged = call.problem._with_command(problem)
        elif Form.BLOCK in call.forms:
            merged = call.problem if call.problem._with_command(problem) == call.problem else None
        else:
            merged = call.problem if call.problem == problem else None
        if merged is not None:
            call.problem = merged
            call.forms.add(form)
            return True
    return False


def scan(log: Source) -> Iterator[Problem | LogError]:
    """Each call's problem, and an error (yielded, not raised) for each malformed part.

    The log is read as it is needed, in constant memory. A problem is held back until its echoes
    have had time to come, so errors may overtake it.
    """
    types, recent = DataTypes(), deque[_Call]()
    for record in read_records(read_lines(log)):
        if isinstance(record, LogError):
            yield record
            continue
        try:
            if isinstance(record, Block):
                problem = _decode_block(record, types)
            else:
                problem = decode_command(record)
        except FormatError as error:
            name = record.function if isinstance(record, Block) else record.operation
            yield LogError(record.line, f"{name}: {error}")
            continue
        if problem is None:
            continue
        if isinstance(record, Block):
            recent.append(_Call(problem, {Form.BLOCK}))
        elif not _absorb(recent, record, problem):
            recent.append(_Call(problem, {record.form}))
        while len(recent) > _RECENT_CALLS:
            yield recent.popleft().problem
    yield from (call.problem for call in recent)


def decode(text: Source) -> list[Problem]:
    """One problem for each call in a log, in order. The log is text, bytes or an open file.

    Each malformed part is skipped with a `LogWarning` that gives its line, and each contradiction
    gets one too. `scan` gives the errors as values instead.
    """
    problems = []
    for item in scan(text):
        if isinstance(item, LogError):
            messages = [str(item)]
        else:
            problems.append(item)
            messages = [f"line {item.line}: contradiction: {each}" for each in item.contradictions]
        for message in messages:
            warnings.warn(message, LogWarning, stacklevel=2)
    return sorted(problems, key=lambda problem: problem.line)
