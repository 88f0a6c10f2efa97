"""TorchRec's sharded collections, made to keep halfwide's tables, to lose no update, and to take right means."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import halfwide as hw
from halfwide.adapters import ShardedTables
from halfwide.integrations.dependencies import TORCHREC
from halfwide.integrations.torchrec import building, optimizers
from halfwide.integrations.torchrec.tables import DenseTables, SplitTables, guard_quantization

_Bags = TORCHREC.find("distributed.embeddingbag", "ShardedEmbeddingBagCollection")
_Sequences = TORCHREC.find("distributed.embedding", "ShardedEmbeddingCollection")


def tables_in(sharded: Any) -> list[SplitTables | DenseTables]:
    """This rank's table-batched modules. Any that is not ours means that TorchRec now builds them in another way."""
    if not (lookups := TORCHREC.read(sharded, "_lookups")):  # a rank without tables has lookups too
        raise TORCHREC.changed(f"{type(sharded).__name__} has no lookups once it is built")
    found = []
    for lookup in lookups:
        while isinstance(lookup, DistributedDataParallel):
            lookup = lookup.module
        for kernel in TORCHREC.read(lookup, "_emb_modules"):
            tables = TORCHREC.read(kernel, "emb_module")
            if not isinstance(tables, SplitTables | DenseTables):
                names = [table.name for table in kernel.config.embedding_tables]
                raise TORCHREC.changed(f"the tables {names} were built as {type(tables).__module__}'s, not halfwide's")
            found.append(tables)
    return found


def _cached(sharded: Any) -> list[SplitTables]:
    return [tables for tables in tables_in(sharded) if isinstance(tables, SplitTables) and tables.cache_shape]


def _drop_waiting_gradients(sharded: Any) -> None:
    """They belong to the rows that are about to be replaced."""
    for tables in tables_in(sharded):
        if isinstance(tables, SplitTables):
            tables.zero_grad()


def _cache_aware(stock: Any) -> Any:
    """A subclass of a sharded collection that keeps the tables' caches right through resets, saves and loads.

    It also shows its tables to a `TableOptimizer`.

    It is no mixin, because Python lets an object take only a class whose first base has the layout of its own.
    """
    TORCHREC.read(stock, "reset_parameters")

    class CacheAware(stock):  # type: ignore[misc]
        def sharded_tables(self) -> ShardedTables:
            """For `hw.optim.TableOptimizer`."""
            return ShardedTables(tables_in(self), TORCHREC.read(self, "_env").process_group)

        def reset_parameters(self) -> None:
            _drop_waiting_gradients(self)
            super().reset_parameters()
            for tables in _cached(self):
                tables.reset_cache_states()

        def _save_to_state_dict(self, *args: Any) -> None:
            # A checkpoint may be read straight into the result. Taking views makes the cache reread its clean lines.
            for tables in _cached(self):
                tables.split_embedding_weights()
            super()._save_to_state_dict(*args)

        def _load_from_state_dict(self, *args: Any) -> None:
            _drop_waiting_gradients(self)
            # TorchRec is about to drop every line unwritten, even if the load then skips a table or fails.
            for tables in _cached(self):
                tables.flush_for_load()
            super()._load_from_state_dict(*args)

        def update_shards(self, changed_sharding_params: building.Plan, env: Any, *args: Any, **kwargs: Any) -> None:
            """Resharding builds all the tables anew."""
            plan = {**TORCHREC.read(self, "module_sharding_plan"), **changed_sharding_params}
            building.check_plan(plan, env)
            with optimizers.resharding(self, sorted(plan), env), building.ours(plan):
                super().update_shards(changed_sharding_params, env, *args, **kwargs)
                tables_in(self)
            self._columns_to_divide = None

    # TorchRec reshards only bags so far. Without this method, resharding would quietly bring FBGEMM's tables back.
    if stock is _Bags or hasattr(stock, "update_shards"):
        TORCHREC.check_takes(TORCHREC.read(stock, "update_shards"), "changed_sharding_params", "env")
    else:
        del CacheAware.update_shards
    return CacheAware


def _columns_to_divide(sharded: Any, device: torch.device) -> Tensor:
    """A mask of the output's columns that TorchRec may divide by their bags' lengths.

    A table that is sharded by rows gives sums, so TorchRec takes its means afterwards, from the whole output. Left to
    itself it would also divide the tables that are sharded in any other way, whatever their pooling.
    """
    configs = TORCHREC.read(sharded, "_embedding_bag_configs")
    plan = sharded.module_sharding_plan
    names_by_table = TORCHREC.find("modules.embedding_modules", "get_embedding_names_by_table")(configs)
    summed = {
        name
        for config, names in zip(configs, names_by_table, strict=True)
        if config.pooling.name == "MEAN" and plan[config.name].sharding_type in ("row_wise", "table_row_wise")
        for name in names
    }
    outputs = zip(TORCHREC.read(sharded, "_embedding_names"), TORCHREC.read(sharded, "_embedding_dims"), strict=True)
    return torch.tensor([name in summed for name, width in outputs for _ in range(width)], device=device)


class ShardedEmbeddingBagCollection(_cache_aware(_Bags)):  # type: ignore[misc]
    """What `EmbeddingBagCollectionSharder.shard` returns."""

    _columns_to_divide: Tensor | None = None

    def input_dist(self, ctx: Any, *args: Any, **kwargs: Any) -> Any:
        distributed = super().input_dist(ctx, *args, **kwargs)
        if (divisor := TORCHREC.read(ctx, "divisor")) is not None:
            if self._columns_to_divide is None:
                self._columns_to_divide = _columns_to_divide(self, divisor.device)
            ctx.divisor = divisor.where(self._columns_to_divide, 1)
        return distributed


class ShardedEmbeddingCollection(_cache_aware(_Sequences)):  # type: ignore[misc]
    """What `EmbeddingCollectionSharder.shard` returns."""


def adopt(sharded: nn.Module, kind: type[nn.Module]) -> nn.Module:
    """Give what TorchRec's sharder built our subclass, `kind`. Its constructor's arguments stay TorchRec's business."""
    if type(sharded) not in (_Bags, _Sequences):
        raise TORCHREC.changed(f"the sharder returns a {type(sharded).__name__}")
    if any(set(tables.locations) != {"device"} for tables in tables_in(sharded)):
        guard_quantization()
    if type(sharded) is _Bags:
        # TorchRec's divisor leaves out a feature that a table of sums shares. Have it hold the lengths of all features.
        TORCHREC.read(sharded, "_pooling_type_to_rs_features").pop("SUM", None)
    optimizers.connect(sharded)
    sharded.__class__ = kind
    return sharded


def embedding_modules(model: nn.Module) -> list[hw.nn.EmbeddingBags]:
    """Find the modules that hold this rank's tables, which `model.modules()` doesn't reach.

    Args:
        model: A `DistributedModelParallel`, or any module with sharded collections in it.

    Returns:
        The table-batched modules of each collection that one of halfwide's sharders built.

    Raises:
        HostChangedError: TorchRec no longer keeps them where it did.
    """
    ours = ShardedEmbeddingBagCollection, ShardedEmbeddingCollection
    return [tables for module in model.modules() if isinstance(module, ours) for tables in tables_in(module)]
