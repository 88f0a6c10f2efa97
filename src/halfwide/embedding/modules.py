"""`hw.nn.EmbeddingBags`: its arguments, its lookups, and access to its tables. `storage.py` names its layers."""

import contextlib
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch import transforms
from halfwide.dispatch.arguments import as_integer, check_kind, check_tensor, check_tensors
from halfwide.dispatch.library import computes, outside_graph
from halfwide.embedding import batch, calls, layout, ops, optimizers
from halfwide.embedding import bounds as bounds_checks
from halfwide.embedding.autograd import Call, LookUp, TracedLookUp, look_up_for_export, table_views
from halfwide.embedding.calls import Request
from halfwide.embedding.eager import FusedLookUp, replayed
from halfwide.embedding.host import ops as host_ops
from halfwide.embedding.host.schedule import Visit
from halfwide.embedding.host.settings import COUNTER, Cache, CacheStatistics, CacheTensors
from halfwide.embedding.optimizers import SGD, Optimizer, StateDtype
from halfwide.embedding.problem import HostTables, Inputs
from halfwide.embedding.reference import row_placement
from halfwide.embedding.training.tables import MAX_ACCUMULATED, TrainedTables

T = TypeVar("T")

_DEFAULT_OPTIMIZER = SGD()


def _check_settings(
    shape: layout.Layout, optimizer: Optimizer | None, dtype: torch.dtype, bounds: str, accumulate: bool, sparse: bool
) -> None:
    if dtype not in layout.TABLE_TYPES:
        raise TypeError(f"dtype must be one of {layout.TABLE_TYPES}, got {dtype!r}")
    if bounds not in bounds_checks.MODES:
        raise ValueError(f"bounds must be one of {bounds_checks.MODES}, got {bounds!r}")
    if optimizer is None and accumulate:
        raise ValueError("accumulate needs a fused optimizer; with optimizer=None, weights.grad accumulates by itself")
    if optimizer is None and dtype not in layout.KERNEL_TYPES:
        raise TypeError(f"{dtype} tables need a fused optimizer, since torch can't add gradients of that type")
    if sparse and optimizer is not None:
        raise ValueError(f"sparse needs optimizer=None, since a fused optimizer leaves no gradient; got {optimizer!r}")
    if sparse and len(shape.widths) > 1:
        raise ValueError(f"a sparse gradient needs tables of one width, got {shape.widths}")


def _check_cache(shape: layout.Layout, optimizer: Optimizer | None, cache: Cache | None) -> None:
    if optimizer is None and any(shape.on_host):
        raise ValueError("tables in host memory need a fused optimizer, since their gradient would be as large as they")
    check_kind("cache", cache, Cache | None, "a halfwide.Cache or None")
    if cache is not None and "cached" not in shape.locations:
        raise ValueError(f"cache is given, but no table has the location 'cached': got {sorted(set(shape.locations))}")


def _check_not_exported() -> None:
    if _compat.in_export():
        raise NotImplementedError(
            "an exported graph can't hold tables in host memory; load the state dict into a module with "
            "locations='device', and export that"
        )


def _check_not_jit_traced(subject: str, advice: str) -> None:
    if _compat.in_jit_trace():
        raise NotImplementedError(f"torch.jit.trace can't record {subject}; use torch.compile, or {advice}")


def default_seed(shape: layout.Layout) -> int:
    """Drawing a seed would shift the random numbers of every module that is built later."""
    return torch.initial_seed() ^ zlib.crc32(repr(shape.tables).encode())


