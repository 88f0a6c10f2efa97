"""The tensors of `hw.nn.EmbeddingBags`: making, viewing, moving, saving and loading them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from halfwide import hardware
from halfwide.dispatch import options
from halfwide.dispatch.arguments import as_device
from halfwide.dispatch.library import computes, outside_graph
from halfwide.embedding import bounds, calls, checkpoint, gradients, layout, optimizers
from halfwide.embedding.calls import Request
from halfwide.embedding.checkpoint import Family
from halfwide.embedding.host import memory, settings
from halfwide.embedding.host.schedule import Schedule
from halfwide.embedding.optimizers import ELEMENT, MOMENTS, Optimizer
from halfwide.embedding.problem import Gradient, Host, moment_sizes

_INIT_ELEMENTS = 2**24


class StorageNames(NamedTuple):
    """What the module's tensors are called. A subclass may set others before it calls `__init__`."""

    weights: str = "weights"
    anchor: str = "anchor"
    first_moment: str = "first_moment"
    second_moment: str = "second_moment"
    host_weights: str = "host_weights"
    host_first_moment: str = "host_first_moment"
    host_second_moment: str = "host_second_moment"


class Storage(nn.Module):
    storage_names: StorageNames = StorageNames()
    learning_rate: Tensor
    steps: Tensor
    seed: Tensor
    faults: Tensor
    format: Tensor

    _layout: str
    _rule: str
    _optimizer: Optimizer | None
    _bounds: str
    _sparse: bool
    _pending: list[Gradient] | None
    _watch: int
    _first_seed: int
    _has_host: bool = False
    _cache_settings: settings.Cache | None = None
    _cache: Schedule | None = None

    def _allocate(self, dtype: torch.dtype, device: torch.device | str | int | None) -> None:
        shape, names = layout.decode(self._layout), self.storage_names
        self._has_host = any(shape.on_host)
        place = torch.empty(0, device=as_device(device)).device
        self._with_cache(dtype, place)  # its limits are checked before any table is made
        size = (shape.no_key, *shape.widths) if self._sparse else (shape.elements[0],)
        weights = torch.empty(size, dtype=dtype, device=place)
        if self._optimizer is None:
            self.register_parameter(names.weights, nn.Parameter(weights))
        else:
            self.register_buffer(names.weights, weights)
            self.register_parameter(names.anchor, nn.Parameter(weights.new_empty(0, dtype=torch.float32)))
        on_host = memory.allocate(shape.elements[1], dtype, place) if self._has_host else None
        self.register_buffer(names.host_weights, on_host)
        for family in self._families[1:]:
            near, far = moment_sizes(shape, family.kind)
            self.register_buffer(family.name, None if near is None else weights.new_empty(near, dtype=torch.float32))
            self.register_buffer(family.host_name, None if far is None else memory.allocate(far, torch.float32, place))
        self.register_buffer("learning_rate", weights.new_empty((), dtype=torch.float32))
        for name in ("steps", "seed", "faults"):
            self.register_buffer(name, weights.new_empty((), dtype=torch.int64))
        self.register_buffer("format", None)
        self._follow_weights()
        self._reset_scalars()

    @property
    def _weights(self) -> Tensor:
        # Here and below the dicts are read directly: `Module.__getattr__` takes a microsecond.
        weights: Any = (self._parameters if self._optimizer is None else self._buffers)[self.storage_names.weights]
        return weights  # type: ignore[no-any-return]

    @property
    def _moments(self) -> tuple[Tensor | None, Tensor | None]:
        return self._buffers[self.storage_names.first_moment], self._buffers[self.storage_names.second_moment]

    @property
    def _families(self) -> tuple[Family, Family, Family]:
        names, (first, second) = self.storage_names, MOMENTS[optimizers.decode(self._rule).name]
        return (
            Family(names.weights, names.host_weights, ELEMENT),
            Family(names.first_moment, names.host_first_moment, first),
            Family(names.second_moment, names.host_second_moment, second),
        )

    @property
    def _host_buffers(self) -> dict[str, Any]:
        names = [family.host_name for family in self._families if family.kind == ELEMENT and self._has_host]
        return {name: self._buffers[name] for name in names}

    @property
    def _host(self) -> Host | None:
        if not self._has_host:
            return None
        buffers = self._host_buffers
        tensors: Any = [buffers.get(family.host_name) for family in self._families]
        return Host._make([*tensors, self._cache and self._cache.tensors, self._buffers["seed"]])

    @property
    def _fp32_buffers(self) -> tuple[str, ...]:
        return self.storage_names.first_moment, self.storage_names.second_moment, "learning_rate"

    @property
    def tables(self) -> tuple[tuple[int, int], ...]:
        return layout.decode(self._layout).tables

    @property
    def locations(self) -> tuple[str, ...]:
        return layout.decode(self._layout).locations

    @property
    def cache_shape(self) -> tuple[int, int] | None:
        """Sets and ways."""
        cache = layout.decode(self._layout).cache
        return cache and (cache.sets, cache.ways)

    def _request(self, batch_sizes: list[int] | None = None) -> Request:
        return Request(batch_sizes, self._layout, self._rule, self._bounds, self._watch, options.active.token)

    def _with_cache(self, dtype: torch.dtype, device: torch.device) -> layout.Layout:
        shape = layout.decode(self._layout)
        if self._cache_settings is None:
            return shape
        card = hardware.to_plan_for(device, options.decode(options.active.token).target)
        return replace(shape, cache=settings.geometry(self._cache_settings, shape, dtype, card))

    def _follow_weights(self) -> None:
        """Make the directories and an empty cache for the weights' device and type."""
        device = self._weights.device
        shape = self._with_cache(self._weights.dtype, device)
        self._layout, self._directory = layout.encode(shape), layout.directory(shape, device)
        self._compact_directory = layout.directory(gradients.compact_layout(shape), device) if self._sparse else None
        if shape.cache is not None:
            self._cache = None  # two might not fit
            with torch.inference_mode(False):
                self._cache = Schedule(settings.make_tensors(shape, shape.cache, device))

    def _reset_format(self) -> None:
        described = checkpoint.describe(layout.decode(self._layout), optimizers.decode(self._rule).name)
        self.format = described.to(self._weights.device)

    def _reset_scalars(self) -> None:
        self.learning_rate.fill_(self._optimizer.lr if self._optimizer else 0.0)
        self.seed.fill_(self._first_seed % 2**63)
        self.steps.zero_()
        self._reset_format()
        self.faults.zero_()
        bounds.restart(self._watch, 0)

    def _flush(self, lending: bool) -> None:
        if self._cache is not None and computes(self._weights, self._weights):
            with self._cache.turn():
                calls.flush(self._host, self._directory, self._request(), reread=False)
                self._cache.lent |= lending

    def flush(self) -> None:
        """Write the cache's dirty lines to the tables, and keep them."""
        outside_graph(self._flush, False)

    def reset_cache_states(self) -> None:
        """Empty the cache without writing it: updates since the last `flush` are lost."""
        if self._cache is not None:
            self._cache.forget()

    @contextlib.contextmanager
    def _rewriting(self) -> Iterator[None]:
        """The block overwrites tables. What waits, in the cache or for `step`, belongs to the old ones."""
        with self._cache.turn() if self._cache else contextlib.nullcontext():
            Storage.reset_cache_states(self)
            yield
        if self._pending:
            self._pending.clear()

    def reset_parameters(self) -> None:
        """Draw the weights from N(0, 1), as `nn.EmbeddingBag` does, and start the optimizer afresh."""
        with self._rewriting():
            for table in self._by_table(self._families[0]) if self._has_host else [self._weights.detach()]:
                if table.dtype in layout.KERNEL_TYPES:
                    table.normal_()
                elif not table.is_meta:
                    for part in table.view(-1).split(_INIT_ELEMENTS):
                        part.copy_(torch.randn(part.shape, device=part.device))
            for state in (*self._moments, *list(self._host_buffers.values())[1:], self.steps):
                if state is not None:
                    state.zero_()

    def _by_table(self, family: Family) -> list[Any]:
        own = {family.name: getattr(self, family.name)} | self._host_buffers
        return checkpoint.by_table(own, family, layout.decode(self._layout))

    def table_weights(self) -> list[Tensor]:
        """A writable [rows, width] view of each table. With a cache, it is up to date until the next call."""
        outside_graph(self._flush, True)
        return self._by_table(self._families[0])

    def table_states(self) -> list[list[Tensor]]:
        """For each table, writable views of the moments that its optimizer keeps: [rows] or [rows, width]."""
        moments = [self._by_table(family) for family in self._families[1:] if family.kind]
        return [[moment[table] for moment in moments] for table in range(len(self.tables))]

    def _moved_host_buffers(self, fn: Callable[[Tensor], Tensor]) -> dict[int, Tensor]:
        """By the old ones' ids. They come first, so that a failure to pin leaves the module as it was."""
        if not self._has_host:
            return {}
        weights, olds = self._weights, list(self._host_buffers.values())
        sample = fn(weights.new_empty(0))
        if (sample.dtype, sample.device) == (weights.dtype, weights.device):
            return {id(old): old for old in olds if old.is_cuda}  # `fn` would allocate on the GPU
        self._flush(False)
        types = [sample.dtype, *(old.dtype for old in olds[1:])]
        return {
            id(old): old
            if (old.dtype, old.device) == (dtype, sample.device)
            else memory.moved(old, dtype, sample.device)
            for old, dtype in zip(olds, types, strict=True)
        }

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`half()` and its like cast the tables, and must leave the optimizer's state in FP32."""
        moved = self._moved_host_buffers(fn)
        kept = [*(self._buffers[name] for name in self._fp32_buffers), *list(self._host_buffers.values())[1:]]
        was_meta, was = self.steps.is_meta, (self._weights.dtype, self._directory.device)

        def convert(tensor: Tensor) -> Tensor:
            if id(tensor) in moved:
                return moved[id(tensor)]
            if any(tensor is state for state in kept) or not tensor.is_floating_point():
                sample = fn(tensor.new_empty(0))
                if sample.dtype != tensor.dtype:
                    return tensor.to(sample.device)
            return fn(tensor)

        super()._apply(convert, recurse)
        if self._weights.device != was[1] or (self._cache and self._weights.dtype != was[0]):
            self._follow_weights()
        if was_meta:
            self._reset_scalars()
        return self

    def __getstate__(self) -> dict[str, Any]:
        self._flush(False)
        state: dict[str, Any] = super().__getstate__()
        buffers = self._buffers | {name: memory.on_cpu(tensor) for name, tensor in self._host_buffers.items()}
        return state | {"_watch": bounds.reported(self._watch), "_buffers": buffers, "_cache": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_watch": bounds.watch(self, state["_watch"])})
        if self._weights.is_cuda:
            for name, tensor in self._host_buffers.items():
                self._buffers[name] = memory.moved(tensor, tensor.dtype, self._weights.device)
        self._follow_weights()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._flush(True)
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(
            {prefix + name: memory.on_cpu(tensor.detach()) for name, tensor in self._host_buffers.items()}
        )

    def _assigned(self, saved: dict[str, Tensor], family: Family, same_sides: bool) -> dict[str, Tensor]:
        """New tensors like the saved ones, as `assign=True` asks, with the host's tables still in host memory."""
        like, sizes = saved[family.name], layout.decode(self._layout).elements
        dtype = like.dtype if family == self._families[0] else torch.float32
        shape = getattr(self, family.name).shape
        new = {family.name: like if same_sides else torch.empty(shape, dtype=dtype, device=like.device)}
        return new | ({family.host_name: memory.allocate(sizes[1], dtype, like.device)} if self._has_host else {})

    def _load_by_table(self, saved: dict[str, Tensor], theirs: layout.Layout, assign: bool) -> dict[str, Tensor]:
        """Copy each table to where it lies here. Returns `saved` with the tensors that were filled in their places."""
        shape, rest = layout.decode(self._layout), dict(saved)
        for family in (family for family in self._families if family.kind == ELEMENT):
            names = [family.name, *([family.host_name] if self._has_host else [])]
            sources, own = checkpoint.by_table(saved, family, theirs), {name: getattr(self, name) for name in names}
            whole = family.name in saved and all(source is not None for source in sources)
            if assign and whole:
                own = self._assigned(saved, family, theirs.on_host == shape.on_host)
            for target, source in zip(checkpoint.by_table(own, family, shape), sources, strict=True):
                if target is not None and source is not None:
                    memory.copy(target, source)
            rest = {name: value for name, value in rest.items() if name not in family[:2]}
            rest |= {name: tensor for name, tensor in own.items() if whole or name in saved}
        return rest | ({"format": self.format} if "format" in saved else {})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *args: Any) -> None:
        shape, rule = layout.decode(self._layout), optimizers.decode(self._rule).name
        own = {name: tensor for name, tensor in (self._parameters | self._buffers).items() if tensor is not None}
        names = {*own, *(family.host_name for family in self._families)}
        saved = {name: state_dict[prefix + name] for name in names if prefix + name in state_dict}
        if reason := checkpoint.refusal(saved, own, self._families, shape, rule):
            args[-1].append(f"nothing was loaded into {prefix.rstrip('.') or type(self).__name__}: {reason}")
            return
        self._flush(False)  # the state dict may hold only a part
        theirs, assign = checkpoint.saved_layout(saved, shape), metadata.get("assign_to_params_buffers", False)
        with self._rewriting():
            if self._has_host or any(theirs.on_host):
                others = {key: value for key, value in state_dict.items() if key.removeprefix(prefix) not in saved}
                filled = self._load_by_table(saved, theirs, assign)
                state_dict = others | {prefix + name: tensor for name, tensor in filled.items()}
            super()._load_from_state_dict(state_dict, prefix, metadata, *args)
        self._reset_format()
        for name in self._fp32_buffers:  # `assign=True` keeps the saved tensors as they are
            if (state := self._buffers[name]) is not None:
                self._buffers[name] = state.float().contiguous()
        if self._directory.device != self._weights.device or (self._cache and assign):  # older graphs keep the old one
            self._follow_weights()
        if not self.faults.is_meta:
            bounds.restart(self._watch, int(self.faults))
