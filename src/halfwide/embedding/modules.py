"""`hw.nn.EmbeddingBags`."""

import contextlib
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch.arguments import as_integer, check_kind, check_tensor, check_tensors
from halfwide.dispatch.library import computes, outside_graph
from halfwide.embedding import batch, calls, gradients, homes, layout, ops, optimizers
from halfwide.embedding import bounds as bounds_checks
from halfwide.embedding.autograd import Context, LookUp
from halfwide.embedding.calls import Request
from halfwide.embedding.host.schedule import Visit
from halfwide.embedding.host.settings import COUNTER, Cache, CacheStatistics, CacheTensors
from halfwide.embedding.optimizers import SGD, Optimizer
from halfwide.embedding.problem import Host, Inputs, State
from halfwide.embedding.storage import Storage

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


def _check_learning_rate(rate: Tensor, own: Tensor) -> None:
    """Its value is not looked at, which would wait for its GPU."""
    check_tensor("learning_rate", rate)
    if rate.is_complex() or rate.dtype == torch.bool:
        raise TypeError(f"learning_rate must be a real number, got {rate.dtype}")
    if rate.numel() != 1 or (rate.is_meta and not own.is_meta):
        raise ValueError(f"learning_rate must hold one value, got shape {tuple(rate.shape)} on {rate.device}")


