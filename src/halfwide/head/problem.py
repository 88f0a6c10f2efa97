"""The description of one pass over a head's logits, and the records that its steps exchange."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.hardware import Hardware
from halfwide.head.statistics import OPTIONAL
from halfwide.tiling.operands import Matrix, matrix_of, rounded_rows

LINE = 128  # blocks and chunks are multiples of this, and kept exponentials have a top for each run of it
LOW_CAP = 64  # up to here a soft cap takes a cheaper tanh
KEPT_CAP = 16  # the least softcap / temperature at which exponentials are kept
KEPT_LIFT = {torch.bfloat16: 1.0, torch.float16: 2.0**15}  # on kept exponentials, which are at most 1


class Request(NamedTuple):
    """A call's arguments besides its tensors."""

    options: str
    scale: float
    softcap: float | None
    ignore_index: int
    first: int  # the vocabulary index of the weight's first row
    columns: int  # the weight's rows that are no padding
    vocabulary: int  # over all ranks, without padding
    entropy: bool
    mean_logprob: bool
    log_collision: bool
    batch_invariant: bool
    keeps: bool  # the exponentials, so that backward need not make the logits again

    @property
    def asked(self) -> tuple[str, ...]:
        return tuple([name for name in OPTIONAL if getattr(self, name)])


class Operands(NamedTuple):
    hidden: Tensor  # [tokens, features]
    weight: Tensor
    bias: Tensor | None
    low: Tensor | None  # [tokens, rank] in FP32: a LoRA's input through its first factor
    up: Tensor | None  # [vocabulary, rank]
    targets: Tensor


class Wanted(NamedTuple):
    """Which gradients a backward pass makes."""

    hidden: bool
    weight: bool
    bias: bool
    low: bool
    up: bool


class MainGrad(NamedTuple):
    """Takes the weight's gradient in place of a new tensor."""

    buffer: Tensor
    overwritten: bool  # and not added to


class Kept(NamedTuple):
    """2^t in 16 bits, for packed tokens, where t is relative to the top of its own run of the vocabulary."""

    exponentials: Tensor  # [tokens, columns rounded up to LINE]
    tops: Tensor  # [tokens, runs of LINE columns]


class Saved(NamedTuple):
    """What a backward pass needs besides the operands."""

    temperatures: Tensor
    sums: Tensor  # over all ranks
    exponentials: Tensor
    tops: Tensor


class Packing(NamedTuple):
    """Rows for all tokens, of which the first `live` hold those that count."""

    order: Tensor  # each row's token
    targets: Tensor
    table: Tensor  # the rates in the forward pass, and the Slopes in the backward pass
    live: Tensor  # one int32 on the device


class Chunk(NamedTuple):
    """Some rows of the head."""

    first: int  # in the whole vocabulary
    weight: Tensor
    bias: Tensor | None  # FP32 and dense
    up: Tensor | None  # as `lora.terms` makes it


class Block(NamedTuple):
    """Some rows of a Packing, with their states. Those are zero past `live`."""

    hidden: Tensor
    low: Tensor | None
    scaled_hidden: Tensor | None  # FP16's operand for wgrad: see `lifts`
    order: Tensor
    targets: Tensor
    table: Tensor
    live: Tensor


class TokenSteps(NamedTuple):
    # (targets, temperatures, request, whether to check their values)
    pack: Callable[[Tensor, Tensor, Request, bool], Packing]
    # (matrix, order, live, gains, out): out[row] = gains[row] * matrix[order[row]], or zero past `live`
    gather: Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor], None]
    # (total, order, gains, out, room): out[order[row]] = gains[row] * total[row]. It may spend `total` and `room`.
    scatter: Callable[[Tensor, Tensor, Tensor | None, Tensor, Tensor], None]
    # (sums, targets, temperatures, request) -> as `statistics.outputs`
    outputs: Callable[[Tensor, Tensor, Tensor, Request], list[Tensor]]
    # (sums, temperatures, the outputs' gradients, packing, request) -> [rows, Slopes], zero past `live`
    slopes: Callable[[Tensor, Tensor, list[Tensor], Packing, Request], Tensor]


class Steps(NamedTuple):
    """What a route builds. The sweeps over blocks and chunks are the same for all."""

    tokens: TokenSteps
    # (block, chunk, request, kept, out): out[block.order] = the Sums
    sums: Callable[[Block, Chunk, Request, Kept | None, Tensor], None]
    # (block, chunk, request, kept, out): the logits' gradient, with zeros in padding and up to a LINE of dead rows
    gradient: Callable[[Block, Chunk, Request, Kept | None, Tensor], None]
    # (gradient, b, out, live, spare): out += gradient @ b
    add_to_tokens: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None]
    # (gradient, b, out, live, gain, accumulate): out (+)= gain * gradient.T @ b
    add_to_classes: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None, bool], None]
    overwrites_kept: bool = False  # the gradient's `out` may be the kept exponentials themselves
    spare: int = 0  # FP32 elements of scratch for `add_to_tokens`


@dataclass(frozen=True)
class Problem:
    tokens: int  # rounded up to a power of two, so that a few plans serve every batch
    weight: Matrix
    backward: bool
    biased: bool
    rank: int
    scaled: bool
    capped: bool
    low_cap: bool
    entropy: bool
    mean_logprob: bool
    log_collision: bool
    batch_invariant: bool
    keeps: bool
    hardware: Hardware
    device: torch.device  # meta when the plan is only being explained

    def __str__(self) -> str:
        names = "backward", "biased", "capped", "entropy", "mean_logprob", "log_collision", "batch_invariant"
        flags = [name for name in names if getattr(self, name)]
        flags += ["recompute=False"] * self.keeps + [f"LoRA of rank {self.rank}"] * bool(self.rank)
        shape = f"up to {self.tokens} x {self.weight.rows} x {self.weight.columns}"
        return f"{', '.join([shape, str(self.weight.dtype).removeprefix('torch.'), *flags])} on {self.hardware.arch}"


def describe(operands: Operands, request: Request, backward: bool, hardware: Hardware) -> Problem:
    return Problem(
        tokens=rounded_rows(len(operands.hidden)),
        weight=matrix_of(operands.weight),
        backward=backward,
        biased=operands.bias is not None,
        rank=0 if operands.up is None else operands.up.shape[1],
        scaled=request.scale != 1,
        capped=request.softcap is not None,
        low_cap=request.softcap is not None and request.softcap <= LOW_CAP,
        entropy=request.entropy,
        mean_logprob=request.mean_logprob,
        log_collision=request.log_collision,
        batch_invariant=request.batch_invariant,
        keeps=request.keeps,
        hardware=hardware,
        device=operands.hidden.device,
    )
