"""The two sharders."""

from typing import Any

from halfwide.integrations.hosts import TORCHREC
from halfwide.integrations.torchrec import building, plans, sharded


def _stock(path: str, name: str) -> Any:
    sharder = TORCHREC.find(path, name)
    TORCHREC.check_takes(TORCHREC.read(sharder, "shard"), "module", "params", "env")
    TORCHREC.check_signature(
        TORCHREC.read(sharder, "compute_kernels"), ("self", "sharding_type", "compute_device_type")
    )
    TORCHREC.read(sharder, "shardable_parameters")
    return sharder


_BagSharder = _stock("distributed.embeddingbag", "EmbeddingBagCollectionSharder")
_SequenceSharder = _stock("distributed.embedding", "EmbeddingCollectionSharder")


class _OnHalfwide:
    sharded_module_type: type

    def shard(self, module: Any, params: building.Plan, env: Any, *args: Any, **kwargs: Any) -> Any:
        plan = {name: params[name] for name in self.shardable_parameters(module) if name in params}  # type: ignore[attr-defined]
        plans.check(plan, env)
        with building.ours(plan):
            built = super().shard(module, params, env, *args, **kwargs)  # type: ignore[misc]
        return sharded.adopt(built, self.sharded_module_type)

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        offered = super().compute_kernels(sharding_type, compute_device_type)  # type: ignore[misc]
        return [kernel for kernel in offered if kernel in plans.COMPUTE_KERNELS]


class EmbeddingBagCollectionSharder(_OnHalfwide, _BagSharder):  # type: ignore[misc, valid-type]
    """TorchRec's sharder of that name, with the same arguments, whose tables run on `hw.nn.EmbeddingBags`."""

    sharded_module_type = sharded.ShardedEmbeddingBagCollection


class EmbeddingCollectionSharder(_OnHalfwide, _SequenceSharder):  # type: ignore[misc, valid-type]
    """TorchRec's sharder of that name, with the same arguments, whose tables run on `hw.nn.EmbeddingBags`."""

    sharded_module_type = sharded.ShardedEmbeddingCollection
