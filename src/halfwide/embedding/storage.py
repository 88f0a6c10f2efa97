"""The tensors of `hw.nn.EmbeddingBags`: making, viewing and moving them."""

import contextlib
import functools
import struct
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor, nn

from halfwide import hardware
from halfwide.dispatch import options
from halfwide.dispatch.arguments import as_device
from halfwide.dispatch.library import computes, outside_graph
from halfwide.embedding import bounds, checkpoint, gradients, layout, optimizers, views
from halfwide.embedding.calls import Request
from halfwide.embedding.checkpoint import Family
from halfwide.embedding.host import coherent, memory, settings
from halfwide.embedding.host.schedule import Schedule
from halfwide.embedding.interrupts import uninterrupted
from halfwide.embedding.optimizers import ELEMENT, MOMENTS, Optimizer
from halfwide.embedding.passes import Ledger
from halfwide.embedding.problem import Host, State, moment_sizes

_INIT_ELEMENTS = 2**24
_LOADED = "_is_hf_initialized"


class StorageNames(NamedTuple):
    """What the module's tensors are called. A subclass may set others before it calls `__init__`."""

    weights: str = "weights"
    anchor: str = "anchor"
    first_moment: str = "first_moment"
    second_moment: str = "second_moment"
    host_weights: str = "host_weights"
    host_first_moment: str = "host_first_moment"
    host_second_moment: str = "host_second_moment"


