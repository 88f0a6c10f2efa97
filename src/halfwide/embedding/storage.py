"""The tensors of `hw.nn.EmbeddingBags`: making them, and keeping them in step with the weights.

The module is built in layers, and each uses only those before it: `Storage` here, `SavedStorage` in `saving.py`,
`TrainedTables` in `training/tables.py`, and `EmbeddingBags` in `modules.py`.
"""

import contextlib
import functools
import struct
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfwide import _compat, hardware
from halfwide.dispatch import options
from halfwide.dispatch.arguments import as_device
from halfwide.dispatch.library import computes
from halfwide.embedding import bounds, checkpoint, gradients, layout, optimizers
from halfwide.embedding.calls import Request
from halfwide.embedding.checkpoint import Family
from halfwide.embedding.host import coherent, memory, settings
from halfwide.embedding.host.schedule import Schedule
from halfwide.embedding.interrupts import uninterrupted
from halfwide.embedding.optimizers import ELEMENT, MOMENTS, Optimizer
from halfwide.embedding.problem import HostTables, State, moment_sizes
from halfwide.embedding.training import passes, scalers

_INIT_ELEMENTS = 2**24


class StorageNames(NamedTuple):
    """What the module's tensors are called. A subclass may set others before it calls `__init__`.

    Each field is the name of a parameter or a buffer, and so a key of the state dict. `anchor` is the empty parameter
    of a module with a fused optimizer, and the `host_` ones hold the tables that are in host memory.
    """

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

    _known_rate: float | None = None  # the CPU's copy of `learning_rate`, unless that was set from a GPU's tensor
    _has_host: bool = False
    _cache_settings: settings.Cache | None = None
    _cache: Schedule | None = None
    _state_dtypes: tuple[torch.dtype, torch.dtype] = torch.float32, torch.float32  # of the two moments

    def __init__(
        self,
        shape: layout.Layout,
        optimizer: Optimizer | None,
        rule: optimizers.Rule,
        *,
        bounds_mode: str,
        sparse: bool,
        seed: int,
        cache: settings.Cache | None,
        dtype: torch.dtype,
        state_dtypes: tuple[torch.dtype, torch.dtype],
        device: torch.device | str | int | None,
    ) -> None:
        """The tables are left unwritten. Pickles hold these attributes by name, so they can't be renamed."""
        super().__init__()
        self._layout, self._rule = layout.encode(shape), optimizers.encode(rule)
        self._optimizer = optimizer
        self._bounds = bounds_mode
        self._sparse = sparse
        self._first_seed = seed
        self._cache_settings = cache
        self._state_dtypes = state_dtypes
        self._known_rate = optimizer.lr if optimizer else 0.0
        self._enrol()
        names = self.storage_names
        self._has_host = any(shape.on_host)
        place = torch.empty(0, device=as_device(device)).device
        self._with_cache(dtype, place)  # its limits are checked before any table is made
        sizes = (shape.no_key, *shape.widths) if self._sparse else (shape.elements.device,)
        weights = torch.empty(sizes, dtype=dtype, device=place)
        if self._optimizer is None:
            self.register_parameter(names.weights, nn.Parameter(weights))
        else:
            self.register_buffer(names.weights, weights)
            self.register_parameter(names.anchor, nn.Parameter(weights.new_empty(0, dtype=torch.float32)))
        on_host = memory.allocate(shape.elements.host, dtype, place) if self._has_host else None
        self.register_buffer(names.host_weights, on_host)
        for family, state_dtype in zip(self._moment_families, state_dtypes, strict=True):
            size, host_size = moment_sizes(shape, family.kind)
            self.register_buffer(family.name, None if size is None else weights.new_empty(size, dtype=state_dtype))
            on_host = None if host_size is None else memory.allocate(host_size, state_dtype, place)
            self.register_buffer(family.host_name, on_host)
        self.register_buffer("learning_rate", weights.new_empty((), dtype=torch.float32))
        for name in ("steps", "seed", "faults"):
            self.register_buffer(name, weights.new_empty((), dtype=torch.int64))
        self.register_buffer("format", self._own_format().to(place))
        self._follow_weights()
        self._settle(unwritten=self._first_values())

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """As torch's, with the absent buffers kept last: `torch.export` miscounts those that come after one."""
        super().register_buffer(name, tensor, persistent)
        for absent in [name for name, buffer in self._buffers.items() if buffer is None]:
            self._buffers[absent] = self._buffers.pop(absent)

    def _enrol(self) -> None:
        """Give a new module or a copy its number, by which operators find it, and its ledger of reads and writes."""
        self._handle = bounds.new_handle(self)
        self._ledger = passes.ledgers[self._handle] = passes.Ledger(self)
        if self._optimizer is not None:
            scalers.watch()

    @property
    def _weights(self) -> Tensor:
        # Here and below the dicts are read directly: `Module.__getattr__` takes a microsecond.
        weights: Any = (self._parameters if self._optimizer is None else self._buffers)[self.storage_names.weights]
        return weights  # type: ignore[no-any-return]

    @property
    def _moment_families(self) -> tuple[Family, Family]:
        names = self.storage_names
        first, second = MOMENTS[optimizers.decode(self._rule).name]
        return (
            Family(names.first_moment, names.host_first_moment, first),
            Family(names.second_moment, names.host_second_moment, second),
        )

    @property
    def _moment_dtypes(self) -> dict[str, torch.dtype]:
        """By the name of each buffer that holds a moment, or might."""
        pairs = zip(self._moment_families, self._state_dtypes, strict=True)
        return {name: dtype for family, dtype in pairs for name in family.names}

    @property
    def _initial_moment(self) -> float:
        return optimizers.initial_moment(self._optimizer)

    @property
    def _families(self) -> tuple[Family, Family, Family]:
        return Family(self.storage_names.weights, self.storage_names.host_weights, ELEMENT), *self._moment_families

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
    def _host_moments(self) -> dict[str, Tensor]:
        return {name: own for name, own in self._host_buffers.items() if name != self.storage_names.host_weights}

    @property
    def _host(self) -> HostTables | None:
        if not self._has_host:
            return None
        buffers = self._host_buffers
        tensors: Any = [buffers.get(family.host_name) for family in self._families]
        return HostTables._make([*tensors, self._cache and self._cache.tensors, self._buffers["seed"]])

    def _state(self, host: HostTables | None) -> State:
        """Of a fused module, whose weights are a buffer."""
        buffers, names = self._buffers, self.storage_names
        weights: Any = buffers[names.weights]
        first, second = buffers[names.first_moment], buffers[names.second_moment]
        return State(weights, first, second, buffers["steps"], buffers["seed"], host)

    @property
    def tables(self) -> tuple[tuple[int, int], ...]:
        """The rows and the width of each table."""
        return layout.decode(self._layout).tables

    @property
    def locations(self) -> tuple[str, ...]:
        """For each table: "device", "host" or "cached"."""
        return layout.decode(self._layout).locations

    @property
    def cache_shape(self) -> tuple[int, int] | None:
        """The cache's sets and ways, or None if there is no cache."""
        cache = layout.decode(self._layout).cache
        return cache and (cache.sets, cache.ways)

    def _request(self, batch_sizes: list[int] | None = None) -> Request:
        return Request(batch_sizes, self._layout, self._rule, self._bounds, self._handle, options.active.key)

    def _with_cache(self, dtype: torch.dtype, device: torch.device) -> layout.Layout:
        """The layout, with the cache that tables of this type get on this device."""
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
        moments = {family.name: self._initial_moment for family in self._moment_families if family.kind}
        return moments | {"learning_rate": rate, "steps": 0, "seed": self._first_seed % 2**63, "faults": 0}

    def _follow_weights(self) -> None:
        """Make the table metadata, which is `_directory`, and an empty cache for the weights' device and type."""
        device = self._weights.device
        shape = self._with_cache(self._weights.dtype, device)
        self._layout = layout.encode(shape)
        self._directory = layout.metadata(shape, device)
        self._compact_directory = layout.metadata(gradients.compact_layout(shape), device) if self._sparse else None
        self._token = torch.zeros((), device=device)  # see `ops.hand_over`
        self._host_token = torch.zeros((), device=device)  # see `host/ops.py`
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
        moment_dtypes = self._moment_dtypes
        for name, value in self._first_values().items():
            state: Any = self._buffers[name]
            dtype = moment_dtypes.get(name, torch.float32 if state.is_floating_point() else torch.int64)
            if state.is_meta or name in unwritten:
                fitting = state if state.device == device else torch.empty(state.shape, dtype=dtype, device=device)
                state = fitting.fill_(value)
            self._buffers[name] = state.to(device, dtype).contiguous()
        for name, moment in self._host_moments.items():
            dtype = moment_dtypes[name]
            if moment.is_meta and device.type != "meta":
                self._buffers[name] = memory.allocate(moment.numel(), dtype, device).fill_(self._initial_moment)
            elif (moment.device, moment.dtype) != (device, dtype):
                self._buffers[name] = memory.moved(moment, dtype, device)
            if name in unwritten:
                self._buffers[name].fill_(self._initial_moment)  # type: ignore[union-attr]
        anchor = self._anchor
        if anchor is not None and (anchor.device, anchor.dtype) != (device, torch.float32):
            self._parameters[self.storage_names.anchor] = _like(anchor, torch.empty(0, device=device).float())
        self._buffers["format"] = self._own_format().to(device)
        if self._directory.device != device:
            self._follow_weights()
        if self._cache is not None and computes(self._weights, self._directory):
            name = self.storage_names.host_weights
            self._buffers[name] = coherent.wrap(self._host_buffers[name], self._lender(self._cache))
        self._own_host_weights = self._buffers[self.storage_names.host_weights]  # to notice when others are swapped in

    def _lender(self, cache: Schedule) -> Callable[[], None]:
        """A flush that needs no module, so that it serves a tensor which outlives this one."""
        return functools.partial(cache.flush, self._host, self._directory, self._request(), lending=True)

    # Reading and writing the tables

    def _report_faults(self, wait: bool) -> None:
        if self._bounds != "ignore" and computes(self._directory, self._directory):
            bounds.alarm_of(self._handle).report(self._bounds, self._layout, self._directory, wait)

    def _flush(self, lending: bool) -> None:
        if self._cache is not None and computes(self._weights, self._weights):
            self._cache.flush(self._host, self._directory, self._request(), lending)

    @contextlib.contextmanager
    def _rewriting(self) -> Iterator[None]:
        """The block overwrites tables. What waits in the cache belongs to the old ones."""
        with uninterrupted(), self._cache.turn() if self._cache else contextlib.nullcontext():
            if self._cache is not None:
                self._cache.forget()
            self._ledger.note_write()
            if self._has_host:  # autograd can't see a write to the host's rows, which a compiled graph may need again
                _compat.increment_versions((self._weights,))
            yield

    def reset_parameters(self) -> None:
        """Draw the weights from N(0, 1), as `nn.EmbeddingBag` does, and start the optimizer afresh."""
        with self._rewriting():
            for table in self._table_views() if self._has_host else [self._weights.detach()]:
                if table.dtype in layout.KERNEL_TYPES:
                    table.normal_()
                elif not table.is_meta:
                    for part in table.view(-1).split(_INIT_ELEMENTS):
                        part.copy_(torch.randn(part.shape, device=part.device))
            self._reset_optimizer()

    def _reset_optimizer(self) -> None:
        on_device = [self._buffers[family.name] for family in self._moment_families]
        for moment in (*on_device, *self._host_moments.values()):
            if moment is not None:
                moment.fill_(self._initial_moment)
        self.steps.zero_()

    def _by_table(self, family: Family) -> list[Any]:
        own = {family.name: getattr(self, family.name)} | self._host_buffers
        return checkpoint.by_table(own, family, layout.decode(self._layout))

    def _table_views(self) -> list[Tensor]:
        weights, _, _ = self._families
        return self._by_table(weights)


def _like(old: Tensor, new: Tensor) -> Any:
    """`new` as a parameter, if `old` is one."""
    return nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
