"""Short calls that come again, whose time is the host's.

The first call with some arguments is checked and scheduled as any is, and its request is kept. Later ones skip both,
and soon replay their passes from tapes: see `dispatch.recording`. The kernels and the bits are the same.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch import assertions, library, toolchain
from halfwide.dispatch.derivatives import first_order
from halfwide.dispatch.options import active
from halfwide.dispatch.recording import Replayer
from halfwide.dispatch.transforms import ReverseOnly
from halfwide.head import autograd, ops
from halfwide.head.blocking import Sizes
from halfwide.head.problem import Operands, Request, Wanted
from halfwide.tiling.autocast import autocast, autocasting

MAX_TERMS = 2**39  # tokens * classes * features. Past this the device hides the host's time.
MAX_KNOWN = 256
_MAX_DRAW_LAYOUTS = 4096  # an inference engine's batch takes every size up to its limit
_WORKSPACE_BYTES = 2**26  # room for that of dgrad, which is beside `max_scratch`

_PLAIN_SETTINGS = frozenset([bool, int, float, str, type(None)])


def _given(hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None) -> tuple[Tensor, ...]:
    return (hidden, weight, targets) if bias is None else (hidden, weight, targets, bias)


class Repeat:
    """All calls that have one key. A pass's tensors are hidden, weight, targets and any bias, and then its own."""

    def __init__(self, operands: Operands, request: Request, temperature: float) -> None:
        self.request, self.temperature = request, temperature
        self.operand_count = 3 if operands.bias is None else 4
        self.result_count = request.result_count
        self.forward = Replayer(
            self._forward, request.max_scratch + operands.weight.nbytes * (request.kept_in_gradient > 0)
        )
        gradient_bytes = operands.hidden.nbytes + operands.weight.nbytes
        self.backward = Replayer(self._backward, request.max_scratch + gradient_bytes + _WORKSPACE_BYTES)

    def _operands(self, tensors: Sequence[Tensor]) -> Operands:
        hidden, weight, targets, *bias = tensors[: self.operand_count]
        return Operands(hidden, weight, bias[0] if bias else None, None, None, targets)

    def _forward(self, tensors: Sequence[Tensor], _: None) -> list[Tensor]:
        """The results, and then what the pass saved."""
        results, saved = ops.forward_at(self._operands(tensors), self.request, self.temperature)
        return [*results, *saved.flat()]

    def _backward(self, tensors: Sequence[Tensor], setting: tuple[Wanted, bool]) -> Sequence[Tensor | None]:
        """Its own tensors are the results' gradients, and then what was saved."""
        own, (wanted, _) = tensors[self.operand_count :], setting
        grads, saved = own[: self.result_count], own[self.result_count :]
        return autograd.gradients_of(self._operands(tensors), self.request, saved, grads, wanted)

    def __call__(self, hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None) -> Sequence[Tensor]:
        """As `autograd.evaluate`."""
        hidden, weight = autocast(hidden, weight)
        if hidden.dim() != 2:
            hidden, targets = hidden.reshape(targets.numel(), weight.shape[1]), targets.reshape(-1)
        results: Sequence[Tensor]
        if self.request.trained:
            results = _Repeated.apply(hidden, weight, bias, None, None, targets, self)
        else:
            results = self.forward(_given(hidden, weight, targets, bias))[: self.result_count]
        return results


class _Repeated(ReverseOnly):
    """It saves what `autograd.Head` does, since a checkpoint's second run may be the first to come here."""

    op = "logprobs"
    is_traced = False

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        hidden, weight, bias, _, _, targets, repeat = inputs
        found = repeat.forward(_given(hidden, weight, targets, bias))
        results, saved = found[: repeat.result_count], found[repeat.result_count :]
        ctx.save_for_backward(hidden, weight, bias, None, None, targets, *saved)
        ctx.request, ctx.main_grad, ctx.repeat = repeat.request, None, repeat
        if not repeat.request.reduction:
            ctx.mark_non_differentiable(*[result for result in results if not result.is_floating_point()])
        return tuple(results)

    @staticmethod
    @first_order("halfwide's logprobs")
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        tensors = ctx.saved_tensors
        if not library.unobserved(*grads, *tensors) or any(map(_compat.is_legacy_batched, grads)):
            return *autograd.backward(ctx, tensors, grads), None, None
        if assertions.pending:
            assertions.report()
        hidden, weight, bias, _, _, targets, *saved = tensors
        operands = _given(hidden, weight, targets, bias)
        setting = autograd.wanted_by(ctx, hidden, weight), _compat.keeps_graph()
        return *ctx.repeat.backward((*operands, *grads, *saved), setting), None, None


