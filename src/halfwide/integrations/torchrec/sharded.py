"""TorchRec's sharded collections, made to keep halfwide's tables and to lose no update that is in a cache."""

from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

import halfwide as hw
from halfwide.integrations.torchrec import building, host, plans
from halfwide.integrations.torchrec.tables import DenseTables, SplitTables

_Bags = host.find("embeddingbag", "ShardedEmbeddingBagCollection", "reset_parameters", "update_shards")
_Sequences = host.find("embedding", "ShardedEmbeddingCollection", "reset_parameters")


def tables_in(sharded: Any) -> list[SplitTables | DenseTables]:
    """This rank's table-batched modules. Any that is not ours means that TorchRec now builds them in another way."""
    found = []
    for lookup in host.read(sharded, "_lookups"):
        while isinstance(lookup, DistributedDataParallel):
            lookup = lookup.module
        for kernel in host.read(lookup, "_emb_modules"):
            tables = host.read(kernel, "emb_module")
            if not isinstance(tables, SplitTables | DenseTables):
                names = [table.name for table in kernel.config.embedding_tables]
                raise host.changed(f"the tables {names} were built as {type(tables).__module__}'s, not halfwide's")
            found.append(tables)
    return found


def _cached(sharded: Any) -> list[SplitTables]:
    return [tables for tables in tables_in(sharded) if isinstance(tables, SplitTables) and tables.cache_shape]


def _minding_caches(stock: Any) -> Any:
    """Not a mixin: Python lets an object take only a class whose first base has the layout of its own."""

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

    return MindingCaches


class ShardedEmbeddingBagCollection(_minding_caches(_Bags)):  # type: ignore[misc]
    def update_shards(self, changed_sharding_params: building.Plan, env: Any, *args: Any, **kwargs: Any) -> None:
        """Resharding builds all the tables anew."""
        plan = {**self.module_sharding_plan, **changed_sharding_params}
        plans.check(plan, env)
        with building.ours(plan):
            super().update_shards(changed_sharding_params, env, *args, **kwargs)
        tables_in(self)


class ShardedEmbeddingCollection(_minding_caches(_Sequences)):  # type: ignore[misc]
    pass


def adopt(sharded: Any, kind: type) -> Any:
    """Give what TorchRec's sharder built our subclass, `kind`. Its constructor's arguments stay TorchRec's business."""
    if type(sharded) not in (_Bags, _Sequences):
        raise host.changed(f"the sharder returns a {type(sharded).__name__}")
    tables_in(sharded)
    sharded.__class__ = kind
    return sharded


def embedding_modules(model: nn.Module) -> list[hw.nn.EmbeddingBags]:
    """The modules that hold this rank's tables. `model.modules()` doesn't reach them."""
    ours = ShardedEmbeddingBagCollection, ShardedEmbeddingCollection
    return [tables for module in model.modules() if isinstance(module, ours) for tables in tables_in(module)]
