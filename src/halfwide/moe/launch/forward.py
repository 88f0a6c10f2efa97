"""The forward pass of the `triton` route: its buffers, and the order of its launches."""

from torch import Tensor

from halfwide.dispatch.buffers import make_allocator
from halfwide.moe.configs import LayerConfig
from halfwide.moe.launch import rows
from halfwide.moe.launch.common import locate
from halfwide.moe.launch.gemms import bind_counters, bind_gemms
from halfwide.moe.problem import Forward, Kept, Operands, Problem


def bind(problem: Problem, config: LayerConfig) -> Forward:
    from halfwide.moe.kernels.rows import sum_slots

    gemms = bind_gemms(problem, config)
    up, down = gemms["up"], gemms["down"]
    features = problem.gate_up.matrix.rows
    width, inner = problem.down.matrix.rows, problem.down.matrix.columns
    top_k = problem.top_k
    new_counters = bind_counters(problem, config)
    route = rows.bind_routing(problem)
    add_up = rows.bind_by_token(sum_slots, problem, width)
    allocate = make_allocator(problem.device)

    def new(count: int, columns: int) -> Tensor:
        return allocate((count, columns), (columns or 1, 1), problem.x.dtype)

    def forward(operands: Operands) -> tuple[Tensor, Kept | None]:
        x, gate_up, down_weights, choices, weights, gate_up_bias, down_bias = operands
        tokens = x.shape[0]
        slots = tokens if top_k is None else tokens * top_k
        sizes = choices if top_k is None else route(choices, weights)
        counters = new_counters()
        pre = new(slots, features) if problem.keeps else None
        act = new(slots, inner)
        up(x, act, pre, None, None, *locate(gate_up), sizes, gate_up_bias, None, counters["up"], slots)
        out = by_row = new(slots, width)
        down(act, by_row, None, None, None, *locate(down_weights), sizes, down_bias, weights, counters["down"], slots)
        if top_k is not None:
            out = new(tokens, width)
            add_up(tokens, by_row, out, sizes, slots)
        return out, None if pre is None else Kept(pre, None if top_k is None else sizes)

    return forward
