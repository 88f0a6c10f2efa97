"""How figures are written."""

import math
from collections.abc import Iterable


def time(microseconds: float) -> str:
    value, unit = (microseconds, "us") if microseconds < 999.5 else (microseconds / 1000, "ms")
    return f"{value:.{2 if value < 9.995 else 1 if value < 99.95 else 0}f} {unit}"


def size(count: float) -> str:
    if count < 2**19:
        return f"{count:.0f} bytes"
    return f"{count / 2**20:.0f} MiB" if count < 10 * 2**30 else f"{count / 2**30:.1f} GiB"


def gib(count: float) -> str:
    return f"{count / 2**30:.1f} GiB"


def count(number: int) -> str:
    return f"{number / 1e6:g}M" if number >= 10**6 else f"{number / 1e3:g}k"


def shape(sides: Iterable[int]) -> str:
    return " x ".join(map(str, sides))


def error(value: float) -> str:
    return f"{value:.1e}".replace("e-0", "e-") if 0 < value < 0.01 else f"{value:.2g}"


def percent(share: float) -> str:
    return f"{share:.2%}"


def ratio(value: float, bar: float = 1) -> str:
    """A value under `bar`, or under 1, never reads as if it had reached it."""
    if any(value < mark <= round(value, 2) for mark in (bar, 1)):
        return f"{math.floor(value * 1000) / 1000:.3f}x"
    return f"{value:.{2 if value < 9.995 else 1 if value < 99.95 else 0}f}x"


def speedup(value: float, bar: float = 1) -> str:
    """A loss is bold."""
    return f"**{ratio(value, bar)}**" if value < 1 else ratio(value)


def span(values: Iterable[float], bar: float = 1) -> str:
    values = list(values)
    return " to ".join(dict.fromkeys([ratio(min(values), bar), ratio(max(values), bar)]))


def type_name(dtype: object) -> str:
    return str(dtype).replace("torch.bfloat", "BF").replace("torch.float", "FP")
