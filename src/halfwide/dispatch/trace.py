"""The record of a call, and collecting such records."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Call:
    """Which kernel a call runs, and why.

    Attributes:
        op: The op's name, such as "mm" or "logprobs".
        route: The route that runs, such as "triton" or "blas".
        why: The reason for that route. It names any tuning table that chose the route or the config.
        refused: For each other route, why it does not run.
        config: The route's tile sizes and the like, or None. It is for reading: its fields may change.
        problem: The shapes, types and GPU that were planned for. Its fields may change too.
        backend: On the `triton` route, the family of kernels, such as "portable" or "sm90". Otherwise None.
        other_backends: For each other backend of the route, why it does not run.
        schedule: For the head, the name of the schedule that fits `max_scratch`, such as "keep all". Otherwise None.
        schedule_why: What that schedule does, and why it was taken.
    """

    op: str
    route: str
    why: str
    refused: Mapping[str, str]
    config: Any
    problem: Any
    backend: str | None = None
    other_backends: Mapping[str, str] = field(default_factory=dict)
    schedule: str | None = None
    schedule_why: str | None = None

    def __str__(self) -> str:
        lines = [f"{self.op}: {self.problem}", f"  route   {self.route}: {self.why}"]
        if self.backend is not None:
            lines.append(f"  backend {self.backend}")
        if self.config is not None:
            lines.append(f"  config  {self.config}")
        if self.schedule is not None:
            lines.append(f"  schedule {self.schedule}: {self.schedule_why}")
        lines += [f"  not     {name}: {reason}" for name, reason in {**self.other_backends, **self.refused}.items()]
        return "\n".join(lines)

    __repr__ = __str__


# The lists of all open `trace` blocks, by their id. Process-wide, so that backward passes are seen too.
open_traces: dict[int, list[Call]] = {}


def record(call: Call) -> None:
    for calls in list(open_traces.values()):
        calls.append(call)


@contextlib.contextmanager
def trace() -> Iterator[list[Call]]:
    """Collect a `Call` for each op that runs within the block, on any thread.

    Yields:
        A list that grows as ops run. Backward passes and compiled code are seen; the replay of a CUDA graph is not.
    """
    calls: list[Call] = []
    open_traces[id(calls)] = calls
    try:
        yield calls
    finally:
        del open_traces[id(calls)]
