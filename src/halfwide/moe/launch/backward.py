"""The backward pass of the `triton` route: its buffers, and the order of its launches."""

from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch.buffers import make_allocator
from halfwide.dispatch.launcher import ceil_div
from halfwide.grouped.problem import Matrices
from halfwide.moe.configs import LayerConfig
from halfwide.moe.launch import rows
from halfwide.moe.launch.common import locate
from halfwide.moe.launch.gemms import bind_counters, bind_gemms
from halfwide.moe.problem import Gradients, Kept, Operands, Problem, Wanted
from halfwide.moe.steps import WGRADS


class BackwardPass:
    """A `problem.Backward`. It allocates first, so that running out of memory leaves `main_grad` as it was."""

    def __init__(self, problem: Problem, wanted: Wanted, config: LayerConfig) -> None:
        from halfwide.moe.kernels.rows import spread_tokens, sum_slots

        self.problem = problem
        self.wanted = wanted
        self.gemms = bind_gemms(problem, config)
        self.new_counters = bind_counters(problem, config)
        self.allocate = make_allocator(problem.device)
        hidden = problem.x.columns
        width, inner = problem.down.matrix.rows, problem.down.matrix.columns
        steps = {step.name: step for step in config.steps}
        self.dots = ceil_div(inner, steps["dact"].tile.block_n) if "dact" in steps else 0  # for each row

        # A weight gradient that does not gather has its tokens spread to the rows first. One buffer serves in turn for
        # the spread gradient, the spread input, and the rows of the input's gradient.
        is_routed = problem.top_k is not None
        self.spread = [name for name in WGRADS if is_routed and name in steps and not steps[name].gathers]
        holds_x = "up_wgrad" in self.spread or (is_routed and wanted.x)
        self.scratch_width = max(width * ("down_wgrad" in self.spread), hidden * holds_x)

        self.spread_grad = rows.bind_by_token(spread_tokens, problem, width)
        self.spread_x = rows.bind_by_token(spread_tokens, problem, hidden)
        self.add_up = rows.bind_by_token(sum_slots, problem, hidden)
        self.router_gradient = rows.bind_router_gradient(problem, self.dots)
        self.gate_up_bias_gradient = rows.bind_bias_gradient(problem, problem.gate_up.matrix.rows, by_token=False)
        self.down_bias_gradient = rows.bind_bias_gradient(problem, width, by_token=True)

    def _new(self, is_wanted: object, count: int, columns: int, dtype: torch.dtype | None = None) -> Any:
        """A dense matrix, or None."""
        return self.allocate((count, columns), (columns or 1, 1), dtype or self.problem.x.dtype) if is_wanted else None

    def _new_gradients(self, operands: Operands) -> Any:
        wanted, experts = self.wanted, self.problem.gate_up.count
        return Gradients(
            x=self._new(wanted.x, *operands.x.shape),
            weights=torch.empty_like(operands.weights) if wanted.weights and operands.weights is not None else None,
            gate_up_bias=self._new(wanted.gate_up_bias, experts, self.problem.gate_up.matrix.rows, torch.float32),
            down_bias=self._new(wanted.down_bias, experts, self.problem.down.matrix.rows, torch.float32),
        )

    def __call__(
        self, grad: Tensor, operands: Operands, kept: Kept, gate_up_grad: Matrices | None, down_grad: Matrices | None
    ) -> Any:
        wanted, gemms = self.wanted, self.gemms
        x, weights, pre = operands.x, operands.weights, kept.pre
        sizes = operands.choices if kept.routing is None else kept.routing
        tokens = x.shape[0]
        slots = pre.shape[0]

        gradients = self._new_gradients(operands)
        dpre = self._new("dact" in gemms, *pre.shape)
        weighted = self._new(wanted.down, slots, self.problem.down.matrix.columns)
        dots = self._new(wanted.weights, self.dots, slots, torch.float32)
        scratch = self._new(kept.routing is not None, slots, self.scratch_width)
        counters = self.new_counters()
        down = locate(operands.down) if "dact" in gemms else ()
        gate_up = locate(operands.gate_up) if wanted.x else ()
        down_out = () if down_grad is None else locate(down_grad)
        gate_up_out = () if gate_up_grad is None else locate(gate_up_grad)

        if "dact" in gemms:
            gemms["dact"](grad, dpre, pre, weighted, dots, *down, sizes, None, weights, counters["dact"], slots)
        if wanted.weights:
            self.router_gradient(dots, grad, operands.down_bias, gradients.weights, sizes, slots)
        if wanted.down_bias:
            self.down_bias_gradient(grad, weights, gradients.down_bias, sizes, slots)
        if wanted.gate_up_bias:
            self.gate_up_bias_gradient(dpre, None, gradients.gate_up_bias, sizes, slots)
        if "down_wgrad" in self.spread:
            self.spread_grad(tokens, grad, scratch, sizes, slots)
            grad = scratch
        if wanted.down:
            gemms["down_wgrad"](weighted, grad, *down_out, sizes, None, counters["down_wgrad"])
        if "up_wgrad" in self.spread:
            self.spread_x(tokens, x, scratch, sizes, slots)
            x = scratch
        if wanted.gate_up:
            gemms["up_wgrad"](x, dpre, *gate_up_out, sizes, None, counters["up_wgrad"])
        if wanted.x:
            dx = gradients.x if kept.routing is None else scratch
            gemms["dx"](dpre, dx, None, None, None, *gate_up, sizes, None, None, counters["dx"], slots)
            if kept.routing is not None:
                self.add_up(tokens, dx, gradients.x, sizes, slots)
        return gradients
