"""The steps that a route gives a schedule, and the records that they work on."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from halfwide.head.blocking import align_up
from halfwide.head.problem import ALIGN, Request
from halfwide.head.settings import Draws, Settings


def part(tensor: Tensor, rows: slice) -> Tensor:
    """`tensor[rows]`. A short loss waits for the host, where even a view of the whole takes microseconds."""
    return tensor if rows.start == 0 and rows.stop >= tensor.shape[0] else tensor[rows]


class Tokens(NamedTuple):
    """Tokens in packed order: those that are live come first, and the ignored ones after them."""

    order: Tensor  # [rows]: each row's token
    targets: Tensor  # [rows], int32
    row_params: Tensor  # forward: each row's exp2_scale. Backward: [rows, Coefficients]
    live_count: Tensor  # [1], int32: the count of live rows, which stays on the device


class Panel(NamedTuple):
    """The operands of a rectangle of the logits: some packed tokens by some consecutive classes."""

    hidden: Tensor  # [rows, features], zero past the live rows
    weight: Tensor  # [classes, features]
    bias: Tensor | None  # [classes], FP32 and dense
    lora_xa: Tensor | None  # [rows, K] and [classes, K], as `lora.split_factors` makes them
    lora_b: Tensor | None
    vocab_start: int  # the id of the first class
    # Where they are kept: 2^t * SAVED_EXP_SCALE in 16 bits, with t relative to a maximum for each ALIGN columns.
    saved_exp: Tensor | None  # [rows, classes rounded up to ALIGN]
    saved_max: Tensor | None  # [rows, classes / ALIGN]

    def cut(self, classes: slice) -> "Panel":
        """The same rows, and some of the classes, from a multiple of ALIGN on."""
        if classes.start == 0 and classes.stop == self.weight.shape[0]:
            return self
        start, end = classes.start, align_up(classes.stop)
        return Panel(
            hidden=self.hidden,
            weight=self.weight[classes],
            bias=None if self.bias is None else self.bias[classes],
            lora_xa=self.lora_xa,
            lora_b=None if self.lora_b is None else self.lora_b[classes],
            vocab_start=self.vocab_start + start,
            saved_exp=None if self.saved_exp is None else self.saved_exp[:, start:end],
            saved_max=None if self.saved_max is None else self.saved_max[:, start // ALIGN : end // ALIGN],
        )

    def with_rows(self, rows: slice, hidden: Tensor, lora_xa: Tensor | None) -> "Panel":
        """The same classes, and some of the rows, whose operands are given."""
        saved_exp = None if self.saved_exp is None else part(self.saved_exp, rows)
        saved_max = None if self.saved_max is None else part(self.saved_max, rows)
        return Panel(hidden, self.weight, self.bias, lora_xa, self.lora_b, self.vocab_start, saved_exp, saved_max)


class Saved(NamedTuple):
    """What the forward pass leaves for backward, besides the operands."""

    temperatures: Tensor  # [tokens]
    sums: Tensor  # [tokens, Sums], over all ranks
    exp: Tensor  # as in a Panel if all are kept, as `passes.kept` lays them out if some are, and otherwise empty
    max: Tensor
    more: Sequence[Tensor] = ()  # what only one schedule or task has

    def flat(self) -> list[Tensor]:
        return [self.temperatures, self.sums, self.exp, self.max, *self.more]

    @classmethod
    def of(cls, tensors: Sequence[Tensor]) -> "Saved":
        temperatures, sums, exp, row_max, *more = tensors
        return cls(temperatures, sums, exp, row_max, more)


class Stored(NamedTuple):
    """The FP32 logits of a block of tokens, after the scale and the cap."""

    logits: Tensor  # whole rows are `blocking.stored_width` wide, and a selector may write past their classes
    tile_sums: Tensor | None  # [rows, tiles, 2]: each tile's row_max and sum_exp, if the route has them
    tile_width: int
    classes: int


Visit = Callable[[slice, int, Stored], None]  # (a panel's rows, the first of its classes, their logits)


class Selector(Protocol):
    """The steps that pick classes from stored logits: `launch.selection`, and the module `reference_selection`."""

    def prepare(self, settings: Settings, count: int, device: torch.device, is_raw: bool) -> tuple[Tokens, Draws]:
        """Check the settings. All tokens are live, and keep their order. If `is_raw`, they sum at temperature 1."""

    def temper(self, stored: Stored, raw_sums: Tensor, draws: Draws) -> Tensor:
        """From sums at a temperature of 1, those that `draw` reads, at each row's own. It may rewrite the tiles'."""

    def draw(self, stored: Stored, sums: Tensor, draws: Draws, out: list[Tensor]) -> None:
        """Write each row's token, log-prob and truncated log-prob to `out`."""

    def rank(self, stored: Stored, sums: Tensor, draws: Draws, token: Tensor, mode: str, out: list[Tensor]) -> None:
        """After `draw`, write a `RankedSample`'s rank, ids and logprobs to `out`. In RAW mode `sums` are raw too."""

    def top_keys(self, stored: Stored, k: int, vocab_start: int, out: Tensor) -> None:
        """Fill out[rows, 3 * k] with `keys` in any order, among which are each row's k largest."""

    def update_top(self, chunk: Stored, vocab_start: int, top_keys: Tensor, floors: Tensor) -> None:
        """top_keys[rows, k] = the k largest of them and the chunk's, unsorted. It may raise `floors` to the k-th."""

    def take_listed(self, chunk: Stored, first: int, columns: Tensor, out: Tensor) -> None:
        """out[row, j] = the logit at columns[row, j], where that is in the chunk, which starts at `first`."""


