"""`hw.optim.TableOptimizer`."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, overload

import torch
from torch import Tensor, nn

from halfwide.dispatch.arguments import check_kind
from halfwide.dispatch.library import outside_graph
from halfwide.embedding.interrupts import uninterrupted
from halfwide.embedding.training import scalers
from halfwide.embedding.training.other_optimizers import GROUP_MARK
from halfwide.embedding.training.tables import TrainedTables

FORMAT = 1  # of the state dict
Loss = TypeVar("Loss")


class ShardedTables(NamedTuple):
    """What a module's `sharded_tables()` returns, if it has that method."""

    modules: Sequence[nn.Module]  # this rank's, which may be none
    process_group: Any  # all the ranks that look these tables up


def _with_sharded_tables(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(type(module), "sharded_tables")]


class TableOptimizer(torch.optim.Optimizer):
    """Steps every module in `model` that has a fused optimizer, each by its own rule.

    From now on their backward passes only keep the gradient. Each module has a parameter group, whose "lr" a scheduler
    may set. The moments stay in the modules, and are saved with the model.

    Args:
        model: An `EmbeddingBags`, or a module that holds some, such as one that halfwide's TorchRec sharders built.

    Raises:
        TypeError: `model` is not a module.
        ValueError: It holds no tables with a fused optimizer.
    """

    _step_supports_amp_scaling = True  # a GradScaler then leaves the skipping to `step`, and need not wait
    _table_process_groups: Sequence[Any] = ()  # over which `scalers` shares an overflow

    def __init__(self, model: nn.Module) -> None:
        check_kind("model", model, nn.Module, "the module that holds the tables")
        sharded: list[ShardedTables] = [own.sharded_tables() for own in _with_sharded_tables(model)]
        modules = [*model.modules(), *(module for own in sharded for module in own.modules)]
        self._tables = [own for own in modules if isinstance(own, TrainedTables) and own._optimizer is not None]
        self._table_process_groups = list(dict.fromkeys(own.process_group for own in sharded))
        if not (self._tables or sharded):
            raise ValueError(
                f"{type(model).__name__} holds no tables with a fused optimizer; "
                "those with optimizer=None are ordinary parameters, for any torch optimizer"
            )
        groups = [{"params": [tables._anchor], "lr": tables._current_rate()} for tables in self._tables]
        groups = groups or [{"params": [], "lr": 0.0}]  # a rank with no shard runs the same loop as the others
        scalers.watch()
        super().__init__(groups, {"lr": groups[0]["lr"], GROUP_MARK: FORMAT})
        self._take_over()

    def _take_over(self) -> None:
        self._follow_anchors()
        for tables in self._tables:
            tables._stepped_by = weakref.ref(self)

    def _with_groups(self) -> list[tuple[TrainedTables, dict[str, Any]]]:
        return list(zip(self._tables, self.param_groups, strict=bool(self._tables)))

    def _follow_anchors(self) -> None:
        """Moving a module, or loading it with `assign=True`, gives it a new anchor."""
        for tables, group in self._with_groups():
            group["params"][0] = tables._anchor
        self.state.clear()  # torch.distributed.checkpoint wants some state for each parameter
        self.state.update({tables._anchor: {GROUP_MARK: FORMAT} for tables in self._tables})

    def _group_of(self, tables: TrainedTables) -> dict[str, Any]:
        return self.param_groups[self._tables.index(tables)]

    def _follow_rate(self, tables: TrainedTables) -> None:
        group = self._group_of(tables)
        if isinstance(group["lr"], Tensor):
            group["lr"].copy_(tables.learning_rate)
        else:
            group["lr"] = tables.learning_rate.clone() if tables._known_rate is None else tables._known_rate

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Raises `TypeError` once the optimizer is built: it has one group for each module, and no others."""
        if len(self.param_groups) == max(1, len(self._tables)):
            raise TypeError("a TableOptimizer steps only its model's tables; give other parameters their own optimizer")
        super().add_param_group(param_group)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...

    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:
        """Update each looked-up row once, from the gradient that has been kept, and drop that gradient.

        Args:
            closure: Runs the forward and backward passes first, as for any torch optimizer.

        Returns:
            What `closure` returned, or None.

        Raises:
            RuntimeError: A backward pass is running, or a `GradScaler` has yet to unscale the gradient.
        """
        loss = None
        if closure is not None:
            check_kind("closure", closure, Callable, "callable")
            with torch.enable_grad():
                loss = closure()
        outside_graph(self._step)
        return loss

    @torch.no_grad()
    def _step(self) -> None:
        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        steps = [tables._prepare_step(group["lr"], grad_scale, found_inf) for tables, group in self._with_groups()]
        with uninterrupted():
            for step in steps:
                step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients that wait for `step`."""
        for tables in self._tables:
            tables._drop_gradient()
        super().zero_grad(set_to_none)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the learning rates. Raises `ValueError` for another format, or for another optimizer's groups."""
        check_kind("state_dict", state_dict, Mapping, "what state_dict() returned")
        versions = {group.get(GROUP_MARK) for group in state_dict.get("param_groups", ())}
        if versions != {FORMAT}:
            raise ValueError(
                f"this is no state dict of a TableOptimizer at format {FORMAT}: its formats are {versions}"
            )
        if any("maximize" in group for group in state_dict["param_groups"]):
            raise ValueError(
                "these groups are mixed with those of another optimizer that holds the tables' anchors; "
                "give torch.distributed.checkpoint one optimizer at a time, or leave the anchors out of the other"
            )
        super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._follow_anchors()
        return super().__getstate__() | {"_tables": self._tables, "_table_process_groups": self._table_process_groups}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._take_over()
