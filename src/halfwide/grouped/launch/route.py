"""The `triton` route: launching our kernels. Triton is imported when the first plan for it is built."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from halfwide.dispatch.buffers import upload
from halfwide.dispatch.launcher import ceil_div, make_launcher
from halfwide.dispatch.toolchain import probe_triton, refuse_triton
from halfwide.gemm.launch.route import index_type, launch_options
from halfwide.gemm.tiles import Config
from halfwide.grouped import configs
from halfwide.grouped.launch import hopper
from halfwide.grouped.problem import Kernel, Launch, Matrices, Problem
from halfwide.grouped.sizes import Sizes

MAX_DIMENSION = 2**30  # sizes and loop counters are 32-bit, with room to round up to a tile


@dataclass(frozen=True)
class Form:
    """What the portable kernels know at compile time of how their operands lie."""

    experts: int
    lanes: int
    sizes_stride: int
    aligned: bool
    mixed: bool
    # A divisor, 8 or 1, of each size and stride.
    n: int
    k: int
    x_row: int
    x_column: int
    y_row: int
    stride: int
    row: int
    column: int


def refuse(problem: Problem) -> str | None:
    if max(problem.x.rows, problem.x.columns, problem.y.columns) > MAX_DIMENSION:
        return f"a dimension is over {MAX_DIMENSION}; split the call"
    return refuse_triton(problem.hardware, problem.device)


def probe(problem: Problem) -> str | None:
    return probe_triton(problem.hardware, problem.device.type)


def _portable(problem: Problem, config: Config) -> Kernel:
    import triton.language as tl

    from halfwide.grouped.kernels import portable

    x, y, experts, matrix, bias = problem.x, problem.y, problem.experts, problem.experts.matrix, problem.bias
    strides = (1, 1) if experts.mixed else (matrix.row_stride, matrix.column_stride)
    values = (y.columns, x.columns, x.row_stride, x.column_stride, y.row_stride, experts.stride or 0, *strides)
    divisors = [8 if value % 8 == 0 else 1 for value in values]
    lanes = 1 << experts.count.bit_length()
    fixed: dict[str, Any] = {
        "N": y.columns,
        "K": x.columns,
        "x_row_stride": x.row_stride,
        "x_column_stride": x.column_stride,
        "y_row_stride": y.row_stride,
        "y_column_stride": y.column_stride,
        "stride": experts.stride or 0,
        "row_stride": strides[0],
        "column_stride": strides[1],
        "bias_row_stride": bias.row_stride if bias else 0,
        "bias_column_stride": bias.column_stride if bias else 0,
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "BLOCK_K": config.block_k,
        "CHUNK": config.chunk,
        "SWAP": config.swap,
        "EVEN_K": x.columns % config.block_k == 0,
        "ACCUMULATE": int(problem.accumulate),
        "FORM": Form(experts.count, lanes, problem.sizes_stride, matrix.aligned, experts.mixed, *divisors),
        "INDEX": tl.int64 if experts.mixed else index_type((x, y, matrix, bias or x), config),
        "DIES": problem.hardware.dies,
    }
    kernel = portable.grouped_wgrad if problem.wgrad else portable.grouped_matmul
    launch = make_launcher(kernel, problem.device, fixed, launch_options(problem.hardware, config))
    if problem.wgrad:
        programs = experts.count * ceil_div(y.columns, config.block_m) * ceil_div(x.columns, config.block_n)
        return lambda x, y, first, table, sizes, bias: launch(programs, x, y, first, table, sizes, x.shape[0])

    tiles_n = ceil_div(y.columns, config.block_n)

    def multiply(x: Tensor, *rest: Any) -> None:
        tokens = x.shape[0]
        # Each expert may end in a part-empty tile, but no tile is empty.
        launch(min(ceil_div(tokens, config.block_m) + experts.count, tokens) * tiles_n, x, *rest, tokens)

    return multiply


def build(problem: Problem, config: Config) -> Launch:
    experts, device, oriented = problem.experts, problem.device, configs.oriented(problem)
    kernel = (hopper.bind if config.kernel == "hopper" else _portable)(oriented, config)
    swapped, draws_tickets = oriented is not problem, problem.wgrad and config.kernel == "hopper"
    order = -1 if oriented.transposed else 1

    def launch(x: Tensor, y: Tensor, matrices: Matrices, sizes: Sizes, bias: Tensor | None) -> None:
        # What the host knows goes over in one copy: the table, then the sizes, then the first ticket.
        values: list[int] = []
        if isinstance(matrices, Tensor):
            lowest = matrices
        else:
            values += map(Tensor.data_ptr, matrices)
            lowest = matrices[values.index(min(values))]
            if experts.mixed:
                values += [stride for member in matrices for stride in member.stride()[::order]]
        table_length = len(values)
        values += () if isinstance(sizes, Tensor) else sizes
        values += [0] * draws_tickets
        table = tickets = None
        if values:
            uploaded = upload(values, device)
            table, tickets = uploaded if table_length else None, uploaded[-1:] if draws_tickets else None
            sizes = sizes if isinstance(sizes, Tensor) else uploaded[table_length:]
        assert isinstance(sizes, Tensor)
        kernel(*((y, x) if swapped else (x, y)), lowest, table, sizes, tickets if problem.wgrad else bias)

    return launch
