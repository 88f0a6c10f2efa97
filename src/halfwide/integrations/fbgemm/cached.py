"""The cache of MANAGED_CACHING tables, under FBGEMM's names: `prefetch`, and the statistics."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import halfwide as hw
from halfwide.integrations.fbgemm import batches
from halfwide.integrations.fbgemm.arguments import RecordCacheMetrics
from halfwide.integrations.fbgemm.enums import UVMCacheStatsIndex
from halfwide.integrations.fbgemm.placed import PlacedTables
from halfwide.integrations.fbgemm.tables import Contents

_log = logging.getLogger(__name__)

# `cache_counters()` begins with FBGEMM's six statistics, in its order.
_STATS = len(UVMCacheStatsIndex)
_MISSED_ROWS, _BATCHES_WITH_MISSES, _BY_TABLE = map(
    hw.CacheStatistics._fields.index, ("missed_rows", "batches_with_misses", "missed_by_table")
)


class CachedTables(PlacedTables):
    """The module's own counters only grow. Each of FBGEMM's is their difference from an earlier copy, called a mark.

    The marks are "reset", "print" and "batch": taken at the last reset, at the last print, and before the last batch.
    """

    def _adopt_cache(self, cache: hw.Cache | None, gather: bool | None, metrics: RecordCacheMetrics) -> None:
        cached = [table for table, where in zip(self.tables, self.locations, strict=True) if where == "cached"]
        self.total_cache_hash_size = sum(rows for rows, _ in cached)
        self.max_D_cache = max((width for _, width in cached), default=0)
        self.gather_uvm_cache_stats = gather
        self.record_cache_metrics = metrics
        self._line_type = None if cache is None else cache.dtype
        self._marks_batches = bool(gather) and cache is not None
        self._start_counting()

    def _start_counting(self) -> None:
        self._marks: dict[str, Tensor] = {}
        self._prefetched = 0  # the batches that were prefetched and still wait for their forward
        self._counted_for = self._storage.dtype, self.current_device

    @property
    def lxu_cache_weights(self) -> Tensor:
        """With a cache, a meta tensor: it has the lines' shape and type, and can't write behind the module's back."""
        if self.cache_shape is None:
            return torch.zeros(0, 0, device=self.current_device)
        sets, ways = self.cache_shape
        return torch.empty(sets * ways, self.max_D_cache, dtype=self._line_type or self._storage.dtype, device="meta")

    @property
    def lxu_cache_state(self) -> Tensor:
        """A copy of the row in each line, or -1."""
        return self.steps.new_zeros(1) if self.cache_shape is None else self.cached_rows()

    def prefetch(  # type: ignore[override]
        self,
        indices: Tensor,
        offsets: Tensor,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
    ) -> None:
        """Bring a coming batch's rows into the cache, on the current stream.

        Args:
            indices: As for `forward`.
            offsets: As for `forward`.
            forward_stream: Unused, since events order all work on the cache.
            batch_size_per_feature_per_rank: As for `forward`.
        """
        super().prefetch(indices, offsets, batch_sizes=batches.as_lists(batch_size_per_feature_per_rank))

    @contextlib.contextmanager
    def around_batch(self, is_prefetch: bool) -> Iterator[None]:
        """Take the mark "batch" before rows are brought in: by a prefetch, or by a forward that has none waiting."""
        if not self._marks_batches:
            yield
        elif is_prefetch or not self._prefetched:
            before = self.cache_counters()
            yield
            self._marks["batch"] = before
            self._prefetched += is_prefetch
        else:
            self._prefetched -= 1
            yield

    def reset_cache_states(self) -> None:
        """Empty the cache without writing it back, and forget the batches that were prefetched."""
        super().reset_cache_states()
        self._prefetched = 0

    # Statistics

    def _counters(self, since: str | None = None) -> Tensor:
        if self.cache_shape is None:
            return self.steps.new_zeros(_BY_TABLE + len(self.tables))
        return self.cache_counters() - (self._marks.get(since, 0) if since else 0)

    def _need_stats(self, method: str) -> None:
        if not self.gather_uvm_cache_stats:
            raise RuntimeError(f"{method} needs gather_uvm_cache_stats=True")

    def get_uvm_cache_stats(self, use_local_cache: bool = False) -> Tensor:
        """The counts that `UVMCacheStatsIndex` names: since they were reset, or with `use_local_cache` of one batch."""
        self._need_stats("get_uvm_cache_stats")
        return self._counters("batch")[:_STATS].int() if use_local_cache else self._counters("reset")[:_STATS]

    def reset_uvm_cache_stats(self) -> None:
        """Start the counts of `get_uvm_cache_stats` from zero."""
        self._need_stats("reset_uvm_cache_stats")
        self._marks = dict.fromkeys(("reset", "batch", "print"), self._counters())

    def get_uvm_cache_print_state(self, use_local_cache: bool = False) -> list[int]:
        """The same counts, since the last call of this method. It waits for the device."""
        self._need_stats("get_uvm_cache_print_state")
        if use_local_cache:
            return self.get_uvm_cache_stats(use_local_cache).tolist()
        before = self._marks.get("print", 0)
        self._marks["print"] = self._counters()
        return (self._marks["print"] - before)[:_STATS].tolist()

    _get_uvm_cache_print_state = get_uvm_cache_print_state

    def print_uvm_cache_stats(self, use_local_cache: bool = False) -> None:
        """Log the means for a batch, at level INFO."""
        self._need_stats("print_uvm_cache_stats")
        counts = dict(zip(UVMCacheStatsIndex.__members__, self.get_uvm_cache_print_state(use_local_cache), strict=True))
        calls = counts.pop("num_calls")
        means = {name.removeprefix("num_"): count / max(1, calls) for name, count in counts.items()}
        if requested := counts["num_requested_indices"]:
            means["unique indices / requested indices"] = counts["num_unique_indices"] / requested
            means["unique misses / requested indices"] = counts["num_unique_misses"] / requested
        _log.info("[TBE=%s] uvm_cache_stats=%s", self.uuid, {"N_called": calls} | means)

    def get_cache_miss_counter(self) -> Tensor:
        """The batches that had a miss, and the distinct rows that they missed."""
        if not self.record_cache_metrics.record_cache_miss_counter:
            return self.steps.new_zeros(2)
        counters = self._counters()
        return torch.stack([counters[_BATCHES_WITH_MISSES], counters[_MISSED_ROWS]])

    def get_table_wise_cache_miss(self) -> Tensor:
        """The missed rows of each feature. Those of a shared table all count for its first feature."""
        if not self.record_cache_metrics.record_tablewise_cache_miss:
            return self.steps.new_zeros(0)
        by_table = self._counters()[_BY_TABLE:]
        none = self.steps.new_zeros(())
        owners = self.feature_table_map
        return torch.stack([by_table[table] if owners.index(table) == f else none for f, table in enumerate(owners)])

    @property
    def uvm_cache_stats(self) -> Tensor:
        """`get_uvm_cache_stats()`, or one zero without `gather_uvm_cache_stats`."""
        return self.get_uvm_cache_stats() if self.gather_uvm_cache_stats else self.steps.new_zeros(1)

    cache_miss_counter = property(get_cache_miss_counter)
    table_wise_cache_miss = property(get_table_wise_cache_miss)

    def cache_counters(self, reset: bool = False) -> Tensor:
        """As in `hw.nn.EmbeddingBags`. `reset` also resets FBGEMM's statistics."""
        counters = super().cache_counters(reset)
        if reset:
            self._marks = {}
        return counters

    def _describe(self) -> None:
        """Tables of another type or on another device have a new cache, which counts from zero."""
        if self._counted_for != (self._storage.dtype, self.current_device):
            self._start_counting()
        super()._describe()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start_counting()

    # Checkpoints

    def _descriptions(self) -> dict[str, Tensor]:
        # FBGEMM refuses lines of another shape than its own even with strict=False, so with a cache there is no entry.
        lines = {"lxu_cache_weights": self.lxu_cache_weights} if self.cache_shape is None else {}
        return super()._descriptions() | lines | {"table_wise_cache_miss": self.table_wise_cache_miss}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._buffers["table_wise_cache_miss"] = self.table_wise_cache_miss
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _contents(self, saved: dict[str, Tensor], assign: bool) -> Contents:
        contents = super()._contents(saved, assign)

        def finish() -> None:
            contents.finish()
            self._prefetched = 0
            if assign:  # it makes a new cache
                self._start_counting()

        return contents._replace(finish=finish)