known: dict[Hashable, Repeat] = {}


def _surroundings(hidden: Tensor) -> Hashable:
    cast = autocasting(hidden) and torch.get_autocast_dtype(hidden.device.type)
    return active.key, cast, hidden.is_cpu and toolchain.emulation()


def key_of(hidden: Any, weight: Any, targets: Any, bias: Any, settings: tuple[Any, ...]) -> Hashable | None:
    """All that the checks and the schedule follow, or None if the call is not of a kind that is kept."""
    tensors = _given(hidden, weight, targets, bias)
    if not library.unobserved(*tensors) or hidden is None or weight is None or targets is None:
        return None
    kinds = tuple(map(type, settings))  # 1, 1.0 and True are equal, but the checks tell them apart
    if not _PLAIN_SETTINGS.issuperset(kinds):
        return None
    described = [(own.shape, own.dtype, own.device, own.layout, own.requires_grad) for own in tensors]
    return settings, kinds, _surroundings(hidden), torch.is_grad_enabled(), _compat.has_saved_tensor_hooks(), *described


def remember(key: Hashable, operands: Operands, request: Request, temperature: Any) -> None:
    """Keep a checked and scheduled call, if it is short. Several blocks in backward would hold too much on a tape."""
    sizes = Sizes.of(operands, request)
    is_one_block = not request.trained or sizes.tokens * sizes.backward_bytes <= request.max_scratch
    is_short = 0 < operands.hidden.numel() * request.classes <= MAX_TERMS
    is_plain = temperature >= torch.finfo(torch.float32).tiny and -(2**31) <= request.ignore_index < 2**31
    if is_short and is_plain and is_one_block and not request.early:
        if len(known) >= MAX_KNOWN:
            known.pop(next(iter(known), None), None)
        known[key] = Repeat(operands, request, temperature)


# Draws. They have no backward pass, so a tape holds the whole call, from its checks on.

Draw = Callable[..., Sequence[Tensor]]


def _draw_again(tensors: Sequence[Tensor], setting: tuple[Any, ...]) -> Sequence[Tensor]:
    draw, kinds, values, _ = setting
    given = iter(tensors)
    arguments = [value if kind in _PLAIN_SETTINGS else next(given) for kind, value in zip(kinds, values, strict=True)]
    results: Sequence[Tensor] = draw(*arguments)
    return results


@functools.lru_cache(maxsize=4)
def draws_within(max_scratch: int) -> Replayer:
    return Replayer(_draw_again, max_scratch, _MAX_DRAW_LAYOUTS)


def replay_draw(draw: Draw, arguments: tuple[Any, ...], max_scratch: Any) -> Sequence[Tensor]:
    """`draw(*arguments)`, whose first is the hidden states. It is replayed if each is a plain tensor or setting."""
    kinds = tuple(map(type, arguments))
    tensors = [value for kind, value in zip(kinds, arguments, strict=True) if kind not in _PLAIN_SETTINGS]
    is_plain = type(max_scratch) is int and kinds[0] not in _PLAIN_SETTINGS and library.unobserved(*tensors)
    if not (is_plain and all(tensor.layout is torch.strided for tensor in tensors)):
        return draw(*arguments)
    values = tuple([value if kind in _PLAIN_SETTINGS else None for kind, value in zip(kinds, arguments, strict=True)])
    return draws_within(max_scratch)(tensors, (draw, kinds, values, _surroundings(tensors[0])))
