"""Saving the shapes of a traced run, for `halfwide tune --trace`."""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from halfwide import hardware
from halfwide.dispatch import files
from halfwide.dispatch.arguments import check_kind
from halfwide.dispatch.records import Record
from halfwide.dispatch.trace import Call
from halfwide.embedding import records as embedding
from halfwide.gemm import records as gemm
from halfwide.grouped import records as grouped
from halfwide.head import records as head
from halfwide.moe import records as moe

FORMAT, VERSION = "halfwide-trace", 1


class _Format(NamedTuple):
    to_record: Callable[[Any], Record]
    from_record: Callable[[Record, hardware.Hardware, torch.device], Any]


_FORMATS = {  # by op
    "mm": _Format(gemm.to_record, gemm.from_record),
    "logprobs": _Format(head.to_record, head.from_record),
    "grouped_mm": _Format(grouped.to_record, partial(grouped.from_record, wgrad=False)),
    "grouped_wgrad": _Format(grouped.to_record, partial(grouped.from_record, wgrad=True)),
    "moe": _Format(moe.to_record, moe.from_record),
    "embedding_forward": _Format(embedding.to_record, partial(embedding.from_record, is_update=False)),
    "embedding_update": _Format(embedding.to_record, partial(embedding.from_record, is_update=True)),
}


def save_trace(calls: Iterable[Call], path: str | os.PathLike[str]) -> None:
    """Write each distinct problem among `calls`, the most frequent first. No tensor's values are written.

    The ops of an embedding cache and the gradient of per-sample weights have nothing to tune, and are left out.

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
    counts = Counter((call.op, call.problem) for call in calls if call.op in _FORMATS)
    listed = [
        {"op": op, "count": count, "problem": _FORMATS[op].to_record(problem)}
        for (op, problem), count in counts.most_common()
    ]
    files.write(Path(path), FORMAT, VERSION, {"calls": listed})


def load_problems(path: Path, device: torch.device) -> list[tuple[str, Any]]:
    """Each call's op, and its problem on this device."""
    calls = files.read(path, FORMAT, VERSION).get("calls")
    if not isinstance(calls, list):
        raise ValueError(f'{path} is corrupt: "calls" must be a list')
    problems = []
    for number, call in enumerate(calls, 1):
        try:
            if (op := call["op"]) not in _FORMATS:
                raise ValueError(f"this halfwide has no op {op!r}")
            problems.append((op, _FORMATS[op].from_record(call["problem"], hardware.from_device(device), device)))
        except KeyError as error:
            raise ValueError(f"{path} is corrupt: call {number} lacks {error}") from error
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} is corrupt: call {number}: {error}") from error
    return problems