class Steps(Protocol):
    """`launch.route.TritonSteps` runs these as kernels, and the module `reference` in plain PyTorch."""

    works_in_place: bool  # the `out` of `logit_gradient` may be the saved exponentials themselves
    workspace_size: int  # FP32 elements, for `dgrad`

    @property
    def selector(self) -> Selector: ...

    def pack(self, targets: Tensor, temperatures: Tensor, request: Request, check: bool, fill: float = 0) -> Tokens:
        """Put the live tokens first. With `check`, refuse a bad target or temperature.

        A positive `fill` is every token's temperature, and is written to the dense `temperatures`.
        """

    def gather(
        self, source: Tensor, tokens: Tokens, scales: Tensor | None, out: Tensor, cleared: Tensor | None = None
    ) -> None:
        """out[row] = scales[row] * source[order[row]], or zero past the live rows.

        It also zeroes `cleared`, which is FP32 in the shape of `out`.
        """

    def scatter(self, source: Tensor, order: Tensor, scales: Tensor | None, out: Tensor, staging: Tensor) -> None:
        """out[order[row]] = scales[row] * source[row]. It may overwrite `source`, and `staging`, which is 16-bit."""

    def logit_sums(self, tokens: Tokens, panel: Panel, request: Request, out: Tensor, cuts: Sequence[Panel]) -> None:
        """out[order[row]] = the row's Sums over the panel, whose bits don't follow `cuts`.

        Those are the panel's classes, in order and cut at multiples of GROUP. It fills their saved exponentials.
        """

    def store_logits(self, tokens: Tokens, panel: Panel, request: Request, out: Tensor, logits: Tensor) -> Stored:
        """As `logit_sums`, with the same bits. It writes the live rows of `logits`."""

    def scan_logits(
        self, tokens: Tokens, panel: Panel, request: Request, out: Tensor, width: int, floors: Tensor, visit: Visit
    ) -> None:
        """As `logit_sums`, with the same bits. It shows `visit` the logits in order, about `width` classes at a time.

        `floors` is [groups, rows], with dense rows. A live row's logits in a group are there if one reaches its floor.
        """

    def outputs(self, sums: Tensor, targets: Tensor, temperatures: Tensor, request: Request) -> list[Tensor]:
        """`losses.results` of `statistics.outputs`."""

    def coefficients(self, saved: Saved, grads: dict[str, Tensor], tokens: Tokens, request: Request) -> Tensor:
        """From the `grads` of `request.differentiable`: packed Coefficients, and zero past the live rows."""

    def logit_gradient(self, tokens: Tokens, panel: Panel, request: Request, out: Tensor) -> None:
        """out = the panel's dlogits in 16 bits, with zeros in the padding and in ignored rows that a GEMM may read."""

    def dgrad(self, dlogits: Tensor, b: Tensor, out: Tensor, live_count: Tensor, workspace: Tensor) -> None:
        """out[rows, N] += dlogits @ b[classes, N], in FP32."""

    def wgrad(self, dlogits: Tensor, b: Tensor, out: Tensor, live_count: Tensor, inv_scale: Tensor | None) -> None:
        """out[classes, N] = inv_scale * dlogits.T @ b[rows, N]. An FP32 `out` is added to instead."""
