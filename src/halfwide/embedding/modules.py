"""`hw.nn.EmbeddingBags`."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from halfwide.dispatch.library import outside_graph
from halfwide.dispatch.options import active
from halfwide.embedding import batch, checkpoint, gradients, layout, ops, optimizers
from halfwide.embedding import bounds as bounds_checks
from halfwide.embedding.autograd import Context, LookUp
from halfwide.embedding.calls import Request
from halfwide.embedding.optimizers import ELEMENT, MOMENTS, SGD, Optimizer
from halfwide.embedding.problem import Gradient, Inputs, State, moment_size

_DEFAULT_OPTIMIZER = SGD()
_INIT_ELEMENTS = 2**24


class StorageNames(NamedTuple):
    """What the module's tensors are called. A subclass may set others before it calls `__init__`."""

    weights: str = "weights"
    anchor: str = "anchor"
    first_moment: str = "first_moment"
    second_moment: str = "second_moment"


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


class EmbeddingBags(nn.Module):
    """Many embedding tables, looked up in one call and updated inside the backward pass.

    tables: (rows, width) of each.
    optimizer: one of `hw.optim`'s. With None, `weights` is a parameter and gets a gradient, `sparse` or dense.
    features: the table of each feature, where some share one.
    pooling: "sum", "mean" or "none".
    bounds: what an index outside its table does: "warn", "fatal" or "ignore".
    max_gradient: clamp each element of the output's gradient to this size.
    accumulate: let gradients wait for `step`.
    seed: of the stochastic rounding. By default it follows `torch.manual_seed`.
    """

    storage_names: StorageNames = StorageNames()
    learning_rate: Tensor
    steps: Tensor
    seed: Tensor
    faults: Tensor
    format: Tensor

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
        device: torch.device | str | int | None = None,
    ) -> None:
        super().__init__()
        shape = layout.make(tables, features, pooling, out_dtype)
        rule = optimizers.rule_of(optimizer)._replace(
            max_gradient=None if max_gradient is None else optimizers.check_number("max_gradient", max_gradient),
            stochastic=bool(stochastic_rounding) and optimizer is not None,
        )
        _check_settings(shape, optimizer, dtype, bounds, accumulate, sparse)
        if not isinstance(seed, int | None):
            raise TypeError(f"seed must be an integer or None, got {seed!r}")
        self._layout, self._rule, self._optimizer = layout.encode(shape), optimizers.encode(rule), optimizer
        self._features, self._mean, self._bounds, self._sparse = len(shape.features), pooling == "mean", bounds, sparse
        self._pending: list[Gradient] | None = [] if accumulate else None
        self._watch = bounds_checks.watch(self)
        # Drawing a seed would shift the random numbers of every module that is built later.
        self._first_seed = torch.initial_seed() ^ zlib.crc32(repr(shape.tables).encode()) if seed is None else seed

        weights = torch.empty((shape.no_key, *shape.widths) if sparse else shape.bases[-1], dtype=dtype, device=device)
        if optimizer is None:
            self.register_parameter(self.storage_names.weights, nn.Parameter(weights))
        else:
            self.register_buffer(self.storage_names.weights, weights)
            self.register_parameter(self.storage_names.anchor, nn.Parameter(weights.new_empty(0, dtype=torch.float32)))
        for name, kind in zip(self.storage_names[2:], MOMENTS[rule.name], strict=True):
            self.register_buffer(
                name, None if kind is None else weights.new_empty(moment_size(shape, kind), dtype=torch.float32)
            )
        self.register_buffer("learning_rate", weights.new_empty((), dtype=torch.float32))
        for name in ("steps", "seed", "faults"):
            self.register_buffer(name, weights.new_empty((), dtype=torch.int64))
        self.register_buffer("format", None)
        self._place_directories()
        self._reset_scalars()
        self.reset_parameters()

    @property
    def _weights(self) -> Tensor:
        # Here and below the dicts are read directly: `Module.__getattr__` takes a microsecond.
        weights: Any = (self._parameters if self._optimizer is None else self._buffers)[self.storage_names.weights]
        return weights  # type: ignore[no-any-return]

    @property
    def _moments(self) -> tuple[Tensor | None, Tensor | None]:
        return self._buffers[self.storage_names.first_moment], self._buffers[self.storage_names.second_moment]

    @property
    def _fp32_buffers(self) -> tuple[str, ...]:
        return self.storage_names.first_moment, self.storage_names.second_moment, "learning_rate"

    @property
    def tables(self) -> tuple[tuple[int, int], ...]:
        return layout.decode(self._layout).tables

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
            self.learning_rate.copy_(learning_rate.detach().reshape(()), non_blocking=learning_rate.is_cuda)
        else:
            self.learning_rate.fill_(optimizers.check_number("learning_rate", learning_rate))

    def _reset_format(self) -> None:
        described = checkpoint.describe(layout.decode(self._layout), optimizers.decode(self._rule).name)
        self.format = described.to(self._weights.device)

    def _reset_scalars(self) -> None:
        self.learning_rate.fill_(self._optimizer.lr if self._optimizer else 0.0)
        self.seed.fill_(self._first_seed % 2**63)
        self.steps.zero_()
        self._reset_format()
        self.faults.zero_()
        bounds_checks.restart(self._watch, 0)

    def reset_parameters(self) -> None:
        """Draw the weights from N(0, 1), as `nn.EmbeddingBag` does, and start the optimizer afresh."""
        weights = self._weights.detach().view(-1)
        if weights.dtype in layout.KERNEL_TYPES:
            weights.normal_()
        elif not weights.is_meta:
            for part in weights.split(_INIT_ELEMENTS):
                part.copy_(torch.randn(part.shape, device=part.device))
        for state in (*self._moments, self.steps):
            if state is not None:
                state.zero_()
        if self._pending:
            self._pending.clear()

    def _by_table(self, flat: Tensor, kind: str | None) -> list[Tensor]:
        if kind != ELEMENT:
            return list(flat.split([rows for rows, _ in self.tables]))
        parts = flat.detach().view(-1).split([rows * width for rows, width in self.tables])
        return [part.view(shape) for part, shape in zip(parts, self.tables, strict=True)]

    def table_weights(self) -> list[Tensor]:
        """A writable [rows, width] view of each table."""
        return self._by_table(self._weights, ELEMENT)

    def table_states(self) -> list[list[Tensor]]:
        """For each table, writable views of the moments that its optimizer keeps: [rows] or [rows, width]."""
        kinds = zip(self._moments, MOMENTS[optimizers.decode(self._rule).name], strict=True)
        moments = [self._by_table(flat, kind) for flat, kind in kinds if flat is not None]
        return [[moment[table] for moment in moments] for table in range(len(self.tables))]

    def _request(self, batch_sizes: list[int] | None = None) -> Request:
        return Request(batch_sizes, self._layout, self._rule, self._bounds, self._watch, active.token)

    def _state(self, weights: Tensor) -> State:
        return State(weights, *self._moments, self._buffers["steps"], self._buffers["seed"])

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
        if not isinstance(indices, Tensor) or not isinstance(offsets, Tensor):
            raise TypeError(f"indices and offsets must be tensors, got {type(indices)} and {type(offsets)}")
        if per_sample_weights is not None:
            if not isinstance(per_sample_weights, Tensor) or not per_sample_weights.is_floating_point():
                kind = getattr(per_sample_weights, "dtype", type(per_sample_weights))
                raise TypeError(f"per_sample_weights must be a floating-point tensor, got {kind}")
            per_sample_weights = per_sample_weights.float()
        if unique_rows is not None and unique_rows < 0:
            raise ValueError(f"unique_rows can't be negative, got {unique_rows}")
        request = self._request(None if batch_sizes is None else batch.flatten_sizes(batch_sizes, self._features))
        weights, fused = self._weights, self._optimizer is not None
        trained: Any = self._parameters[self.storage_names.anchor] if fused else weights
        faults: Any = self._buffers["faults"]
        wanted = trained.requires_grad or (per_sample_weights is not None and per_sample_weights.requires_grad)
        if not (wanted and torch.is_grad_enabled()):
            inputs = Inputs(weights.detach(), self._directory, indices, offsets, per_sample_weights, None)
            return ops.look_up(inputs, faults, request)
        call = Context(
            self._state(weights) if fused else None,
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
        )
        # A compiled graph can hold neither a list that outlives it nor a sparse tensor.
        if self._sparse or self._pending is not None:
            out: Tensor = outside_graph(LookUp.apply, trained, per_sample_weights, call)
        else:
            out = LookUp.apply(trained, per_sample_weights, call)
        return out

    def step(self) -> None:
        """With `accumulate`: update each row once, from all the backward passes since the last step."""
        if self._pending is None:
            raise RuntimeError("step() is for accumulate=True; without it, the backward pass has done the update")
        if self._pending:
            merged = gradients.merge(self._pending, layout.decode(self._layout).no_key, self.learning_rate)
            ops.update(self._state(self._weights), self._directory, merged, self._request())
            self._pending.clear()

    def check_bounds(self) -> None:
        """Wait for the device, then raise or warn if there is a fault that no call has reported yet."""
        if self._bounds != "ignore":
            bounds_checks.report(self._watch, self._bounds, int(self.faults))

    def extra_repr(self) -> str:
        shape = layout.decode(self._layout)
        return f"{shape}, {self._weights.dtype}, pooling={shape.pooling!r}, optimizer={self._optimizer}"

    def _place_directories(self) -> None:
        shape, device = layout.decode(self._layout), self._weights.device
        self._directory = layout.directory(shape, device)
        self._compact_directory = layout.directory(gradients.compact_layout(shape), device) if self._sparse else None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`half()` and its like cast the tables, and must leave the optimizer's state in FP32."""
        kept = [self._buffers[name] for name in self._fp32_buffers]
        was_meta = self.steps.is_meta

        def convert(tensor: Tensor) -> Tensor:
            if any(tensor is state for state in kept) or not tensor.is_floating_point():
                sample = fn(tensor.new_empty(0))
                if sample.dtype != tensor.dtype:
                    return tensor.to(sample.device)
            return fn(tensor)

        super()._apply(convert, recurse)
        if self._directory.device != self._weights.device:
            self._place_directories()
        if was_meta:
            self._reset_scalars()
        return self

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        return state | {"_watch": bounds_checks.reported(self._watch)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_watch": bounds_checks.watch(self, state["_watch"])})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        own = {name: tensor for name, tensor in (self._parameters | self._buffers).items() if tensor is not None}
        saved = {name: state_dict[prefix + name] for name in own if prefix + name in state_dict}
        if reason := checkpoint.refusal(saved, own, layout.decode(self._layout), optimizers.decode(self._rule).name):
            args[-1].append(f"nothing was loaded into {prefix.rstrip('.') or type(self).__name__}: {reason}")
            return
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._reset_format()
        for name in self._fp32_buffers:  # `assign=True` keeps the saved tensors as they are
            if (state := self._buffers[name]) is not None:
                self._buffers[name] = state.float().contiguous()
        if self._directory.device != self._weights.device:
            self._place_directories()
        if self._pending:
            self._pending.clear()
        if not self.faults.is_meta:
            bounds_checks.restart(self._watch, int(self.faults))