class EmbeddingBags(Storage):
    """Many embedding tables, looked up in one call and updated inside the backward pass.

    tables: (rows, width) of each.
    optimizer: one of `hw.optim`'s. With None, `weights` is a parameter and gets a gradient, `sparse` or dense.
    features: the table of each feature, where some share one.
    pooling: "sum", "mean" or "none".
    bounds: what an index outside its table does: "warn", "fatal" or "ignore".
    max_gradient: clamp each element of the output's gradient to this size.
    accumulate: let gradients wait for `step`.
    seed: of the stochastic rounding. By default it follows `torch.manual_seed`.
    locations: of all tables or of each: "device", "host" (pinned, and read directly) or "cached".
    cache: the `hw.Cache` of the "cached" tables.
    """

    def __init__(
        self,
        tables: Iterable[Sequence[int]],
        optimizer: Optimizer | None = _DEFAULT_OPTIMIZER,
        *,
        features: Iterable[int] | None = None,
        pooling: str = "sum",
        dtype: torch.dtype = torch.float32,
        out_dtype: torch.dtype = torch.float32,
        bounds: str = "warn",
        stochastic_rounding: bool = True,
        max_gradient: float | None = None,
        accumulate: bool = False,
        sparse: bool = False,
        seed: int | None = None,
        locations: str | Iterable[str] = "device",
        cache: Cache | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        super().__init__()
        shape = layout.make(tables, features, pooling, out_dtype, locations)
        rule = optimizers.rule_of(optimizer)._replace(
            max_gradient=None if max_gradient is None else optimizers.check_number("max_gradient", max_gradient),
            stochastic=bool(stochastic_rounding) and optimizer is not None,
        )
        _check_settings(shape, optimizer, dtype, bounds, accumulate, sparse)
        _check_cache(shape, optimizer, cache)
        check_kind("seed", seed, int | None, "an integer or None")
        self._layout, self._rule, self._optimizer = layout.encode(shape), optimizers.encode(rule), optimizer
        self._features, self._mean, self._bounds, self._sparse = len(shape.features), pooling == "mean", bounds, sparse
        self._pending = [] if accumulate else None
        self._watch = bounds_checks.watch(self)
        # Drawing a seed would shift the random numbers of every module that is built later.
        self._first_seed = torch.initial_seed() ^ zlib.crc32(repr(shape.tables).encode()) if seed is None else seed
        self._cache_settings = cache or Cache() if "cached" in shape.locations else None
        self._allocate(dtype, device)
        self.reset_parameters()

    @property
    def optimizer(self) -> Optimizer | None:
        """May be set to another of its kind. `lr` is only the initial learning rate: see `set_learning_rate`."""
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer | None) -> None:
        old, new = optimizers.decode(self._rule), optimizers.rule_of(optimizer)
        if new.name != old.name:
            raise ValueError(f"the state is that of {self._optimizer!r}, so the optimizer can't become {optimizer!r}")
        self._optimizer = optimizer
        self._rule = optimizers.encode(new._replace(max_gradient=old.max_gradient, stochastic=old.stochastic))

    def set_learning_rate(self, learning_rate: float | Tensor) -> None:
        """Takes effect from the next forward pass, in a compiled or captured one too."""
        if isinstance(learning_rate, Tensor):
            _check_learning_rate(learning_rate, self.learning_rate)
            self.learning_rate.copy_(learning_rate.detach().reshape(()), non_blocking=learning_rate.is_cuda)
        else:
            self.learning_rate.fill_(optimizers.check_number("learning_rate", learning_rate))

    def _state(self, weights: Tensor, host: Host | None) -> State:
        return State(weights, *self._moments, self._buffers["steps"], self._buffers["seed"], host)

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        *,
        batch_sizes: Sequence[Sequence[int]] | None = None,
        unique_rows: int | None = None,
    ) -> Tensor:
        """Bag `feature * batch + sample` holds `indices[offsets[bag] : offsets[bag + 1]]`.

        The result is [batch, the features' widths added up], or [indices, width] without pooling.

        batch_sizes: a batch size for each feature and rank. The result is then flat: by rank, feature and sample.
        unique_rows: at least the count of distinct rows. It shortens a sparse gradient.
        """
        check_tensors(("indices", "offsets"), indices, offsets)
        if per_sample_weights is not None:
            check_tensor("per_sample_weights", per_sample_weights)
            if not per_sample_weights.is_floating_point():
                raise TypeError(f"per_sample_weights must be a floating-point tensor, got {per_sample_weights.dtype}")
            per_sample_weights = per_sample_weights.float()
        if unique_rows is not None:
            unique_rows = as_integer("unique_rows", unique_rows, 0)
        request = self._request(None if batch_sizes is None else batch.flatten_sizes(batch_sizes, self._features))
        given = indices, offsets, per_sample_weights, request, unique_rows
        out: Tensor = outside_graph(self._look_up_on_host, *given) if self._has_host else self._look_up(*given)
        return out

    def _look_up(
        self,
        indices: Tensor,
        offsets: Tensor,
        sample_weights: Tensor | None,
        request: Request,
        unique_rows: int | None,
        host: Host | None = None,
        visit: Visit | None = None,
    ) -> Tensor:
        weights, fused = self._weights, self._optimizer is not None
        trained: Any = self._parameters[self.storage_names.anchor] if fused else weights
        faults: Any = self._buffers["faults"]
        wanted = trained.requires_grad or (sample_weights is not None and sample_weights.requires_grad)
        if not (wanted and torch.is_grad_enabled()):
            held = None if visit is None else visit.held
            inputs = Inputs(weights.detach(), self._directory, indices, offsets, sample_weights, None, host, held)
            return ops.look_up(inputs, faults, request)
        call = Context(
            self._state(weights, host) if fused else None,
            self._directory,
            indices,
            offsets,
            self._buffers["learning_rate"] if fused else None,
            faults,
            request,
            self._mean,
            self._pending,
            self._compact_directory,
            unique_rows,
            visit,
        )
        # A compiled graph can hold neither a list that outlives it nor a sparse tensor.
        if self._sparse or self._pending is not None:
            out: Tensor = outside_graph(LookUp.apply, trained, sample_weights, call)
        else:
            out = LookUp.apply(trained, sample_weights, call)
        return out

    def _look_up_on_host(
        self, indices: Tensor, offsets: Tensor, sample_weights: Tensor | None, request: Request, unique_rows: int | None
    ) -> Tensor:
        given = indices, offsets, sample_weights, request, unique_rows
        host = self._host if computes(self._weights, indices) else None
        if self._cache is None or host is None:
            return self._look_up(*given, host)
        inputs = Inputs(self._weights, self._directory, indices, offsets, None, None, host)
        return self._cache.forward(inputs, request, lambda visit: self._look_up(*given, host, visit))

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
        """
        check_tensors(("indices", "offsets"), indices, offsets)
        check_kind("stream", stream, torch.cuda.Stream | None, "a torch.cuda.Stream or None")
        if stream is not None and stream.device != self._weights.device:
            raise ValueError(f"stream is on {stream.device}, but the tables are on {self._weights.device}")
        request = self._request(None if batch_sizes is None else batch.flatten_sizes(batch_sizes, self._features))
        outside_graph(self._prefetch, indices, offsets, request, stream)

    def _prefetch(self, indices: Tensor, offsets: Tensor, request: Request, stream: torch.cuda.Stream | None) -> None:
        inputs = Inputs(self._weights, self._directory, indices, offsets, None, None, self._host)
        calls.measure_inputs(inputs, request)
        if self._cache is not None and computes(self._weights, indices):
            self._cache.prefetch(inputs, request, stream)

    @contextlib.contextmanager
    def _settled_cache(self) -> Iterator[CacheTensors]:
        if self._cache is None:
            raise RuntimeError("the module has no cache, as no table has the location 'cached'")
        self._cache.launch_waiting()
        with self._cache.turn():
            yield self._cache.tensors

    def cached_rows(self) -> Tensor:
        """[sets, ways]: the row in each line, numbered through the cached tables, or -1."""
        with self._settled_cache() as cache:
            rows = homes.find(layout.decode(self._layout), self._directory, cache.tags.view(-1), None)
            return rows.number.view(cache.tags.shape)

    def cache_counters(self, reset: bool = False) -> Tensor:
        """The numbers of `cache_statistics` as a tensor, which needs no wait for the device."""
        with self._settled_cache() as cache:
            counters = cache.counters.clone()
            if reset:
                cache.counters.zero_()
        return counters

    def cache_statistics(self, reset: bool = False) -> CacheStatistics:
        """Hits and misses since the cache was made, or since the last `reset`. This waits for the device."""
        numbers, totals = self.cache_counters(reset).tolist(), COUNTER["missed_by_table"]
        return CacheStatistics._make([*numbers[:totals], tuple(numbers[totals:])])

    def step(self) -> None:
        """With `accumulate`: update each row once, from all the backward passes since the last step."""
        if self._pending is None:
            raise RuntimeError("step() is for accumulate=True; without it, the backward pass has done the update")
        if self._pending:
            merged = gradients.merge(self._pending, layout.decode(self._layout).no_key, self.learning_rate)
            host, request = self._host, self._request()
            with self._cache.update(host, self._directory, request) if self._cache else contextlib.nullcontext():
                ops.update(self._state(self._weights, host), self._directory, merged, request)
            self._pending.clear()

    def check_bounds(self) -> None:
        """Wait for the device, then raise or warn if there is a fault that no call has reported yet."""
        if self._bounds != "ignore":
            bounds_checks.report(self._watch, self._bounds, int(self.faults))

    def extra_repr(self) -> str:
        shape = layout.decode(self._layout)
        return f"{shape}, {self._weights.dtype}, pooling={shape.pooling!r}, optimizer={self._optimizer}"
