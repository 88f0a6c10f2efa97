"""TorchRec's sharded collections, made to keep halfwide's tables, to lose no update, and to take right means."""

from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import halfwide as hw
from halfwide.integrations.hosts import TORCHREC
from halfwide.integrations.torchrec import building, means, optimizers, plans, quantizing
from halfwide.integrations.torchrec.tables import DenseTables, SplitTables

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


def _minding_caches(stock: Any) -> Any:
    """Not a mixin: Python lets an object take only a class whose first base has the layout of its own."""
    TORCHREC.read(stock, "reset_parameters")

    class MindingCaches(stock):  # type: ignore[misc]
        def reset_parameters(self) -> None:
            super().reset_parameters()
            for tables in _cached(self):
                tables.reset_cache_states()

        def _save_to_state_dict(self, *args: Any) -> None:
            # A checkpoint may be read straight into the result. Asking for views has the clean lines reread.
            for tables in _cached(self):
                tables.split_embedding_weights()
            super()._save_to_state_dict(*args)

        def _load_from_state_dict(self, *args: Any) -> None:
            # TorchRec is about to drop every line unwritten, even if the load then skips a table or fails.
            for tables in _cached(self):
                tables.flush_for_load()
            super()._load_from_state_dict(*args)

        def update_shards(self, changed_sharding_params: building.Plan, env: Any, *args: Any, **kwargs: Any) -> None:
            """Resharding builds all the tables anew."""
            plan = {**TORCHREC.read(self, "module_sharding_plan"), **changed_sharding_params}
            plans.check(plan, env)
            with optimizers.resharding(self, sorted(plan), env), building.ours(plan):
                super().update_shards(changed_sharding_params, env, *args, **kwargs)
                tables_in(self)
            self._columns_to_divide = None

    # TorchRec reshards only bags so far. Without this method, resharding would quietly bring FBGEMM's tables back.
    if stock is _Bags or hasattr(stock, "update_shards"):
        TORCHREC.check_takes(TORCHREC.read(stock, "update_shards"), "changed_sharding_params", "env")
    else:
        del MindingCaches.update_shards
    return MindingCaches


class ShardedEmbeddingBagCollection(_minding_caches(_Bags)):  # type: ignore[misc]
    _columns_to_divide: Tensor | None = None

    def input_dist(self, ctx: Any, *args: Any, **kwargs: Any) -> Any:
        distributed = super().input_dist(ctx, *args, **kwargs)
        if (divisor := TORCHREC.read(ctx, "divisor")) is not None:
            if self._columns_to_divide is None:
                self._columns_to_divide = means.columns_to_divide(self, divisor.device)
            ctx.divisor = divisor.where(self._columns_to_divide, 1)
        return distributed


class ShardedEmbeddingCollection(_minding_caches(_Sequences)):  # type: ignore[misc]
    pass


def adopt(sharded: Any, kind: type) -> Any:
    """Give what TorchRec's sharder built our subclass, `kind`. Its constructor's arguments stay TorchRec's business."""
    if type(sharded) not in (_Bags, _Sequences):
        raise TORCHREC.changed(f"the sharder returns a {type(sharded).__name__}")
    if any(set(tables.locations) != {"device"} for tables in tables_in(sharded)):
        quantizing.guard()
    if type(sharded) is _Bags:
        means.measure_every_bag(sharded)
    optimizers.connect(sharded)
    sharded.__class__ = kind
    return sharded


def embedding_modules(model: nn.Module) -> list[hw.nn.EmbeddingBags]:
    """The modules that hold this rank's tables. `model.modules()` doesn't reach them."""
    ours = ShardedEmbeddingBagCollection, ShardedEmbeddingCollection
    return [tables for module in model.modules() if isinstance(module, ours) for tables in tables_in(module)]