def _as_fp32(number: float) -> float:
    return float(struct.unpack("f", struct.pack("f", min(number, torch.finfo(torch.float32).max)))[0])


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
    _handle: int
    _ledger: Ledger
    _first_seed: int
    _known_rate: float | None = None  # the host's copy of `learning_rate`, unless that came from a GPU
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
        self._settle(unwritten=self._first_values())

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
    def _anchor(self) -> Tensor:
        """A fused module's only parameter. It is empty, and stands for the tables in autograd's graph."""
        anchor: Any = self._parameters.get(self.storage_names.anchor)
        return anchor  # type: ignore[no-any-return]

    @property
    def _host_buffers(self) -> dict[str, Any]:
        """As they lie in memory, without the rows that are newer in the cache."""
        names = [family.host_name for family in self._families if family.kind == ELEMENT and self._has_host]
        return {name: coherent.unwrap(self._buffers[name]) for name in names}

    @property
    def _host(self) -> Host | None:
        if not self._has_host:
            return None
        buffers = self._host_buffers
        tensors: Any = [buffers.get(family.host_name) for family in self._families]
        return Host._make([*tensors, self._cache and self._cache.tensors, self._buffers["seed"]])

    def _state(self, host: Host | None) -> State:
        return State(self._weights, *self._moments, self._buffers["steps"], self._buffers["seed"], host)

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
        return Request(batch_sizes, self._layout, self._rule, self._bounds, self._handle, options.active.key)

    def _with_cache(self, dtype: torch.dtype, device: torch.device) -> layout.Layout:
        shape = layout.decode(self._layout)
        if self._cache_settings is None:
            return shape
        card = hardware.to_plan_for(device, options.decode(options.active.key).target)
        return replace(shape, cache=settings.geometry(self._cache_settings, shape, dtype, card))

    def _know_stored_rate(self) -> None:
        stored = float(self.learning_rate)
        if self._known_rate is None or _as_fp32(self._known_rate) != stored:
            self._known_rate = stored

    def _current_rate(self) -> float:
        """The learning rate. This waits for a GPU only if the rate was set from a tensor there."""
        rate = self.learning_rate
        if computes(rate, rate) and (self._known_rate is None or rate.is_cpu):
            self._know_stored_rate()
        return self._first_values()["learning_rate"]

    # Keeping the tensors in step with the weights

    def _first_values(self) -> dict[str, float]:
        """The state beside the tables, with what each tensor holds if nothing else is known."""
        rate = self._known_rate
        if rate is None:
            rate = self._optimizer.lr if self._optimizer else 0.0
        moments = {family.name: 0 for family in self._families[1:] if family.kind}
        return moments | {"learning_rate": rate, "steps": 0, "seed": self._first_seed % 2**63, "faults": 0}

    def _follow_weights(self) -> None:
        """Make the directories and an empty cache for the weights' device and type."""
        device = self._weights.device
        shape = self._with_cache(self._weights.dtype, device)
        self._layout, self._directory = layout.encode(shape), layout.directory(shape, device)
        self._compact_directory = layout.directory(gradients.compact_layout(shape), device) if self._sparse else None
        self._token = torch.zeros((), device=device)  # see `ops.hand_over`
        if self._bounds != "ignore" and computes(self._weights, self._directory):
            bounds.alarm_of(self._handle).word_for(self._weights)  # now, since no CUDA graph's capture may pin
        if shape.cache is not None:
            self._cache = None  # two might not fit
            self._cache = Schedule(settings.make_tensors(shape, shape.cache, device))

    def _own_format(self) -> Tensor:
        return checkpoint.describe(layout.decode(self._layout), optimizers.decode(self._rule).name)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _settle(self, unwritten: Collection[str] = ()) -> None:
        """Make all else fit the weights, however those got there. State with no values gets its first ones."""
        self._buffers |= self._host_buffers
        for tensors in (self._parameters, self._buffers):
            for name, tensor in tensors.items():
                if tensor is not None and tensor.is_inference():
                    tensors[name] = _like(tensor, tensor.clone())
        device = self._weights.device
        for name, value in self._first_values().items():
            state: Any = self._buffers[name]
            dtype = torch.float32 if state.is_floating_point() else torch.int64
            if state.is_meta or name in unwritten:
                fitting = state if state.device == device else torch.empty(state.shape, dtype=dtype, device=device)
                state = fitting.fill_(value)
            self._buffers[name] = state.to(device, dtype).contiguous()
        for name, moment in list(self._host_buffers.items())[1:]:
            if moment.is_meta and device.type != "meta":
                self._buffers[name] = memory.allocate(moment.numel(), torch.float32, device).zero_()
            elif moment.device != device:
                self._buffers[name] = memory.moved(moment, torch.float32, device)
            if name in unwritten:
                self._buffers[name].zero_()  # type: ignore[union-attr]
        anchor = self._anchor
        if anchor is not None and (anchor.device, anchor.dtype) != (device, torch.float32):
            self._parameters[self.storage_names.anchor] = _like(anchor, torch.empty(0, device=device).float())
        self._buffers["format"] = self._own_format().to(device)
        if self._directory.device != device:
            self._follow_weights()
        if self._cache is not None and computes(self._weights, self._directory):
            name = self.storage_names.host_weights
            self._buffers[name] = coherent.wrap(self._host_buffers[name], self._lender(self._cache))

    def _lender(self, cache: Schedule) -> Callable[[], None]:
        """A flush that needs no module, so that it serves a tensor which outlives this one."""
        return functools.partial(cache.flush, self._host, self._directory, self._request(), lending=True)

    def _adopt_loaded_tensors(self) -> None:
        """A loader such as `from_pretrained` put tensors in place one by one, and made empty ones for the rest."""
        unwritten: set[str] = set()
        if self._directory.is_meta:
            unwritten = set(self._non_persistent_buffers_set)
            if "format" not in unwritten and (
                self.format.is_meta or self.format.tolist() != self._own_format().tolist()
            ):
                unwritten = {*self._first_values(), *self._host_buffers}  # it was no whole state dict of ours
        is_blank = "steps" in unwritten and self._was_left_blank()
        self._ledger.moves += 1
        self._settle(unwritten)
        if is_blank:
            self.reset_parameters()

    def _was_left_blank(self) -> bool:
        """transformers marks each tensor that it loads, and each module that it has been through."""
        parts = [part for part in (self._weights, *list(self._host_buffers.values())[:1]) if part.numel()]
        is_written = any(getattr(part, _LOADED, False) or part._version for part in parts)
        return getattr(self, _LOADED, False) and not is_written

    # Reading and writing the tables

    def _report_faults(self, wait: bool) -> None:
        if self._bounds != "ignore" and computes(self._directory, self._directory):
            bounds.alarm_of(self._handle).report(self._bounds, self._layout, self._directory, wait)

    def check_bounds(self) -> None:
        """Wait for the device, then raise or warn if there is a fault that no call has reported yet."""
        self._report_faults(wait=True)

    def _flush(self, lending: bool) -> None:
        if self._cache is not None and computes(self._weights, self._weights):
            self._cache.flush(self._host, self._directory, self._request(), lending)

    def flush(self) -> None:
        """Write the cache's dirty lines to the tables, and keep them."""
        outside_graph(self._flush, False)

    def reset_cache_states(self) -> None:
        """Empty the cache without writing it: updates since the last `flush` are lost."""
        if self._cache is not None:
            self._cache.forget()

    @contextlib.contextmanager
    def _rewriting(self) -> Iterator[None]:
        """The block overwrites tables. What waits in the cache belongs to the old ones."""
        with uninterrupted(), self._cache.turn() if self._cache else contextlib.nullcontext():
            Storage.reset_cache_states(self)
            self._ledger.note_write()
            yield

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

    def _before_lending(self) -> None:
        self._report_faults(wait=self._bounds == "fatal")
        self._ledger.has_lent_views = True
        self._flush(True)

    def table_weights(self) -> list[Tensor]:
        """A writable [rows, width] view of each table. With a cache, it is up to date until the next call.

        With `optimizer=None`, gradients flow through the views to `weights`, so one can be a tied head.
        """
        if self._weights.requires_grad and torch.is_grad_enabled():
            return views.differentiable(self._weights, self.tables)
        outside_graph(self._before_lending)
        return self._by_table(self._families[0])

    def table_states(self) -> list[list[Tensor]]:
        """For each table, writable views of the moments that its optimizer keeps: [rows] or [rows, width]."""
        outside_graph(self._report_faults, self._bounds == "fatal")
        moments = [self._by_table(family) for family in self._families[1:] if family.kind]
        return [[moment[table] for moment in moments] for table in range(len(self.tables))]

    # Moving

    def _check_sharing(self) -> None:
        if self._cache_settings is not None or (self._has_host and self._weights.is_cuda):
            raise RuntimeError(
                "processes can't share tables that have a cache, or a GPU's host tables: each would train its own "
                "copy. Use locations='device', or send the other process a state dict"
            )

    def _moved_host_buffers(self, fn: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """They come first, so that a failure to pin leaves the module as it was."""
        sample, moved = fn(self._weights.new_empty(0)), {}
        if (sample.dtype, sample.device) != (self._weights.dtype, self._weights.device):
            self._flush(False)
        for name, old in self._host_buffers.items():
            is_moment = name != self.storage_names.host_weights
            dtype = old.dtype if is_moment else sample.dtype
            if (old.dtype, old.device) != (dtype, sample.device) and not (is_moment and old.is_meta):
                moved[name] = memory.moved(old, dtype, sample.device)
        return moved

    @torch.inference_mode(False)
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`fn` gets the device's tables. The rest follows them, so `half()` can't cast it, nor `to_empty` lose it."""
        if self._directory.is_meta and not self._weights.is_meta:
            self._adopt_loaded_tensors()
        with torch.no_grad():
            if fn(probe := torch.zeros(1, device="cpu")).is_meta:
                self._current_rate()  # the host's copy will be the only one
            if shares := probe.is_shared():
                self._check_sharing()
            moved = self._moved_host_buffers(fn) if self._has_host else {}
        was = self._weights.dtype, self._weights.device

        def convert(tensor: Tensor) -> Tensor:
            if any(tensor is own for own in following):
                return fn(tensor) if shares else tensor
            if not tensor.is_floating_point() and (sample := fn(tensor.new_empty(0))).dtype != tensor.dtype:
                return tensor.to(sample.device)  # a subclass's integers, under `type()`
            return fn(tensor)

        with uninterrupted():
            self._buffers |= self._host_buffers
            following = [self._anchor, *(self._buffers[name] for name in (*self._first_values(), *self._host_buffers))]
            self._ledger.moves += 1
            try:
                super()._apply(convert, recurse)
            finally:  # if memory ran out, the weights may have moved or not
                if (self._weights.dtype, self._weights.device) != was:
                    self._buffers |= moved
                    if self._cache is not None:
                        self._follow_weights()
                self._settle()
        return self

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise RuntimeError(
            "DataParallel can't replicate EmbeddingBags, since updates to a replica would be lost; "
            "use DistributedDataParallel with optimizer=None, or keep the tables outside the wrapped module"
        )


def _like(old: Tensor, new: Tensor) -> Any:
    """`new` as a parameter, if `old` is one."""
    return nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
