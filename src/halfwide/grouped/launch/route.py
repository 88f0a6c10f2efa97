"""What the route refuses, and a plan's launcher."""

from torch import Tensor

from halfwide.dispatch.buffers import upload
from halfwide.dispatch.toolchain import probe_triton, refuse_triton
from halfwide.grouped import configs
from halfwide.grouped.launch import pieces, portable, sm90
from halfwide.grouped.problem import Launch, Matrices, Problem
from halfwide.grouped.sizes import Sizes
from halfwide.tiling.configs import Config
from halfwide.tiling.launch import MAX_AMD_THREADS

MAX_DIMENSION = 2**30  # sizes and loop counters are 32-bit, with room to round up to a tile


def _fits_grid(problem: Problem) -> bool:
    config = configs.configure(problem)
    programs = portable.programs(configs.oriented(problem), config, problem.x.rows)
    if problem.hardware.vendor == "amd":
        return programs * config.num_warps * problem.hardware.wave_size <= MAX_AMD_THREADS
    return programs < 2**31


def refuse(problem: Problem) -> str | None:
    if max(problem.x.rows, problem.x.columns, problem.y.columns) > MAX_DIMENSION:
        return f"a dimension is over {MAX_DIMENSION}; split the call"
    reason = refuse_triton(problem.hardware, problem.device)
    if reason is None and not _fits_grid(problem):
        return "the result has more tiles than one grid can hold; split the call"
    return reason


def probe(problem: Problem) -> str | None:
    return probe_triton(problem.hardware, problem.device.type)


def build(problem: Problem, config: Config) -> Launch:
    experts, device, oriented = problem.experts, problem.device, configs.oriented(problem)
    bind = sm90.bind if config.backend == "sm90" else portable.bind
    kernel = pieces.bind(oriented, config, bind) if isinstance(config, configs.InPieces) else bind(oriented, config)
    swapped, draws_tickets = oriented is not problem, problem.wgrad and config.backend == "sm90"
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
