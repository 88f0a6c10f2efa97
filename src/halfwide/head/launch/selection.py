"""The `triton` route's `steps.Selector`, whose kernels are the same on every backend."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch.buffers import make_allocator
from halfwide.dispatch.launcher import ceil_div
from halfwide.dispatch.recording import as_step
from halfwide.head import arguments, blocking
from halfwide.head.launch.portable import bind_small
from halfwide.head.problem import GROUP, Problem
from halfwide.head.settings import RAW, RULES, TRUNCATED, Draws, Reals, Settings, check_tensors
from halfwide.head.steps import Stored, Tokens
from halfwide.tiling.operands import rounded_rows

_TAKEN = 512  # entries, by one program of `take_listed`
_FEWEST_PLACES = 64


@as_step
def _assert_valid(is_valid: Tensor, rules: str, exp2_scales: Tensor, *settings: Any) -> None:
    """`is_valid` is what `write_settings` found. Only a CPU needs the `settings`."""
    if not is_valid.is_cpu:
        arguments.assert_on_gpu(is_valid, rules, exp2_scales)
    elif not is_valid:
        check_tensors(Settings(*settings), exp2_scales)  # it names the token


class TritonSelector:
    def __init__(self, problem: Problem, tile_width: int) -> None:
        from halfwide.head.kernels import ranking, sampling, scan, top

        self.new = make_allocator(problem.device)
        self.write_settings = functools.cache(lambda *kinds: bind_small(sampling.write_settings, problem, BLOCK=256))
        self.draw_tokens: Callable[..., None] = bind_small(sampling.draw_tokens, problem, blocking.SEARCH_LANES)
        self.temper_sums: Callable[..., None] = bind_small(ranking.temper_sums, problem, blocking.SEARCH_LANES)
        self.write_ranking: Callable[..., None] = bind_small(ranking.write_ranking, problem, blocking.SEARCH_LANES)
        self.collect_top: Callable[..., None] = bind_small(top.collect_top, problem, blocking.SEARCH_LANES)
        wave = problem.hardware.wave_size
        self.update = functools.cache(
            lambda places: bind_small(scan.update_top, problem, wave, TILE_N=tile_width, PLACES=places)
        )
        self.take: Callable[..., None] = bind_small(scan.take_listed, problem, BLOCK=_TAKEN)

    def _table(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        return self.new((rows, columns), (columns, 1), dtype)

    def prepare(self, settings: Settings, count: int, device: torch.device, is_raw: bool) -> tuple[Tokens, Draws]:
        *values, shares_seed = settings
        is_tensor = [isinstance(value, Tensor) for value in values]
        # The kernel takes each setting twice: as a tensor or None, and as a number.
        tensors = [value if isinstance(value, Tensor) else None for value in values]
        numbers = [0 if isinstance(value, Tensor) else value for value in values]
        order, targets, exp2_scales = (
            self.new((count,), (1,), own) for own in (torch.int64, torch.int32, torch.float32)
        )
        live_count, is_valid = (self.new((1,), (1,), torch.int32) for _ in range(2))
        tokens = Tokens(order, targets, exp2_scales, live_count)
        draws = Draws(self._table(count, len(Reals._fields), torch.float32), self._table(count, 4, torch.int64))
        scalars = *map(float, numbers[:3]), *numbers[3:], int(shares_seed), int(is_raw), count
        self.write_settings(*is_tensor)(1, *tokens, *draws, is_valid, *tensors, *scalars)
        if rules := [rule for name, rule in RULES.items() if isinstance(getattr(settings, name), Tensor)]:
            _assert_valid(is_valid, "; ".join(rules), exp2_scales, *settings if device.type == "cpu" else ())
        return tokens, draws

    def _rows(self, stored: Stored) -> tuple[Any, ...]:
        """The arguments of `search.open_row`."""
        logits, tile_sums, tile_width, classes = stored
        lists = self._table(logits.shape[0], ceil_div(classes, GROUP), torch.int32)
        return logits, tile_sums, lists, classes, tile_width, blocking.spill_depth(classes)

    def temper(self, stored: Stored, raw_sums: Tensor, draws: Draws) -> Tensor:
        rows, fields = raw_sums.shape
        sums = self._table(rows, fields, torch.float32)
        self.temper_sums(rows, *self._rows(stored), raw_sums, draws.reals, sums)
        return sums

    def draw(self, stored: Stored, sums: Tensor, draws: Draws, out: list[Tensor]) -> None:
        rows = stored.logits.shape[0]
        masses = self._table(rows, ceil_div(stored.classes, GROUP), torch.float32)
        self.draw_tokens(rows, *self._rows(stored), sums, *draws, masses, *out)

    def rank(self, stored: Stored, sums: Tensor, draws: Draws, token: Tensor, mode: str, out: list[Tensor]) -> None:
        _, ids, _ = out
        rows, k = ids.shape[0], ids.shape[1] - 1
        keys = self._table(rows, max(1, 3 * k), torch.int64)
        flags = int(mode == RAW), int(mode == TRUNCATED)
        self.write_ranking(rows, *self._rows(stored), sums, draws.reals, token, keys, *out, k, *flags)

    def top_keys(self, stored: Stored, k: int, vocab_start: int, out: Tensor) -> None:
        self.collect_top(stored.logits.shape[0], *self._rows(stored), out, k, vocab_start)

    def update_top(self, chunk: Stored, vocab_start: int, top_keys: Tensor, floors: Tensor) -> None:
        (rows, k), (logits, tile_sums, _, classes) = top_keys.shape, chunk
        strides = logits.stride(0), 0 if tile_sums is None else tile_sums.stride(0)
        update = self.update(max(_FEWEST_PLACES, rounded_rows(k)))
        update(rows, logits, tile_sums, top_keys, floors, classes, vocab_start, *strides, k)

    def take_listed(self, chunk: Stored, first: int, columns: Tensor, out: Tensor) -> None:
        scalars = chunk.classes, first, chunk.logits.stride(0), *columns.shape
        self.take(ceil_div(columns.numel(), _TAKEN), chunk.logits, columns, out, *scalars)
