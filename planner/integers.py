"""Arithmetic on plain integers, for the compiled modules. geometry.py has it for symbolic ones."""


def floor_div(a: int, b: int) -> int:
    """Most divisors are 1, and a division takes dozens of cycles."""
    return a if b == 1 else a // b


def ceil_div(a: int, b: int) -> int:
    return -floor_div(-a, b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def gcd(a: int, b: int) -> int:
    while b > 1:
        a, b = b, a % b
    return 1 if b else a


def tile_start(position: int, period: int, phase: int) -> int:
    """Tiles start at phase + k * period."""
    return floor_div(position - phase, period) * period + phase


def tile_end(position: int, period: int, phase: int) -> int:
    return tile_start(position + period - 1, period, phase)
