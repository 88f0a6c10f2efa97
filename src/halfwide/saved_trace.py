"""Saving the shapes of a traced run, for `halfwide tune --trace`."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import torch

from halfwide import hardware
from halfwide.dispatch import files
from halfwide.dispatch.arguments import check_kind
from halfwide.dispatch.trace import Call
from halfwide.gemm import records
from halfwide.gemm.problem import Problem

FORMAT, VERSION = "halfwide-trace", 1


def save_trace(calls: Iterable[Call], path: str | os.PathLike[str]) -> None:
    """Write each distinct problem among `calls`, the most frequent first. No tensor's values are written.

    Calls of ops that have nothing to tune are left out.

    Args:
        calls: The list of a `halfwide.trace` block.
        path: The JSON file to write, for `halfwide tune --trace`.

    Raises:
        TypeError: `calls` holds something other than `halfwide.Call` records.
    """
    check_kind("calls", calls, Iterable, "the list of a halfwide.trace")
    check_kind("path", path, str | os.PathLike, "a string or a path")
    calls = list(calls)
    for call in calls:
        check_kind("each of calls", call, Call, "a halfwide.Call")
    counts = Counter((call.op, call.problem) for call in calls if call.op == "mm")
    listed = [
        {"op": op, "count": count, "problem": records.to_record(problem)}
        for (op, problem), count in counts.most_common()
    ]
    files.write(Path(path), FORMAT, VERSION, {"calls": listed})


def load_problems(path: Path, device: torch.device) -> list[Problem]:
    calls = files.read(path, FORMAT, VERSION).get("calls")
    if not isinstance(calls, list):
        raise ValueError(f'{path} is corrupt: "calls" must be a list')
    problems = []
    for number, call in enumerate(calls, 1):
        try:
            if call["op"] != "mm":
                raise ValueError(f"this halfwide has no op {call['op']!r}")
            problems.append(records.from_record(call["problem"], hardware.from_device(device), device))
        except KeyError as error:
            raise ValueError(f"{path} is corrupt: call {number} lacks {error}") from error
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} is corrupt: call {number}: {error}") from error
    return problems
