"""A problem as it is stored: its key in a tuning table, and its record in a saved trace. Both are file formats."""

import torch

from halfwide.dispatch.records import Record, read_flag, read_size, type_name
from halfwide.gemm.records import layout_name, matrix_record, read_matrix
from halfwide.grouped.problem import MAX_EXPERTS, Experts, Problem
from halfwide.hardware import Hardware
from halfwide.tiling.operands import HALF_TYPES, OUTPUT_TYPES

_FLAGS = ("sizes_on_device", "accumulate", "precise")


def experts_layout_name(experts: Experts) -> str:
    return "mixed" if experts.mixed else layout_name(experts.matrix)


def tuning_key(problem: Problem) -> str:
    """Problems with one key are alike enough to share a route and a tile."""
    x, y, experts = problem.x, problem.y, problem.experts
    layouts = layout_name(x), experts_layout_name(experts), layout_name(y)
    words = [f"{x.rows}x{y.columns}x{x.columns}", f"experts={experts.count}"]
    words += [f"{type_name(x.dtype)}->{type_name(problem.written.dtype)}", ",".join(layouts)]
    words += [f"bias={type_name(problem.bias.dtype)}"] if problem.bias else []
    words += ["separate"] * (experts.stride is None)
    return " ".join([*words, *(flag for flag in _FLAGS if getattr(problem, flag))])


def experts_record(experts: Experts) -> Record:
    return {
        "experts": experts.count,
        "matrices": [matrix_record(layout) for layout in experts.layouts],
        "expert_stride": experts.stride,
    }


def to_record(problem: Problem) -> Record:
    return {
        "x": matrix_record(problem.x),
        "y": matrix_record(problem.y),
        **experts_record(problem.experts),
        "bias": problem.bias and matrix_record(problem.bias),
        **{flag: bool(getattr(problem, flag)) for flag in _FLAGS},
    }


def read_experts(record: Record, dtypes: tuple[torch.dtype, ...]) -> Experts:
    count = read_size(record, "experts")
    layouts = tuple(read_matrix(fields, dtypes) for fields in record["matrices"])
    stride = None if record["expert_stride"] is None else read_size(record, "expert_stride")
    if not 0 < count <= MAX_EXPERTS:
        raise ValueError(f"experts must be from 1 to {MAX_EXPERTS}, got {count}")
    if not 0 < len(layouts) <= (count if stride is None else 1) or len({layout.dtype for layout in layouts}) > 1:
        raise ValueError("matrices must hold the layouts of the experts, which have one dtype, and only one if stacked")
    return Experts(count, layouts, stride)


def from_record(record: Record, hardware: Hardware, device: torch.device, wgrad: bool) -> Problem:
    """The recorded problem on this device. Raises `KeyError`, `TypeError` or `ValueError` on a damaged record."""
    x = read_matrix(record["x"], HALF_TYPES)
    read_types, written_types = (x.dtype,), (x.dtype, torch.float32)
    y = read_matrix(record["y"], read_types if wgrad else written_types)
    experts = read_experts(record, written_types if wgrad else read_types)
    bias = None if record["bias"] is None else read_matrix(record["bias"], OUTPUT_TYPES)
    flags = {flag: read_flag(record, flag) for flag in _FLAGS}
    if x.rows != y.rows or any((layout.rows, layout.columns) != (y.columns, x.columns) for layout in experts.layouts):
        raise ValueError("the shapes of x, y and matrices do not make a grouped GEMM")
    if bias and (wgrad or (bias.rows, bias.columns) != (experts.count, y.columns)):
        raise ValueError("only grouped_mm has a bias, with a row for each expert and a column for each of y")
    if not wgrad and (flags["accumulate"] or flags["precise"]):
        raise ValueError("only grouped_wgrad can accumulate, or be precise")
    return Problem(
        x=x,
        y=y,
        experts=experts,
        wgrad=wgrad,
        allocates_y=False,
        transposed=False,  # the layouts say how the matrices lie
        sizes_stride=1,
        bias=bias,
        hardware=hardware,
        device=device,
        **flags,
    )
