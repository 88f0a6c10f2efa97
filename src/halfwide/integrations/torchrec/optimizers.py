"""TorchRec's fused optimizers, kept in step with the tables: their learning rate, their steps, and the count of those.

The bias correction of Adam and LAMB depends on that count, and TorchRec's optimizer state has no entry for it, so one
is added. TorchRec's loader and torch's distributed one both refuse a checkpoint that lacks an entry, and neither has a
hook. So both are wrapped, once there is such an entry, to let this one alone be absent.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from halfwide import _compat
from halfwide.integrations.dependencies import TORCH, TORCHREC
from halfwide.integrations.torchrec.tables import KERNELS, SplitTables

# The ends of keys in an optimizer's state.
_STEP_COUNT = ".halfwide_steps"
_SECOND_MOMENT = ".exp_avg_sq"


class _Group(dict[str, Any]):
    """A parameter group that hands on a new learning rate at once.

    TorchRec does so at `step()` and `zero_grad()`, and a scheduler that runs after both would act one step late.
    """

    tables: SplitTables | None = None  # unpickling sets the items first

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr" and self.tables is not None:
            self.tables.set_learning_rate(value)
        super().__setitem__(key, value)

    def items(self) -> Any:
        """A checkpoint reads these. Loading it hands the rate on, so it must be the one that a scheduler has set."""
        if self.tables is not None and (group := self.tables.table_optimizer_group) is not None:
            super().__setitem__("lr", group["lr"])
        return super().items()

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value


class _FusedOptimizer(TORCHREC.find(KERNELS, "EmbeddingFusedOptimizer")):  # type: ignore[misc]
    """TorchRec's only hands on its learning rate. This one also steps tables that accumulate.

    Tables that a `TableOptimizer` has taken over are left to that, whose rate a scheduler may have changed.
    """

    def step(self, closure: Any = None) -> None:
        tables = self._emb_module
        if not tables.is_taken_over:
            super().step(closure)
            if tables.accumulates:
                tables.step()
        elif tables.table_optimizer_group is None:
            raise RuntimeError(
                f"the TableOptimizer of {tables.table_names} is gone, so nothing would step those tables"
            )

    def zero_grad(self, set_to_none: bool = False) -> None:
        if not self._emb_module.is_taken_over:
            super().zero_grad(set_to_none)
            if self._emb_module.accumulates:
                self._emb_module.zero_grad()


def _of_modules(sharded: Any) -> list[Any]:
    """One optimizer for each table-batched module."""
    return [optimizer for _, optimizer in TORCHREC.read(sharded.fused_optimizer, "optimizers")]


def connect(sharded: Any) -> None:
    """Have each optimizer hand on its learning rate, and give each table with a second moment a view of the count."""
    # TorchRec also hangs an optimizer on each table's parameter.
    hung = [each for parameter in sharded.parameters() for each in getattr(parameter, "_in_backward_optimizers", ())]
    of_tables = [optimizer for optimizer in hung if isinstance(getattr(optimizer, "_emb_module", None), SplitTables)]
    for optimizer in _of_modules(sharded) + of_tables:
        if type(optimizer) not in (_FusedOptimizer, *_FusedOptimizer.__bases__):
            raise TORCHREC.changed(f"the tables' optimizer is a {type(optimizer).__name__}")
        optimizer.__class__ = _FusedOptimizer
        (stock_group,) = optimizer.param_groups
        group = optimizer.param_groups[0] = _Group(stock_group)
        tables = group.tables = TORCHREC.read(optimizer, "_emb_module")
        for state in optimizer.state.values():
            for key in [key for key in state if key.endswith(_SECOND_MOMENT)]:
                _wrap_loaders()
                count = _compat.sharded_like(state[key], tables.iter, TORCHREC.read(optimizer, "_pg"))
                state[key.removesuffix(_SECOND_MOMENT) + _STEP_COUNT] = count


@contextlib.contextmanager
def resharding(sharded: Any, names: Sequence[str], env: Any) -> Iterator[None]:
    """The block builds the tables anew, and on other ranks. Each keeps its count of steps and its learning rate."""
    # For each table: its steps, its learning rate, its number of moments, and whether its updates wait for a step. The
    # ranks that hold it tell the others.
    facts = torch.zeros(len(names), 4, dtype=torch.float64, device=TORCHREC.read(sharded, "_device"))
    for optimizer in _of_modules(sharded):
        tables = TORCHREC.read(optimizer, "_emb_module")
        moments = len(tables.table_states()[0])
        waits = tables.accumulates or tables.is_taken_over
        own = [int(tables.iter), float(optimizer.param_groups[0]["lr"]), moments, waits]
        facts[[names.index(name) for name in tables.table_names]] = facts.new_tensor(own)
    dist.all_reduce(facts, dist.ReduceOp.MAX, env.process_group)
    by_table = [dict(zip(names, row, strict=True)) for row in facts.T.tolist()]
    steps, learning_rates, moments_by_table, waits_by_table = by_table
    if waiting := [name for name in names if waits_by_table[name]]:
        raise NotImplementedError(
            f"resharding builds the tables {waiting} anew, and the optimizers that step them would keep the old ones; "
            "save a checkpoint, and load it into a model that has the new plan"
        )
    if losing := [name for name in names if moments_by_table[name] > 1]:
        raise NotImplementedError(
            f"TorchRec's resharding keeps only the first moment, and the tables {losing} have two; "
            "save a checkpoint, and load it into a model that has the new plan"
        )
    yield
    connect(sharded)
    for optimizer in _of_modules(sharded):
        tables = TORCHREC.read(optimizer, "_emb_module")
        tables.set_optimizer_step(int(max(steps[name] for name in tables.table_names)))
        optimizer.param_groups[0]["lr"] = max(learning_rates[name] for name in tables.table_names)


# The count of steps in checkpoints


def _is_count(key: object) -> bool:
    return isinstance(key, str) and key.endswith(_STEP_COUNT)


def _warn_of_absence() -> None:
    warnings.warn(
        "the checkpoint has no count of steps, which Adam's and LAMB's bias correction needs: TorchRec's own sharders "
        "don't save it. Call model.fused_optimizer.set_optimizer_step(steps) after loading.",
        stacklevel=3,
    )


def _with_own_counts(saved: Mapping[str, Any], own: Mapping[str, Any]) -> Mapping[str, Any]:
    """One table's saved state, with a count only if the loading optimizer has one. An absent one keeps its value."""
    counts = {key: value for key, value in own.items() if _is_count(key)}
    if counts.keys() == set(filter(_is_count, saved)):
        return saved
    if counts:
        _warn_of_absence()
    return {key: value for key, value in saved.items() if not _is_count(key)} | counts


@functools.cache
def _wrap_loaders() -> None:
    keyed = TORCHREC.find("optim.keyed", "KeyedOptimizer")
    stock_load = keyed.load_state_dict
    planner = "distributed.checkpoint.default_planner"
    stock_plan = TORCH.find(planner, "create_default_local_load_plan")

    @functools.wraps(stock_load)
    def load_state_dict(self: Any, state_dict: Mapping[str, Any]) -> None:
        saved = dict(state_dict["state"])
        own = self.state
        for name, parameter in self.params.items():
            if name in saved and parameter in own:
                saved[name] = _with_own_counts(saved[name], own[parameter])
        stock_load(self, {**state_dict, "state": saved})

    @functools.wraps(stock_plan)
    def create_plan(state_dict: dict[str, Any], metadata: Any, *args: Any, **kwargs: Any) -> Any:
        if absent := set(filter(_is_count, state_dict)) - metadata.state_dict_metadata.keys():
            _warn_of_absence()
            state_dict = {key: value for key, value in state_dict.items() if key not in absent}
        return stock_plan(state_dict, metadata, *args, **kwargs)

    keyed.load_state_dict = load_state_dict
    TORCH.module(planner).create_default_local_load_plan = create_plan
