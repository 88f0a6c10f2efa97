"""Lookups in a weight that has a fused optimizer.

Such a module is also an `EmbeddingBags` of one table, and so trains, moves and saves as one does. One with an ordinary
weight must have none of that. So the constructor changes the module's class, as torch's parametrizations do.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from halfwide.dispatch import options
from halfwide.dispatch.library import outside_graph
from halfwide.embedding import layout, optimizers
from halfwide.embedding.calls import Request
from halfwide.embedding.drop_ins import inputs, layouts
from halfwide.embedding.drop_ins import weight as fused_weight
from halfwide.embedding.eager import replayed
from halfwide.embedding.modules import EmbeddingBags, default_seed
from halfwide.embedding.optimizers import Optimizer
from halfwide.embedding.storage import StorageNames
from halfwide.embedding.training.tables import TrainedTables


def check_table(dtype: torch.dtype, width: int) -> None:
    if reason := layouts.refusal(dtype, width):
        error = ValueError if dtype in layout.KERNEL_TYPES else TypeError
        raise error(f"this table can't have a fused optimizer: {reason}. With optimizer=None it is left to torch")


class FusedTable(EmbeddingBags):
    storage_names = StorageNames(weights="weight")
    first_moment: Tensor | None
    second_moment: Tensor | None
    unfused_class: type  # the one that was called to build the module

    def _build_around(
        self, weight: Tensor, optimizer: Optimizer, state_dtypes: tuple[torch.dtype, torch.dtype], pooling: str
    ) -> None:
        """In place of `__init__`, which would make a table of its own and draw its values."""
        rows, width = weight.shape
        shape = layout.make([(rows, width)], None, pooling, weight.dtype)
        TrainedTables.__init__(
            self,
            shape,
            optimizer,
            optimizers.rule_of(optimizer)._replace(stochastic=True),
            bounds_mode="fatal",
            sparse=False,
            seed=default_seed(shape),
            cache=None,
            dtype=weight.dtype,
            state_dtypes=state_dtypes,
            device="meta",
        )
        self._layouts = layouts.of_table(rows, width)
        self._features = 1
        self._mean = pooling == "mean"
        self._buffers["weight"] = weight.detach().contiguous()
        self._settle()

    def _restart_optimizer(self) -> None:
        with self._rewriting():
            self._reset_optimizer()

    def _checked_weight(self) -> Tensor:
        weight = self._weights
        if weight.dtype not in layout.KERNEL_TYPES:  # as after `double()`
            check_table(weight.dtype, weight.shape[1])
        if self._directory.device != weight.device:
            outside_graph(self._adopt_loaded_tensors)
        return self._weights

    def _look_up_fused(
        self, indices: Tensor, offsets: Tensor, sample_weights: Tensor | None, pooling: str, out_dtype: torch.dtype
    ) -> Tensor:
        if self._mean != (pooling == "mean"):  # `mode` or `padding_idx` was changed
            self._mean = not self._mean
        encoded = self._layouts[pooling][out_dtype]
        if (out := replayed(self, encoded, indices, offsets, sample_weights)) is not None:
            return out
        request = Request(None, encoded, self._rule, self._bounds, self._handle, options.active.key)
        return self._look_up(indices, offsets, sample_weights, request, None)

    def _report_faults(self, wait: bool) -> None:
        try:
            super()._report_faults(wait)
        except IndexError as error:
            raise inputs.reworded(error, self._weights.shape[0]) from None

    def __getattr__(self, name: str) -> Any:
        found: Any = super().__getattr__(name)
        return fused_weight.alias(found, self._anchor) if name == "weight" else found

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            if isinstance(value, fused_weight.FusedWeight) and value.table is self._weights:  # as after `weight *= 2`
                return
            fused_weight.check_replacement(self._weights, value)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name == "weight":
            raise TypeError(
                "a weight that has a fused optimizer can't be removed, parametrized or pruned; "
                "build the module with optimizer=None"
            )
        super().__delattr__(name)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, local_metadata: Any, *args: Any) -> None:
        """A state dict with the weight alone is torch's, and lacks nothing. The optimizer's state stays as it is."""
        strict, missing, unexpected, errors = args
        key = prefix + "weight"
        if isinstance(weight := state_dict.get(key), Tensor):
            if not any(prefix + name in state_dict for name in self._buffers if name != "weight"):
                missing = []
            if local_metadata.get("assign_to_params_buffers", False):
                state_dict = state_dict | {key: weight.detach().contiguous()}
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, missing, unexpected, errors)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """pickle finds a class by its name, which is that of the unfused one."""
        return blank, (self.unfused_class,), self.__getstate__()


@functools.cache
def fused_class(unfused: type) -> type[FusedTable]:
    """`FusedTable` comes last among its bases, so a subclass's own methods still hold."""
    members = {"unfused_class": unfused, "__module__": unfused.__module__, "__doc__": unfused.__doc__}
    return type(unfused.__name__, (unfused, FusedTable), members)


def blank(unfused: type) -> FusedTable:
    """A module that is yet to get its state. Pickles hold this function by name, so it can't be moved."""
    kind = fused_class(unfused)
    return kind.__new__(kind)
