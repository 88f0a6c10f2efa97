"""A problem as it is stored: its key in a tuning table, and its record in a saved trace. Both are file formats."""

import collections

import torch

from halfwide.dispatch.records import Record, read_dtype, read_flag, read_size, type_name
from halfwide.embedding import layout
from halfwide.embedding.batch import LENGTHS
from halfwide.embedding.layout import KERNEL_TYPES, TABLE_TYPES
from halfwide.embedding.optimizers import MOMENTS
from halfwide.embedding.problem import Problem
from halfwide.hardware import Hardware


def tuning_key(problem: Problem) -> str:
    """It leaves out where the tables are and whether the call trains, so that the bits never follow those."""
    counts = collections.Counter(problem.layout.feature_widths)
    features = ",".join(f"{count}x{width}" for width, count in sorted(counts.items()))
    types = f"{type_name(problem.dtype)}->{type_name(problem.layout.out_dtype)}"
    words = [features, types, problem.layout.pooling, f"lookups={problem.most_lookups}"]
    words.append(problem.rule or f"length={problem.length}")
    return " ".join(words + ["stochastic"] * problem.stochastic)


def to_record(problem: Problem) -> Record:
    """Of a forward pass, or of an update."""
    shape = problem.layout
    update = {"rule": problem.rule, "clips": problem.clips, "stochastic": problem.stochastic}
    return {
        "tables": [list(table) for table in shape.tables],
        "features": list(shape.features),
        "locations": list(shape.locations),
        "pooling": shape.pooling,
        "dtype": type_name(problem.dtype),
        "out_dtype": type_name(shape.out_dtype),
        "lookups": problem.most_lookups,
        **(update if problem.rule else {"length": problem.length}),
    }


def from_record(record: Record, hardware: Hardware, device: torch.device, is_update: bool) -> Problem:
    """The recorded problem on this device. Raises `KeyError`, `TypeError` or `ValueError` on a damaged record."""
    out_dtype = read_dtype(record["out_dtype"], KERNEL_TYPES)
    shape = layout.make(record["tables"], record["features"], record["pooling"], out_dtype, record["locations"])
    dtype = read_dtype(record["dtype"], TABLE_TYPES)
    lookups = read_size(record, "lookups")
    if lookups.bit_count() != 1 or lookups > 2**31:
        raise ValueError(f"lookups must be a power of two up to 2^31, got {lookups}")
    if not is_update:
        if (length := read_size(record, "length")) not in LENGTHS:
            raise ValueError(f"length must be one of {LENGTHS}, got {length}")
        return Problem(shape, dtype, lookups, hardware, device, length=length)
    if (rule := record["rule"]) not in MOMENTS:
        raise ValueError(f"rule must be one of {', '.join(MOMENTS)}, got {rule!r}")
    clips, stochastic = read_flag(record, "clips"), read_flag(record, "stochastic")
    return Problem(shape, dtype, lookups, hardware, device, rule=rule, clips=clips, stochastic=stochastic)
