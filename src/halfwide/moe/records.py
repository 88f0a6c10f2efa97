"""A problem as it is stored: its key in a tuning table, and its record in a saved trace. Both are file formats."""

from dataclasses import asdict

import torch

from halfwide.dispatch import options
from halfwide.dispatch.records import Record, read_flag, read_size, type_name
from halfwide.gemm.records import layout_name, matrix_record, read_matrix
from halfwide.grouped.problem import Experts
from halfwide.grouped.records import experts_layout_name, experts_record, read_experts
from halfwide.hardware import Hardware
from halfwide.moe.activations import Activation
from halfwide.moe.problem import Problem, Target, Wanted
from halfwide.tiling.operands import HALF_TYPES, OUTPUT_TYPES

_FLAGS = "weighted", "has_gate_up_bias", "has_down_bias", "keeps", "batch_invariant", "partly_frozen"
_WANTED_FLAGS = "x", "weights", "gate_up_bias", "down_bias", "grad_aligned"


def _pass_words(wanted: Wanted | None) -> list[str]:
    if wanted is None:
        return ["forward"]
    words = ["backward", *["x"] * wanted.x]
    for name, target in (("gate_up", wanted.gate_up), ("down", wanted.down)):
        if target:
            words.append(f"{name}{'+=' if target.accumulate else '='}{type_name(target.experts.matrix.dtype)}")
    return words


def tuning_key(problem: Problem) -> str:
    """Problems with one key are alike enough to share their tiles. `keeps` is left out, so that it changes no bit."""
    x, gate_up, down, activation = problem.x, problem.gate_up, problem.down, problem.activation
    flags = {
        "interleaved": activation is not None and activation.interleaved,
        "bias": problem.has_gate_up_bias or problem.has_down_bias,
        "separate": None in (gate_up.stride, down.stride),
        "batch_invariant": problem.batch_invariant,
    }
    words = [
        f"{x.rows}x{x.columns}x{down.matrix.columns}x{down.matrix.rows}",
        f"experts={gate_up.count}",
        "sorted" if problem.top_k is None else f"top_k={problem.top_k}",
        type_name(x.dtype),
        ",".join([layout_name(x), experts_layout_name(gate_up), experts_layout_name(down)]),
        activation.name if activation else "function",
        *(name for name, on in flags.items() if on),
        *_pass_words(problem.wanted),
    ]
    return " ".join(words)


def _target_record(target: Target | None) -> Record | None:
    return None if target is None else experts_record(target.experts) | {"accumulate": bool(target.accumulate)}


def _wanted_record(wanted: Wanted) -> Record:
    flags = {flag: bool(getattr(wanted, flag)) for flag in _WANTED_FLAGS}
    return {"gate_up": _target_record(wanted.gate_up), "down": _target_record(wanted.down), **flags}


def to_record(problem: Problem) -> Record:
    return {
        "x": matrix_record(problem.x),
        "gate_up": experts_record(problem.gate_up),
        "down": experts_record(problem.down),
        "top_k": problem.top_k,
        "activation": problem.activation and asdict(problem.activation),
        "wanted": problem.wanted and _wanted_record(problem.wanted),
        **{flag: bool(getattr(problem, flag)) for flag in _FLAGS},
    }


def _shapes(experts: Experts) -> set[tuple[int, int, int]]:
    return {(experts.count, layout.rows, layout.columns) for layout in experts.layouts}


def _read_target(record: Record | None, weight: Experts) -> Target | None:
    if record is None:
        return None
    experts = read_experts(record, (weight.matrix.dtype, torch.float32))
    if _shapes(experts) != _shapes(weight):
        raise ValueError("a weight's gradient must have the weight's shape")
    return Target(experts, read_flag(record, "accumulate"))


def _read_wanted(record: Record, gate_up: Experts, down: Experts) -> Wanted:
    flags = {flag: read_flag(record, flag) for flag in _WANTED_FLAGS}
    return Wanted(gate_up=_read_target(record["gate_up"], gate_up), down=_read_target(record["down"], down), **flags)


def _check(problem: Problem) -> None:
    x, gate_up, down, activation, wanted = problem.x, problem.gate_up, problem.down, problem.activation, problem.wanted
    out, inner = down.matrix.rows, down.matrix.columns
    pre = gate_up.matrix.rows if activation is None else inner * (2 if activation.gated else 1)
    if _shapes(gate_up) != {(down.count, pre, x.columns)} or _shapes(down) != {(down.count, out, inner)}:
        raise ValueError("the shapes of x, gate_up and down do not make a layer")
    if (x.row_stride, x.column_stride) != (x.columns, 1):
        raise ValueError("a layer's x must be contiguous")
    has = {"weights": problem.weighted, "gate_up_bias": problem.has_gate_up_bias, "down_bias": problem.has_down_bias}
    for name, is_there in has.items():
        if wanted and getattr(wanted, name) and not is_there:
            raise ValueError(f"the gradient of {name} is wanted, but the layer has none")


def from_record(record: Record, hardware: Hardware, device: torch.device) -> Problem:
    """The recorded problem on this device. Raises `KeyError`, `TypeError` or `ValueError` on a damaged record."""
    activation = None if record["activation"] is None else Activation(**record["activation"])
    flags = {flag: read_flag(record, flag) for flag in _FLAGS}
    is_fused = activation is not None and not flags["partly_frozen"]  # otherwise autocast is yet to convert them
    x = read_matrix(record["x"], HALF_TYPES if is_fused else OUTPUT_TYPES)
    types = (x.dtype,) if is_fused else OUTPUT_TYPES
    gate_up, down = read_experts(record["gate_up"], types), read_experts(record["down"], types)
    problem = Problem(
        x=x,
        gate_up=gate_up,
        down=down,
        top_k=None if record["top_k"] is None else read_size(record, "top_k"),
        activation=activation,
        wanted=None if record["wanted"] is None else _read_wanted(record["wanted"], gate_up, down),
        hardware=hardware,
        device=device,
        transposed=False,  # the layouts say how the matrices lie
        options_key=options.encode(options.Options()),
        forward_route=None,
        **flags,
    )
    _check(problem)
    return problem
