"""Moving, copying, saving and loading the tensors of `hw.nn.EmbeddingBags`: all that may replace them."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch.library import computes
from halfwide.embedding import checkpoint, layout, optimizers
from halfwide.embedding.checkpoint import Family
from halfwide.embedding.host import coherent, memory
from halfwide.embedding.interrupts import uninterrupted
from halfwide.embedding.optimizers import ELEMENT
from halfwide.embedding.storage import Storage

_LOADED = "_is_hf_initialized"


def _wait_for(device: torch.device, flush: Callable[[], None] | None) -> None:
    if flush is not None:
        flush()
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class SavedStorage(Storage):
    # Moving

    def _adopt_loaded_tensors(self) -> None:
        """A loader such as `from_pretrained` put tensors in place one by one, and made empty ones for the rest."""
        unwritten: set[str] = set()
        if self._directory.is_meta:
            unwritten = set(self._non_persistent_buffers_set)
            saved = self.format
            if "format" not in unwritten and (saved.is_meta or saved.tolist() != self._own_format().tolist()):
                unwritten = {*self._first_values(), *self._host_buffers}  # it was no whole state dict of ours
        is_blank = "steps" in unwritten and self._was_left_blank()
        self._ledger.moves += 1
        self._settle(unwritten)
        if is_blank:
            self.reset_parameters()

    def _was_left_blank(self) -> bool:
        """transformers marks each tensor that it loads, and each module that it has been through."""
        on_host = self._host_buffers.get(self.storage_names.host_weights)
        parts = [part for part in (self._weights, on_host) if part is not None and part.numel()]
        is_written = any(getattr(part, _LOADED, False) or _compat.version_of(part) for part in parts)
        return getattr(self, _LOADED, False) and not is_written

    def _check_sharing(self) -> None:
        if self._cache_settings is not None or (self._has_host and self._weights.is_cuda):
            raise RuntimeError(
                "processes can't share tables that have a cache, or a GPU's host tables: each would train its own "
                "copy. Use locations='device', or send the other process a state dict"
            )

    def _moved_host_buffers(self, fn: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """They come first, so that a failure to pin leaves the module as it was."""
        sample = fn(self._weights.new_empty(0))
        moved = {}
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
                self._current_rate()  # the CPU's copy will be the only one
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

    # Copying, saving and loading

    def _before_saving(self, lending: bool) -> None:
        if self._directory.device != self._weights.device:
            self._adopt_loaded_tensors()
        self._report_faults(wait=True)
        self._flush(lending)

    def __getstate__(self) -> dict[str, Any]:
        self._before_saving(lending=False)
        state: dict[str, Any] = super().__getstate__()
        buffers = self._buffers | {name: memory.on_cpu(tensor) for name, tensor in self._host_buffers.items()}
        del state["_ledger"], state["_own_host_weights"]
        return state | {"_buffers": buffers, "_cache": None}

    @torch.inference_mode(False)
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._enrol()
        for name, tensor in self._host_buffers.items():
            if tensor.is_cpu and tensor.is_shared():  # as `torch.multiprocessing` sends it
                self._check_sharing()
            if self._weights.is_cuda:
                self._buffers[name] = memory.moved(tensor, tensor.dtype, self._weights.device)
        self._follow_weights()
        self._settle()

    def __copy__(self) -> Self:
        """A shallow copy shares the tables, which two caches could not."""
        self._check_sharing()
        twin = type(self).__new__(type(self))
        twin.__setstate__(self.__getstate__())
        return twin

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """As a device table's, the entries of tables in host memory stay up to date for as long as they are kept."""
        self._before_saving(lending=True)
        super()._save_to_state_dict(destination, prefix, keep_vars)
        device, is_real = self._weights.device, computes(self._weights, self._directory)
        if is_real and prefix + "format" in destination:  # an average of models takes the buffer for a number too
            destination[prefix + "format"] = self._own_format().to(device)
        for name, tensor in self._host_buffers.items():
            entry = memory.on_cpu(tensor.detach())
            flush = self._lender(self._cache) if self._cache and name == self.storage_names.host_weights else None
            if is_real and (flush or device.type == "cuda"):
                entry = coherent.wrap(entry, functools.partial(_wait_for, device, flush))
            destination[prefix + name] = entry

    def _assigned(self, saved: dict[str, Tensor], family: Family, same_sides: bool) -> dict[str, Tensor]:
        """New tensors like the saved ones, as `assign=True` asks, with tables that were in host memory still there."""
        like = saved[family.name]
        sizes = layout.decode(self._layout).elements
        dtype = self._moment_dtypes.get(family.name, like.dtype)
        shape = getattr(self, family.name).shape
        new = {family.name: like if same_sides else torch.empty(shape, dtype=dtype, device=like.device)}
        return new | ({family.host_name: memory.allocate(sizes.host, dtype, like.device)} if self._has_host else {})

    def _load_by_table(self, saved: dict[str, Tensor], theirs: layout.Layout, assign: bool) -> dict[str, Tensor]:
        """Copy each table to where it lies here. Returns `saved` with the tensors that were filled in their places."""
        shape, rest = layout.decode(self._layout), dict(saved)
        for family in (family for family in self._families if family.kind == ELEMENT):
            names = [family.name, *([family.host_name] if self._has_host else [])]
            sources = checkpoint.by_table(saved, family, theirs)
            own = {name: getattr(self, name) for name in names}
            whole = family.name in saved and all(source is not None for source in sources)
            if assign and whole:
                own = self._assigned(saved, family, theirs.on_host == shape.on_host)
            for target, source in zip(checkpoint.by_table(own, family, shape), sources, strict=True):
                if target is not None and source is not None:
                    memory.copy(target, source)
            rest = {name: value for name, value in rest.items() if name not in family.names}
            rest |= {name: tensor for name, tensor in own.items() if whole or name in saved}
        return rest | ({"format": self.format} if "format" in saved else {})

    def _empty_tensors(self) -> dict[str, Tensor]:
        own = self._parameters | self._buffers
        stored = (name for name in own if name not in self._non_persistent_buffers_set)
        return {name: tensor for name in stored if (tensor := own[name]) is not None and not tensor.numel()}

    @torch.inference_mode(False)
    @torch.no_grad()
    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, local_metadata: Any, *args: Any) -> None:
        *_, error_messages = args
        shape, rule = layout.decode(self._layout), optimizers.decode(self._rule).name
        own = {name: tensor for name, tensor in (self._parameters | self._buffers).items() if tensor is not None}
        names = {*own, *(family.host_name for family in self._families)}
        saved = {name: coherent.settled(state_dict[prefix + name]) for name in names if prefix + name in state_dict}
        if reason := checkpoint.refusal(saved, own, self._families, shape, rule):
            error_messages.append(f"nothing was loaded into {prefix.rstrip('.') or type(self).__name__}: {reason}")
            return
        self._flush(False)  # the state dict may hold only a part
        theirs = checkpoint.saved_layout(saved, shape)
        assign = local_metadata.get("assign_to_params_buffers", False)
        if assign:
            saved = {name: tensor.clone() if tensor.is_inference() else tensor for name, tensor in saved.items()}
        others = {key: value for key, value in state_dict.items() if key.removeprefix(prefix) not in saved}
        with self._rewriting():
            self._buffers |= self._host_buffers
            self._ledger.moves += assign
            try:
                if self._has_host or any(theirs.on_host):
                    saved = self._load_by_table(saved, theirs, assign)
                if saved:  # accelerate takes all empty tensors for one, and saves only the first
                    saved = self._empty_tensors() | saved
                entries = others | {prefix + name: tensor for name, tensor in saved.items()}
                super()._load_from_state_dict(entries, prefix, local_metadata, *args)
                if self._cache and assign:  # older graphs keep the old one
                    self._follow_weights()
            finally:
                self._settle()
        if "learning_rate" in saved and computes(self.learning_rate, saved["learning_rate"]):
            self._know_stored_rate()
