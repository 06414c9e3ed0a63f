"""Symbolic sizes, with which work on a graph is done once and then serves other input sizes.

Inside a `Trace`, a `Size` stands in for an integer. Arithmetic on it gives a formula. Any decision
on it is made for the sizes at hand and noted as a guard. Whatever was built under the trace holds
for all sizes that pass its guards: `evaluated` tests them, and gives each formula's value.
Code that knows nothing of this stays right, since asking for the plain number pins that number.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, Generic, TypeAlias, TypeVar, cast

# A polynomial: the coefficient of each product of slots. The empty product is the constant.
Terms: TypeAlias = dict[tuple[int, ...], int]
# The value in each slot: the inputs' sizes, then the formulas in order.
Slots: TypeAlias = Sequence[Any]

_PLAIN = frozenset({int, float, str, bool, type(None)})
_SHORT_ARRAY_BYTES = 64
_MOST_FACTORS = 63  # more sizes of 2 or over have a product that int64 cannot hold
_T = TypeVar("_T")
_active: ContextVar["Trace"] = ContextVar("trace")


class Symbol:
    """Any object that follows from the sizes, such as a table."""

    __slots__ = ("slot",)

    def __init__(self, slot: int) -> None:
        self.slot = slot


def _total(terms: Terms, slots: Slots) -> int:
    total = 0
    for product, coefficient in terms.items():
        for slot in product:
            coefficient *= slots[slot]
        total += coefficient
    return total


def _terms(size: Any) -> Terms:
    return size.terms if type(size) is Size else {(): operator.index(size)}


def _size(terms: Terms) -> Any:
    if 0 in terms.values():
        terms = {product: coefficient for product, coefficient in terms.items() if coefficient}
    return Size(terms) if any(terms) else terms.get((), 0)


def _sum(a: Any, b: Any, sign: int = 1) -> Any:
    if type(b) is int and not b:
        return a
    terms = dict(_terms(a))
    for product, coefficient in _terms(b).items():
        terms[product] = terms.get(product, 0) + sign * coefficient
    return _size(terms)


def _product(a: Any, b: Any) -> Any:
    if type(a) is int:
        a, b = b, a
    if type(b) is int and b == 1:
        return a
    if type(b) is Size and max(map(len, a.terms)) + max(map(len, b.terms)) > _MOST_FACTORS:
        raise OverflowError(f"it is a product of over {_MOST_FACTORS} sizes")
    terms: Terms = {}
    for first, left in _terms(a).items():
        for second, right in _terms(b).items():
            product = tuple(sorted(first + second))
            terms[product] = terms.get(product, 0) + left * right
    return _size(terms)


def _leading(size: Any) -> tuple[tuple[int, ...], int]:
    return max(_terms(size).items(), key=lambda term: (len(term[0]), term[0][::-1]))


def exact_quotient(a: Any, b: Any) -> Any:
    """a / b, if that is whole at every size; otherwise None."""
    quotient, (factors, divisor) = 0, _leading(b)
    while type(a) is Size or a:
        product, coefficient = _leading(a)
        rest = list(product)
        for slot in factors:
            if slot not in rest:
                return None
            rest.remove(slot)
        if coefficient % divisor:
            return None
        term = _size({tuple(rest): coefficient // divisor})
        quotient, a = quotient + term, a - term * b
    return quotient


def _floor_quotient(a: Any, b: Any) -> Any:
    if type(b) is Size:
        exact = exact_quotient(a, b) if b else None
        return derived(operator.floordiv, a, b) if exact is None else exact
    if b == 1:
        return a
    if b < 0:
        return _floor_quotient(-a, -b)
    parts = {product: divmod(coefficient, b) for product, coefficient in _terms(a).items()}
    whole, rest = (_size({product: pair[i] for product, pair in parts.items()}) for i in range(2))
    return whole + derived(operator.floordiv, rest, b)


def _operator(function: Callable[[Any, Any], Any], plain: Any, swapped: bool = False) -> Any:
    """With anything but an integer, the size is pinned and `plain` is used."""

    def method(size: "Size", other: Any) -> Any:
        if type(other) is Size or type(other) is int:
            return function(other, size) if swapped else function(size, other)
        if hasattr(other, "denominator") and hasattr(other, "__index__"):
            return method(size, operator.index(other))
        return plain(other, int(size)) if swapped else plain(int(size), other)

    return method


def _operators(function: Callable[[Any, Any], Any], plain: Any) -> tuple[Any, Any]:
    return _operator(function, plain), _operator(function, plain, True)


class Size:
    """An integer that follows from the inputs' sizes. To the type checker it is an `int`."""

    __slots__ = ("terms",)

    def __init__(self, terms: Terms) -> None:
        self.terms = terms

    __add__, __radd__ = _operators(_sum, operator.add)
    __sub__, __rsub__ = _operators(lambda a, b: _sum(a, b, -1), operator.sub)
    __mul__, __rmul__ = _operators(_product, operator.mul)
    __floordiv__, __rfloordiv__ = _operators(_floor_quotient, operator.floordiv)
    __mod__, __rmod__ = _operators(lambda a, b: a - a // b * b, operator.mod)
    __truediv__, __rtruediv__ = _operators(lambda a, b: int(a) / int(b), operator.truediv)
    __lt__ = _operator(lambda a, b: _is_less(a, b), operator.lt)
    __gt__ = _operator(lambda a, b: not _is_less(a, b + 1), operator.gt)
    __le__ = _operator(lambda a, b: _is_less(a, b + 1), operator.le)
    __ge__ = _operator(lambda a, b: not _is_less(a, b), operator.ge)

    def __eq__(self, other: object) -> bool:
        if type(other) is int:
            return _active.get().equals(self, other)
        if type(other) is Size:
            return self.terms == other.terms or not (self - other)
        return hasattr(other, "__float__") and not (self - other)

    def __ne__(self, other: object) -> bool:
        return not self.__eq__(other)

    def __neg__(self) -> Any:
        return _product(self, -1)

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return not _active.get().equals(self, 0)

    def __index__(self) -> int:
        number: int = pinned(self)
        return number

    def __float__(self) -> float:
        return float(int(self))

    def __hash__(self) -> int:
        return hash(int(self))

    def __format__(self, form: str) -> str:
        return format(example(self), form)

    def __repr__(self) -> str:
        return str(example(self)) if _active.get(None) else f"Size({self.terms})"


def _is_less(a: Any, b: Any) -> bool:
    if type(b) is Size:
        a, b = a - b, 0
    return _active.get().is_less(a, b) if type(a) is Size else bool(a < b)


class _Guard:
    """What has been relied on about the number in one slot."""

    def __init__(self) -> None:
        self.least: float = -math.inf
        self.most: float = math.inf
        self.excluded: set[int] = set()


class Formula:
    """An instruction of a tape, which fills one slot: a function, or else a polynomial."""

    def __init__(self, function: Callable[..., Any] | None, arguments: Any) -> None:
        self._function, self._arguments = function, arguments
        self.guard: _Guard | None = None

    def at(self, slots: Slots) -> Any:
        if self._function is None:
            return _total(self._arguments, slots)
        return self._function(*[resolved(each, slots) for each in self._arguments])


def evaluated(tape: list[Formula], given: Slots) -> list[Any] | None:
    """All the slots, from as many as the trace began with; None if a guard fails.

    A formula is reached only once the guards that came before it have passed.
    """
    slots = list(given)
    for formula in tape:
        value, guard = formula.at(slots), formula.guard
        if guard and (not guard.least <= value <= guard.most or value in guard.excluded):
            return None
        slots.append(value)
    return slots


class Traces(Generic[_T]):
    """What was built under the last few traces. Any number of threads may use it at once."""

    def __init__(self, most: int) -> None:
        self._most = most
        self.kept: list[tuple[object, list[Formula], _T]] = []

    def find(
        self, key: object, given: Slots, build: Callable[[], tuple[_T, "Trace"]]
    ) -> tuple[_T, list[Any]]:
        """From a trace with that key whose guards allow these sizes, or else from a new one."""
        for entry in self.kept:
            if entry[0] == key and (slots := evaluated(entry[1], given)) is not None:
                break
        else:
            built, trace = build()
            entry, slots = (key, trace.tape, built), trace.slots
        if not self.kept or self.kept[0] is not entry:
            self.kept = [entry, *[each for each in self.kept if each is not entry]][: self._most]
        return entry[2], slots


class Trace:
    """A context in which sizes can be used. It may go on from the slots of an earlier trace."""

    def __init__(self, given: Slots) -> None:
        self.slots = list(given)
        self.tape: list[Formula] = []  # for the slots after those
        self.batch = 1  # the size of the model's batch, which may be symbolic
        self.has_volumes = False  # whether tensors of five axes had better be seen as those
        self.is_flat = False  # whether its images had better lie side by side, as rows of products
        self.operands: list[Sequence[int]] = [()] * len(given)  # the slots that each one reads
        self._known: dict[object, int] = {}
        # By the size's id, since its hash would pin it. The entry keeps the size alive.
        self._guarded: dict[int, tuple[_Guard, int, int, Size]] = {}

    def __enter__(self) -> "Trace":
        self._token = _active.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _active.reset(self._token)

    def add(self, key: object, function: Callable[..., Any] | None, arguments: Any) -> int:
        """A slot for a function of some arguments or, without one, for a polynomial's terms."""
        if key not in self._known:
            formula = Formula(function, arguments)
            self.slots.append(formula.at(self.slots))
            self.tape.append(formula)
            self.operands.append(slots_in(Size(arguments) if function is None else arguments))
            self._known[key] = len(self.slots) - 1
        return self._known[key]

    def slot(self, size: Any) -> int:
        """Of an integer, symbolic or not."""
        terms = _terms(size)
        return self.add(frozenset(terms.items()), None, terms)

    def _guard(self, size: Size) -> tuple[_Guard, int, int, Size]:
        """The guard and the value of the part that varies, and the constant part."""
        constant = size.terms.get((), 0)
        slot = self.slot(size - constant)
        formula = self.tape[slot - len(self.slots)]
        guard = formula.guard = formula.guard or _Guard()
        found = self._guarded[id(size)] = guard, self.slots[slot], constant, size
        return found

    def settled(self, size: Any) -> Any:
        """Its number, if the guards leave it only that."""
        for slot in slots_in(size):
            guard = self._guard(size_in(slot))[0]
            if guard.least != guard.most:
                return size
        return resolved(size, self.slots)

    def is_less(self, size: Size, number: int) -> bool:
        guard, value, constant, _ = self._guarded.get(id(size)) or self._guard(size)
        bound = number - constant
        if value < bound:
            guard.most = min(guard.most, bound - 1)
        else:
            guard.least = max(guard.least, bound)
        return value < bound

    def equals(self, size: Size, number: int) -> bool:
        guard, value, constant, _ = self._guarded.get(id(size)) or self._guard(size)
        if value != number - constant:
            guard.excluded.add(number - constant)
            return False
        guard.least = guard.most = value
        return True


def active_trace() -> Trace:
    return _active.get()


def size_in(slot: int) -> Any:
    return Size({(slot,): 1})


def _parts(structure: Any) -> Iterable[Any]:
    if isinstance(structure, tuple | list):
        return structure
    return vars(structure).values() if hasattr(structure, "__dataclass_fields__") else ()


def slots_in(structure: Any) -> list[int]:
    """Those that a structure of tuples, lists and dataclasses depends on."""
    if type(structure) is Size:
        return [slot for product in structure.terms for slot in product]
    if type(structure) is Symbol:
        return [structure.slot]
    if type(structure) in _PLAIN:
        return []
    parts = _parts(structure)
    return [slot for part in parts if type(part) not in _PLAIN for slot in slots_in(part)]


def resolved(structure: _T, slots: Slots) -> _T:
    """A structure of tuples, lists and dataclasses, with each size and symbol given its value."""
    given: Any = structure
    kind = type(given)
    if kind is Size:
        given = _total(given.terms, slots)
    elif kind is Symbol:
        given = slots[given.slot]
    elif isinstance(given, tuple | list):
        parts = [part if type(part) is int else resolved(part, slots) for part in given]
        given = parts if kind is list else tuple.__new__(kind, parts)
    elif hasattr(kind, "__dataclass_fields__"):
        given = kind(*resolved(list(vars(given).values()), slots))
    return given  # type: ignore[no-any-return]


def example(structure: _T) -> _T:
    """The value at hand, with no guard: only for what cannot change a result, such as a message."""
    return resolved(structure, _active.get().slots) if slots_in(structure) else structure


def _identity(part: Any) -> object:
    """Equal for equal arguments, so that a formula that a network repeats takes one slot."""
    if type(part) is Size:
        return frozenset(part.terms.items())
    if type(part) is Symbol:
        return Symbol, part.slot
    if type(part) in _PLAIN:
        return part if type(part) is int else repr(part)
    if parts := _parts(part):
        return type(part), *map(_identity, parts)
    if hasattr(part, "tobytes") and part.nbytes <= _SHORT_ARRAY_BYTES:
        return part.dtype, part.shape, part.tobytes()
    return (id(part),)


def derived(function: Callable[..., _T], *arguments: Any) -> _T:
    """A function's result, found anew for each size if the arguments vary. An integer comes as a
    `Size`, and anything else as a `Symbol`."""
    if not slots_in(arguments):
        return function(*arguments)
    trace, key = _active.get(), (function, *map(_identity, arguments))
    slot = trace.add(key, function, arguments)
    return cast(_T, size_in(slot) if type(trace.slots[slot]) is int else Symbol(slot))


def items(sequence: Any, count: int) -> list[Any]:
    """Of a derived tuple."""
    return [derived(operator.getitem, sequence, place) for place in range(count)]


def least(*sizes: int) -> int:
    """`min` with no guard on which it is."""
    return cast(int, derived(min, *sizes))


def greatest(*sizes: int) -> int:
    return cast(int, derived(max, *sizes))


def pinned(value: Any, same: Callable[[Any, Any], Any] = operator.eq) -> Any:
    """The value at hand, guarded so that the trace holds only where it is the same."""
    now = example(value)
    if type(value) is Size:
        bool(value - now)
    elif now is not value:
        bool(derived(lambda later: int(same(later, now)), value) - 1)
    return now


def always_equal(a: Any, b: Any) -> bool:
    """At every size. It needs no guard."""
    return type(difference := a - b) is not Size and not difference


def table_bytes(slots: Slots) -> int:
    """Of the tables and constants that were made for a size. Views count as their owner, once."""
    owners = {}
    for each in slots:
        if type(each) is not int:
            base = getattr(each, "base", None)
            owners[id(each if base is None else base)] = each if base is None else base
    return sum([getattr(each, "nbytes", 0) for each in owners.values()])
