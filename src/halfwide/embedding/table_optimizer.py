"""`hw.optim.TableOptimizer`."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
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


class _Group(NamedTuple):
    members: list[TrainedTables]
    rate: float


def _fused(modules: Iterable[nn.Module]) -> list[TrainedTables]:
    return [module for module in modules if isinstance(module, TrainedTables) and module._optimizer is not None]


def _sharded_groups(sharded: ShardedTables) -> list[_Group]:
    """One for each learning rate that the tables were built with, so the same on every rank and under every plan.

    A distributed checkpoint keeps only one rank's copy of the groups, and of a scheduler.
    """
    members: dict[float, list[TrainedTables]] = {}
    for tables in _fused(sharded.modules):
        assert tables._optimizer is not None
        members.setdefault(tables._optimizer.lr, []).append(tables)
    own_rates = {first_rate: group[0]._current_rate() for first_rate, group in members.items()}
    by_rank: list[Any] = [None] * sharded.process_group.size()
    torch.distributed.all_gather_object(by_rank, own_rates, sharded.process_group)
    rates = {first_rate: rate for of_rank in by_rank for first_rate, rate in of_rank.items()}
    return [_Group(members.get(first_rate, []), rates[first_rate]) for first_rate in sorted(rates)]


class TableOptimizer(torch.optim.Optimizer):
    """Steps every module in `model` that has a fused optimizer, each by its own rule.

    From now on their backward passes only keep the gradient. Each module has a parameter group, whose "lr" a scheduler
    may set. The moments stay in the modules, and are saved with the model. For sharded tables, all ranks must build it
    together, and a group holds the modules that began with one learning rate.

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
        holders: list[Any] = [module for module in model.modules() if hasattr(type(module), "sharded_tables")]
        sharded: list[ShardedTables] = [holder.sharded_tables() for holder in holders]
        groups = [_Group([tables], tables._current_rate()) for tables in _fused(model.modules())]
        groups += [group for own in sharded for group in _sharded_groups(own)]
        if not groups:
            raise ValueError(
                f"{type(model).__name__} holds no tables with a fused optimizer; "
                "those with optimizer=None are ordinary parameters, for any torch optimizer"
            )
        self._members = [group.members for group in groups]
        self._table_process_groups = list(dict.fromkeys(own.process_group for own in sharded))
        scalers.watch()  # a rank that holds no shard has built no module to do that
        given = [{"params": [tables._anchor for tables in group.members], "lr": group.rate} for group in groups]
        super().__init__(given, {"lr": groups[0].rate, GROUP_MARK: FORMAT})
        self._take_over()

    def _with_groups(self) -> list[tuple[TrainedTables, dict[str, Any]]]:
        pairs = zip(self._members, self.param_groups, strict=True)
        return [(tables, group) for members, group in pairs for tables in members]

    def _take_over(self) -> None:
        self._follow_anchors()
        for tables, _ in self._with_groups():
            tables._stepped_by = weakref.ref(self)

    def _follow_anchors(self) -> None:
        """Moving a module, or loading it with `assign=True`, gives it a new anchor."""
        self.state.clear()
        for members, group in zip(self._members, self.param_groups, strict=True):
            group["params"][:] = [tables._anchor for tables in members]
            # torch.distributed.checkpoint wants some state for each parameter.
            self.state.update({anchor: {GROUP_MARK: FORMAT} for anchor in group["params"]})

    def _group_of(self, tables: TrainedTables) -> dict[str, Any]:
        return next(group for own, group in self._with_groups() if own is tables)

    def _follow_rate(self, tables: TrainedTables) -> None:
        group = self._group_of(tables)
        if isinstance(group["lr"], Tensor):
            group["lr"].copy_(tables.learning_rate)
        else:
            group["lr"] = tables.learning_rate.clone() if tables._known_rate is None else tables._known_rate

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Raises `TypeError` once the optimizer is built: it has the groups of its modules, and no others."""
        if len(self.param_groups) == len(self._members):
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
        for tables, _ in self._with_groups():
            tables._drop_gradient()
        super().zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """The groups. Those of sharded tables list no parameters, so that all ranks have the same."""
        saved = super().state_dict()
        if not self._table_process_groups:
            return saved
        return {"state": {}, "param_groups": [group | {"params": []} for group in saved["param_groups"]]}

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
        if self._table_process_groups and len(state_dict["param_groups"]) == len(self.param_groups):
            own = super().state_dict()
            pairs = zip(state_dict["param_groups"], own["param_groups"], strict=True)
            state_dict = own | {"param_groups": [saved | {"params": group["params"]} for saved, group in pairs]}
        super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._follow_anchors()
        return super().__getstate__() | {"_members": self._members, "_table_process_groups": self._table_process_groups}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._take_over()
