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
GROUP = 256  # classes: every tile of the logits divides such a run
PADDING = -1  # in a list of ids
DEFAULT_SCRATCH = 448 * 2**20
FAST_TANH_MAX_CAP = 64  # up to here a soft cap takes a cheaper tanh
MIN_CAP_TO_SAVE = 16  # the least softcap / temperature at which exponentials are saved
SAVED_EXP_SCALE = {torch.bfloat16: 1, torch.float16: 2**15}  # they are at most 1, and FP16 reaches past 2^15

# What a call makes of the logits. All but the first store them, for a block of tokens at a time.
STATISTICS = "statistics"  # the target's log-prob, and the like
AT_IDS = "at ids"  # log-probs at listed ids
TOP = "top"  # the largest log-probs
SUPPORT = "support"  # the logits themselves, at listed ids
SAMPLE = "sample"


class Operands(NamedTuple):
    hidden: Tensor  # [tokens, features]
    weight: Tensor  # [classes, features]
    bias: Tensor | None  # [classes]
    lora_xa: Tensor | None  # [tokens, rank] in FP32: scaling * input @ lora.a.T
    lora_b: Tensor | None  # [classes, rank]
    targets: Tensor  # [tokens]


class Wanted(NamedTuple):
    """Which gradients a backward pass makes."""

    hidden: bool
    weight: bool
    bias: bool
    lora_xa: bool
    lora_b: bool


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
    saves_exp: bool = False  # the forward pass keeps all exponentials, so that backward need not recompute the logits
    max_scratch: int = DEFAULT_SCRATCH
    task: str = STATISTICS
    trained: str = ""  # those fields of Wanted that may get a gradient, with "main_grad" in place of "weight" if set
    # The forward pass may keep the exponentials of the first classes in the memory of the weight's gradient, and those
    # of the next in scratch. These are the two counts of classes.
    kept_in_gradient: int = 0
    kept_in_scratch: int = 0
    early: bool = False  # or the forward pass makes the gradients, and backward only scales them
    # With a reduction, the call's result is one value in place of the statistics: see `losses`.
    reduction: str = ""
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    top: int = 0  # how many of the largest log-probs
    logprobs_mode: str = ""  # of a sample that lists those: one of `settings.LOGPROBS_MODES`

    @property
    def kept_classes(self) -> int:
        return self.kept_in_gradient + self.kept_in_scratch

    @property
    def trains_weight(self) -> bool:
        return "weight" in self.trained or "main_grad" in self.trained

    @property
    def differentiable(self) -> list[str]:
        """The results that get an upstream gradient. Under a reduction, "logprob" stands for its value."""
        if not self.reduction:
            return ["logprob", "logsumexp", *self.optional_outputs]
        return ["logprob", "entropy"] if self.entropy else ["logprob"]

    @property
    def is_reduced(self) -> bool:
        """To one number for all tokens."""
        return self.reduction in ("sum", "mean")

    @property
    def result_count(self) -> int:
        return len(self.differentiable) + (not self.reduction)  # `is_top` has no gradient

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
    stores_logits: bool = False
    stores_some: bool = False  # in place of that: only the rows of a tile that reach their floor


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
    task: str = STATISTICS

    @property
    def backward(self) -> bool:
        return self.flags.backward

    def __str__(self) -> str:
        words = [f"up to {self.tokens} x {self.weight.rows} x {self.weight.columns}", str(self.weight.dtype)]
        words += [name for name in ("backward", "biased", "capped", *OPTIONAL) if getattr(self.flags, name)]
        words += ["batch_invariant"] * self.batch_invariant + [self.task] * (self.task != STATISTICS)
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
        stores_logits=request.task != STATISTICS and not backward,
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
        task=request.task,
    )
