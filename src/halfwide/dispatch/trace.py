"""The record of a call, and collecting such records."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Call:
    """Which route a call takes, with which config, and why each other route is not taken."""

    op: str
    route: str
    why: str
    refused: Mapping[str, str]
    config: Any
    problem: Any

    def __str__(self) -> str:
        lines = [f"{self.op}: {self.problem}", f"  route   {self.route}: {self.why}"]
        if self.config is not None:
            lines.append(f"  config  {self.config}")
        lines += [f"  not     {route}: {reason}" for route, reason in self.refused.items()]
        return "\n".join(lines)

    __repr__ = __str__


# The lists of all open `trace` blocks, by their id. Process-wide, so that backward passes are seen too.
open_traces: dict[int, list[Call]] = {}


def record(call: Call) -> None:
    for calls in list(open_traces.values()):
        calls.append(call)


@contextlib.contextmanager
def trace() -> Iterator[list[Call]]:
    """Collect a `Call` for each op that runs within the block, on any thread."""
    calls: list[Call] = []
    open_traces[id(calls)] = calls
    try:
        yield calls
    finally:
        del open_traces[id(calls)]
