"""A problem as it is stored: its key in a tuning table, and its record in a saved trace. Both are file formats."""

import torch

from halfwide.dispatch.records import Record, read_flag, read_size, type_name
from halfwide.gemm.records import layout_name, matrix_record, read_matrix
from halfwide.hardware import Hardware
from halfwide.head.problem import MAX_SIZE, SAVED_EXP_SCALE, Flags, Problem
from halfwide.head.statistics import OPTIONAL
from halfwide.tiling.operands import HALF_TYPES, rounded_rows

_FLAGS = ("backward", "biased", "scaled", "capped", "fast_tanh", *OPTIONAL, "saves_exp")


def tuning_key(problem: Problem) -> str:
    """`recompute=False` keeps the bits of the forward pass, so it has a key of its own only for the backward pass."""
    weight, flags = problem.weight, problem.flags
    words = [f"{problem.tokens}x{weight.rows}x{weight.columns}", type_name(weight.dtype), layout_name(weight)]
    words.append("backward" if flags.backward else "forward")
    words += [name for name in ("biased", "capped", *OPTIONAL) if getattr(flags, name)]
    words += [f"rank={problem.rank}"] * bool(problem.rank)
    words += ["saved"] * (flags.backward and flags.saves_exp)
    words += ["batch_invariant"] * problem.batch_invariant
    return " ".join(words)


def to_record(problem: Problem) -> Record:
    return {
        "tokens": problem.tokens,
        "weight": matrix_record(problem.weight),
        "rank": problem.rank,
        **{name: bool(getattr(problem.flags, name)) for name in _FLAGS},
        "batch_invariant": problem.batch_invariant,
    }


def from_record(record: Record, hardware: Hardware, device: torch.device) -> Problem:
    """The recorded problem on this device. Raises `KeyError`, `TypeError` or `ValueError` on a damaged record."""
    weight = read_matrix(record["weight"], HALF_TYPES)
    tokens = rounded_rows(read_size(record, "tokens"))
    if max(tokens, weight.rows) > MAX_SIZE:
        raise ValueError(f"a head has at most {MAX_SIZE} tokens, and as many classes")
    is_set = {name: read_flag(record, name) for name in _FLAGS}
    if is_set["scaled" if is_set["capped"] else "fast_tanh"]:
        raise ValueError("fast_tanh needs capped, and scaled rules it out")
    entropy = int(is_set.pop("entropy"))
    flags = Flags(
        **is_set,
        entropy=entropy,
        num_sums=2 + sum(record[name] for name in OPTIONAL),
        saved_exp_scale=SAVED_EXP_SCALE[weight.dtype],
    )
    return Problem(
        tokens=tokens,
        weight=weight,
        rank=read_size(record, "rank"),
        flags=flags,
        batch_invariant=read_flag(record, "batch_invariant"),
        forced_backend=None,
        hardware=hardware,
        device=device,
    )
