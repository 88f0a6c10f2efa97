"""The arguments of one pass over a head's logits, and its description for planning."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.dispatch import plans
from halfwide.dispatch.options import decode
from halfwide.hardware import Hardware
from halfwide.head.statistics import OPTIONAL
from halfwide.tiling.operands import Matrix, matrix_of, rounded_rows

MAX_SIZE = 2**30  # of tokens and of classes: kernels count both in 32 bits
ALIGN = 128  # blocks of tokens and chunks of classes start at multiples of this, and rows of dlogits are padded to it
FAST_TANH_MAX_CAP = 64  # up to here a soft cap takes a cheaper tanh
MIN_CAP_TO_SAVE = 16  # the least softcap / temperature at which exponentials are saved
SAVED_EXP_SCALE = {torch.bfloat16: 1, torch.float16: 2**15}  # they are at most 1, and FP16 reaches past 2^15


class Operands(NamedTuple):
    hidden: Tensor  # [tokens, features]
    weight: Tensor  # [classes, features]
    bias: Tensor | None  # [classes]
    lora_xa: Tensor | None  # [tokens, rank] in FP32: scaling * input @ lora.a.T
    lora_b: Tensor | None  # [classes, rank]
    targets: Tensor  # [tokens]


class Request(NamedTuple):
    """A call's arguments besides its tensors."""

    options_key: str
    scale: float
    softcap: float | None
    ignore_index: int
    vocab_start: int  # the id of the weight's first row
    classes: int  # the weight's rows that are no padding
    vocab_size: int  # those of all ranks
    entropy: bool
    mean_logprob: bool
    log_collision: bool
    batch_invariant: bool
    saves_exp: bool  # the forward pass saves the exponentials, so that backward need not recompute the logits

    @property
    def optional_outputs(self) -> list[str]:
        return [name for name in OPTIONAL if getattr(self, name)]


@dataclass(frozen=True)
class Flags:
    """What the kernels know of a Request at compile time."""

    backward: bool
    biased: bool
    scaled: bool  # and not capped: a cap applies the scale itself
    capped: bool
    fast_tanh: bool
    entropy: int  # 0 or 1, since it also offsets the sums that follow the entropy's
    mean_logprob: bool
    log_collision: bool
    num_sums: int  # for each token and tile
    saves_exp: bool
    saved_exp_scale: int


@dataclass(frozen=True)
class Problem:
    tokens: int  # rounded up to a power of two, so that a few plans serve every batch
    weight: Matrix
    rank: int  # of a LoRA, or 0
    flags: Flags
    batch_invariant: bool
    forced_backend: str | None  # the gradient GEMMs choose their own backend, and must heed this too
    hardware: Hardware
    device: torch.device  # meta when the plan is only being explained

    @property
    def backward(self) -> bool:
        return self.flags.backward

    def __str__(self) -> str:
        words = [f"up to {self.tokens} x {self.weight.rows} x {self.weight.columns}", str(self.weight.dtype)]
        words += [name for name in ("backward", "biased", "capped", *OPTIONAL) if getattr(self.flags, name)]
        words += ["batch_invariant"] * self.batch_invariant + ["recompute=False"] * self.flags.saves_exp
        words += [f"LoRA of rank {self.rank}"] * bool(self.rank)
        return f"{', '.join(words).replace('torch.', '')} on {self.hardware.arch}"


def describe(operands: Operands, request: Request, backward: bool) -> Problem:
    flags = Flags(
        backward=backward,
        biased=operands.bias is not None,
        scaled=request.scale != 1 and request.softcap is None,
        capped=request.softcap is not None,
        fast_tanh=request.softcap is not None and request.softcap <= FAST_TANH_MAX_CAP,
        entropy=int(request.entropy),
        mean_logprob=request.mean_logprob,
        log_collision=request.log_collision,
        num_sums=2 + len(request.optional_outputs),
        saves_exp=request.saves_exp,
        saved_exp_scale=SAVED_EXP_SCALE[operands.weight.dtype],
    )
    return Problem(
        tokens=rounded_rows(len(operands.hidden)),
        weight=matrix_of(operands.weight),
        rank=0 if operands.lora_b is None else operands.lora_b.shape[1],
        flags=flags,
        batch_invariant=request.batch_invariant,
        forced_backend=dict(decode(request.options_key).backend).get("logprobs"),
        hardware=plans.planned_hardware(operands.hidden.device, request.options_key),
        device=operands.hidden.device,
    )