class EmbeddingBags(TrainedTables):
    """Many embedding tables, looked up in one call and updated inside the backward pass.

    Args:
        tables: (rows, width) of each. Widths are 1 to 4096.
        optimizer: One of `hw.optim`'s. With None, `weights` is a parameter and gets an ordinary gradient.
        features: The table of each feature, where some share one. By default each table has one feature.
        pooling: "sum", "mean", or "none", which needs tables of one width.
        dtype: Of the tables: FP32, FP16 or BF16, or on the slow `torch` route FP8.
        out_dtype: Of the output: FP32, FP16 or BF16.
        state_dtype: Of the optimizer's moments: FP32 or BF16, or a pair of them for the first and the second.
        bounds: What an index outside its table does: "fatal", "warn" or "ignore".
        stochastic_rounding: Round the updated rows of a narrow table without bias.
        max_gradient: Clamp each element of the output's gradient to this size.
        accumulate: Let gradients wait for `step`.
        max_accumulated: The backward passes that may wait for one step, here or under a `TableOptimizer`.
        sparse: With `optimizer=None` and one width, make the gradient a sparse COO tensor.
        seed: Of the stochastic rounding. By default it follows `torch.manual_seed`.
        locations: Of all tables or of each: "device", "host" (pinned memory, read directly) or "cached".
        cache: The `hw.Cache` of the "cached" tables.
        device: The device that looks the rows up.

    Raises:
        TypeError, ValueError: An argument is of the wrong kind or out of range, or doesn't suit another.
        torch.OutOfMemoryError: The tables don't fit.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        tables: Iterable[Sequence[int]],
        optimizer: Optimizer | None = _DEFAULT_OPTIMIZER,
        *,
        features: Iterable[int] | None = None,
        pooling: str = "sum",
        dtype: torch.dtype = torch.float32,
        out_dtype: torch.dtype = torch.float32,
        state_dtype: StateDtype = torch.float32,
        bounds: str = "fatal",
        stochastic_rounding: bool = True,
        max_gradient: float | None = None,
        accumulate: bool = False,
        max_accumulated: int = MAX_ACCUMULATED,
        sparse: bool = False,
        seed: int | None = None,
        locations: str | Iterable[str] = "device",
        cache: Cache | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        shape = layout.make(tables, features, pooling, out_dtype, locations)
        rule = optimizers.rule_of(optimizer)._replace(
            max_gradient=None if max_gradient is None else optimizers.check_number("max_gradient", max_gradient),
            stochastic=bool(stochastic_rounding) and optimizer is not None,
        )
        _check_settings(shape, optimizer, dtype, bounds, accumulate, sparse)
        _check_cache(shape, optimizer, cache)
        check_kind("seed", seed, int | None, "an integer or None")
        max_accumulated = as_integer("max_accumulated", max_accumulated, 1)
        if seed is None:
            seed = default_seed(shape)
        cache = cache or Cache() if "cached" in shape.locations else None
        super().__init__(
            shape,
            optimizer,
            rule,
            bounds_mode=bounds,
            sparse=sparse,
            seed=seed,
            cache=cache,
            dtype=dtype,
            state_dtypes=optimizers.state_dtypes(state_dtype, optimizer),
            device=device,
        )
        self._accumulates, self._max_accumulated = bool(accumulate), max_accumulated
        self._features = len(shape.features)
        self._mean = pooling == "mean"
        self.reset_parameters()

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        *,
        batch_sizes: Sequence[Sequence[int]] | None = None,
        unique_rows: int | None = None,
    ) -> Tensor:
        """Look up and pool a batch. Bag `feature * batch + sample` holds `indices[offsets[bag] : offsets[bag + 1]]`.

        Args:
            indices: [lookups], int32 or int64, counted from 0 in each table. -1 reads nothing.
            offsets: [features * batch + 1], int32 or int64.
            per_sample_weights: [lookups], which scale the rows before pooling.
            batch_sizes: A batch size for each feature and rank, as [feature][rank].
            unique_rows: At least the count of distinct rows. It shortens a sparse gradient.

        Returns:
            [batch, the features' widths added up] of `out_dtype`, or [lookups, width] without pooling. With
            `batch_sizes` a pooled result is flat: by rank, feature and sample.

        Raises:
            TypeError, ValueError: A type, shape or device doesn't suit the module.
            IndexError: Under `bounds="fatal"`, this batch on a CPU, or an earlier one on a GPU, was out of bounds.
        """
        if per_sample_weights is not None:
            check_tensor("per_sample_weights", per_sample_weights)
            if not per_sample_weights.is_floating_point():
                raise TypeError(f"per_sample_weights must be a floating-point tensor, got {per_sample_weights.dtype}")
            per_sample_weights = per_sample_weights.float()
        if unique_rows is not None:
            unique_rows = as_integer("unique_rows", unique_rows, 0)
        if (
            batch_sizes is None
            and (out := replayed(self, self._layout, indices, offsets, per_sample_weights)) is not None
        ):
            return out
        check_tensors(("indices", "offsets"), indices, offsets)
        if self._directory.device != self._weights.device:
            outside_graph(self._adopt_loaded_tensors)
        request = self._request(None if batch_sizes is None else batch.flatten_sizes(batch_sizes, self._features))
        given = indices, offsets, per_sample_weights, request, unique_rows
        return self._look_up_on_host(*given) if self._has_host else self._look_up(*given)

    def _look_up(
        self,
        indices: Tensor,
        offsets: Tensor,
        sample_weights: Tensor | None,
        request: Request,
        unique_rows: int | None,
        host: HostTables | None = None,
        visit: Visit | None = None,
    ) -> Tensor:
        weights, is_fused = self._weights, self._optimizer is not None
        is_eager = not torch.compiler.is_compiling() and computes(weights, indices)
        trained = self._anchor if is_fused else weights
        records = torch.is_grad_enabled()
        if is_fused and is_eager and records:
            self._check_may_train(trained)
        faults: Any = self._buffers["faults"]
        held = None if visit is None else visit.held
        wanted = trained.requires_grad or (sample_weights is not None and sample_weights.requires_grad)
        if not (wanted and records):
            if is_fused and is_eager:
                self._ledger.note_read()
            inputs = Inputs(weights.detach(), self._directory, indices, offsets, sample_weights, None, host, held)
            return ops.look_up(inputs, faults, request)

        if is_eager:
            _check_not_jit_traced("a lookup of halfwide's that needs a gradient", "trace under torch.no_grad()")
        rate = self._buffers["learning_rate"] if is_fused else None
        inputs = Inputs(weights, self._directory, indices, offsets, None, rate, host, held)
        call = Call(inputs, faults, request, self._mean)
        if is_fused and is_eager:
            out: Tensor = FusedLookUp.apply(trained, sample_weights, call, self, visit)
        elif _compat.in_export():
            out = look_up_for_export(trained, sample_weights, call)
        elif is_fused:
            out = TracedLookUp.apply(trained, sample_weights, call, self._token, not self._updates_each_call)
        elif self._sparse:  # a compiled graph can't hold a sparse tensor
            out = outside_graph(LookUp.apply, trained, sample_weights, call, self._compact_directory, unique_rows, True)
        else:
            out = LookUp.apply(trained, sample_weights, call, None, None, True)
        return out

    def _look_up_on_host(
        self, indices: Tensor, offsets: Tensor, sample_weights: Tensor | None, request: Request, unique_rows: int | None
    ) -> Tensor:
        if torch.compiler.is_compiling():
            return self._trace_on_host(indices, offsets, sample_weights, request)
        if not computes(self._weights, indices):
            return self._look_up(indices, offsets, sample_weights, request, unique_rows)
        # No operator is called, so nothing else would see to these.
        _check_not_jit_traced("tables in host memory", "load the state dict into a module with locations='device'")
        transforms.check_no_func_transform(LookUp.op)
        transforms.check_no_tangent(LookUp.op, [sample_weights])
        indices, offsets = batch.plain("indices", indices), batch.plain("offsets", offsets)
        if sample_weights is not None:
            sample_weights = batch.plain("per_sample_weights", sample_weights)
        given = (indices, offsets, sample_weights, request, unique_rows)
        host = self._host
        inputs = Inputs(self._weights, self._directory, indices, offsets, None, None, host)
        return self._through_cache(inputs, request, lambda visit: self._look_up(*given, host, visit))

    def _through_cache(self, inputs: Inputs, request: Request, look_up: Callable[[Visit | None], T]) -> T:
        return look_up(None) if self._cache is None else self._cache.forward(inputs, request, look_up)

    def _trace_on_host(
        self, indices: Tensor, offsets: Tensor, sample_weights: Tensor | None, request: Request
    ) -> Tensor:
        _check_not_exported()
        if self._buffers[self.storage_names.host_weights] is not self._own_host_weights:
            # A compiled `functional_call` swaps buffers only while it is traced, so an operator would read our own.
            return outside_graph(self._look_up_on_host, indices, offsets, sample_weights, request, None)
        faults: Any = self._buffers["faults"]
        wanted = self._anchor.requires_grad or (sample_weights is not None and sample_weights.requires_grad)
        if not (wanted and torch.is_grad_enabled()):
            inputs = Inputs(self._weights.detach(), self._directory, indices, offsets, sample_weights, None)
            return host_ops.look_up(self._host_token, inputs, faults, request)
        inputs = Inputs(self._weights, self._directory, indices, offsets, None, self._buffers["learning_rate"])
        call = Call(inputs, faults, request, self._mean, self._host_token)
        out: Tensor = TracedLookUp.apply(self._anchor, sample_weights, call, self._token, not self._updates_each_call)
        return out

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        *,
        batch_sizes: Sequence[Sequence[int]] | None = None,
        stream: torch.cuda.Stream | None = None,
    ) -> None:
        """Bring a coming batch's rows into the cache, on `stream` or else on the module's own.

        It starts after what is now in the current stream, and overlaps what is added to it later.

        Args:
            indices, offsets, batch_sizes: As `forward` will get them.
            stream: A stream of the tables' device. Giving one breaks a compiled graph.

        Raises:
            TypeError, ValueError: As in `forward`, or the stream is of another device.
            RuntimeError: Too many prefetched batches already wait for their forward pass.
        """
        check_tensors(("indices", "offsets"), indices, offsets)
        check_kind("stream", stream, torch.cuda.Stream | None, "a torch.cuda.Stream or None")
        if stream is not None and stream.device != self._weights.device:
            raise ValueError(f"stream is on {stream.device}, but the tables are on {self._weights.device}")
        if self._directory.device != self._weights.device:
            outside_graph(self._adopt_loaded_tensors)
        request = self._request(None if batch_sizes is None else batch.flatten_sizes(batch_sizes, self._features))
        if stream is not None or not torch.compiler.is_compiling():  # no operator can take a stream
            outside_graph(self._prefetch, indices, offsets, request, stream)
        elif self._cache_settings is not None:
            _check_not_exported()
            host_ops.prefetch(self._host_token, indices, offsets, request)

    def _prefetch(self, indices: Tensor, offsets: Tensor, request: Request, stream: torch.cuda.Stream | None) -> None:
        inputs = Inputs(self._weights, self._directory, indices, offsets, None, None, self._host)
        calls.measure_inputs(inputs, request)
        if self._cache is not None and computes(self._weights, indices):
            inputs = inputs._replace(indices=batch.plain("indices", indices), offsets=batch.plain("offsets", offsets))
            self._cache.prefetch(inputs, request, stream)

    def check_bounds(self) -> None:
        """Wait for the device, then raise `IndexError` or warn if there is a fault that no call has reported yet."""
        self._report_faults(wait=True)

    def flush(self) -> None:
        """Write the cache's dirty lines to the tables, and keep them."""
        outside_graph(self._flush, False)

    def reset_cache_states(self) -> None:
        """Empty the cache without writing it: updates since the last `flush` are lost."""
        if self._cache is not None:
            self._cache.forget()

    def _before_lending(self) -> None:
        self._report_faults(wait=self._bounds == "fatal")
        self._ledger.has_lent_views = True
        self._flush(True)

    def table_weights(self) -> list[Tensor]:
        """A writable [rows, width] view of each table. With a cache, it is up to date until the next call.

        With `optimizer=None`, gradients flow through the views to `weights`, so one can be a tied head.
        """
        if self._weights.requires_grad and torch.is_grad_enabled():
            return table_views(self._weights, self.tables)
        outside_graph(self._before_lending)
        return self._table_views()

    def table_states(self) -> list[list[Tensor]]:
        """For each table, writable views of the moments that its optimizer keeps: [rows] or [rows, width]."""
        outside_graph(self._report_faults, self._bounds == "fatal")
        moments = [self._by_table(family) for family in self._moment_families if family.kind]
        return [[moment[table] for moment in moments] for table in range(len(self.tables))]

    @contextlib.contextmanager
    def _settled_cache(self) -> Iterator[CacheTensors]:
        if self._cache is None:
            raise RuntimeError("the module has no cache, as no table has the location 'cached'")
        self._cache.launch_waiting()
        with self._cache.turn():
            yield self._cache.tensors

    def cached_rows(self) -> Tensor:
        """[sets, ways]: the row in each line, numbered through the cached tables, or -1. It needs a cache."""
        with self._settled_cache() as cache:
            rows = row_placement.find(layout.decode(self._layout), self._directory, cache.tags.view(-1), None)
            return rows.number.view(cache.tags.shape)

    def cache_counters(self, reset: bool = False) -> Tensor:
        """The numbers of `cache_statistics` as one int64 tensor, which needs no wait for the device."""
        with self._settled_cache() as cache:
            counters = cache.counters.clone()
            if reset:
                cache.counters.zero_()
        return counters

    def cache_statistics(self, reset: bool = False) -> CacheStatistics:
        """Hits and misses since the cache was made, or since the last `reset`. This waits for the device.

        Args:
            reset: Start the counts again from zero afterwards.

        Raises:
            RuntimeError: The module has no cache.
        """
        numbers, totals = self.cache_counters(reset).tolist(), COUNTER["missed_by_table"]
        return CacheStatistics._make([*numbers[:totals], tuple(numbers[totals:])])

    def extra_repr(self) -> str:
        shape = layout.decode(self._layout)
        return f"{shape}, {self._weights.dtype}, pooling={shape.pooling!r}, optimizer={self._settings()}"
