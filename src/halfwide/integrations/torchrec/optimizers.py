"""TorchRec's fused optimizers, kept in step with the tables: their learning rate, and their count of steps."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from halfwide.integrations.hosts import TORCHREC
from halfwide.integrations.torchrec import step_counts
from halfwide.integrations.torchrec.tables import SplitTables


class _Group(dict[str, Any]):
    """A parameter group that hands on a new learning rate at once.

    TorchRec does so at `step()` and `zero_grad()`, and a scheduler that runs after both would act one step late.
    """

    tables: SplitTables | None = None  # unpickling sets the items first

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr" and self.tables is not None:
            self.tables.set_learning_rate(value)
        super().__setitem__(key, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value


def _of_modules(sharded: Any) -> list[Any]:
    """One optimizer for each table-batched module."""
    return [optimizer for _, optimizer in TORCHREC.read(sharded.fused_optimizer, "optimizers")]


def _of_tables(sharded: Any) -> list[Any]:
    """TorchRec also hangs an optimizer on each table's parameter."""
    found = [each for parameter in sharded.parameters() for each in getattr(parameter, "_in_backward_optimizers", ())]
    return [optimizer for optimizer in found if isinstance(getattr(optimizer, "_emb_module", None), SplitTables)]


def _tables_of(optimizer: Any) -> Any:
    return TORCHREC.read(optimizer, "_emb_module")


def connect(sharded: Any) -> None:
    for optimizer in _of_modules(sharded) + _of_tables(sharded):
        (stock_group,) = optimizer.param_groups
        group = _Group(stock_group)
        group.tables = _tables_of(optimizer)
        optimizer.param_groups[0] = group
        step_counts.add(optimizer, _tables_of(optimizer).iter)


@contextlib.contextmanager
def resharding(sharded: Any, names: Sequence[str], env: Any) -> Iterator[None]:
    """The block builds the tables anew, and on other ranks. Each keeps its count of steps and its learning rate."""
    facts = torch.zeros(len(names), 3, dtype=torch.float64, device=TORCHREC.read(sharded, "_device"))
    for optimizer in _of_modules(sharded):
        tables = _tables_of(optimizer)
        moments = len(tables.table_states()[0])
        own = [int(tables.iter), float(optimizer.param_groups[0]["lr"]), moments]
        facts[[names.index(name) for name in tables.table_names]] = facts.new_tensor(own)
    dist.all_reduce(facts, dist.ReduceOp.MAX, env.process_group)
    steps, learning_rates, moments_by_table = (dict(zip(names, row, strict=True)) for row in facts.T.tolist())
    if losing := [name for name in names if moments_by_table[name] > 1]:
        raise NotImplementedError(
            f"TorchRec's resharding keeps only the first moment, and the tables {losing} have two; "
            "save a checkpoint, and load it into a model that has the new plan"
        )
    yield
    connect(sharded)
    for optimizer in _of_modules(sharded):
        tables = _tables_of(optimizer)
        tables.set_optimizer_step(int(max(steps[name] for name in tables.table_names)))
        optimizer.param_groups[0]["lr"] = max(learning_rates[name] for name in tables.table_names)
