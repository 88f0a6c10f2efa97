"""The two sharders."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from halfwide.integrations.dependencies import TORCHREC
from halfwide.integrations.torchrec import building, sharded


def _stock(path: str, name: str) -> Any:
    """TorchRec's own sharder, checked for the methods that `_OnHalfwide` calls or overrides."""
    sharder = TORCHREC.find(path, name)
    TORCHREC.check_takes(TORCHREC.read(sharder, "shard"), "module", "params", "env")
    compute_kernels = TORCHREC.read(sharder, "compute_kernels")
    TORCHREC.check_signature(compute_kernels, ("self", "sharding_type", "compute_device_type"))
    TORCHREC.read(sharder, "shardable_parameters")
    TORCHREC.read(sharder, "fused_params")
    return sharder


_BagSharder = _stock("distributed.embeddingbag", "EmbeddingBagCollectionSharder")
_SequenceSharder = _stock("distributed.embedding", "EmbeddingCollectionSharder")


class _StateTypes(dict[str, Any]):
    """`optimizer_state_dtypes`, which TorchRec hashes with the other `fused_params` to group its tables."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))


def _hashable(fused_params: dict[str, Any] | None) -> dict[str, Any] | None:
    if fused_params is None or not isinstance(types := fused_params.get("optimizer_state_dtypes"), Mapping):
        return fused_params
    return {**fused_params, "optimizer_state_dtypes": _StateTypes(types)}


class _OnHalfwide:
    sharded_module_type: type

    @property
    def fused_params(self) -> dict[str, Any] | None:
        """Those that the sharder was given."""
        return _hashable(super().fused_params)  # type: ignore[misc]

    def shard(self, module: Any, params: building.Plan, env: Any, *args: Any, **kwargs: Any) -> nn.Module:
        """Shard a collection as TorchRec does, with halfwide's tables in place of FBGEMM's.

        Args:
            module: The collection.
            params: The `ParameterSharding` of each table, by its name.
            env: TorchRec's `ShardingEnv`. Further arguments go to TorchRec's sharder too.

        Returns:
            The sharded collection, of the class `sharded_module_type`.

        Raises:
            NotImplementedError: The plan or `fused_params` ask for something that halfwide does not serve.
            HostChangedError: TorchRec or FBGEMM builds its tables in another way.
        """
        plan = {name: params[name] for name in self.shardable_parameters(module) if name in params}  # type: ignore[attr-defined]
        building.check_plan(plan, env)
        with building.ours(plan):
            built = super().shard(module, params, env, *args, **kwargs)  # type: ignore[misc]
        return sharded.adopt(built, self.sharded_module_type)

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        """Return those of TorchRec's compute kernels, for this sharding and device, that halfwide serves."""
        offered = super().compute_kernels(sharding_type, compute_device_type)  # type: ignore[misc]
        return [kernel for kernel in offered if kernel in building.COMPUTE_KERNELS]


class EmbeddingBagCollectionSharder(_OnHalfwide, _BagSharder):  # type: ignore[misc, valid-type]
    """TorchRec's sharder of that name, with the same arguments, whose tables run on `hw.nn.EmbeddingBags`."""

    sharded_module_type = sharded.ShardedEmbeddingBagCollection


class EmbeddingCollectionSharder(_OnHalfwide, _SequenceSharder):  # type: ignore[misc, valid-type]
    """TorchRec's sharder of that name, with the same arguments, whose tables run on `hw.nn.EmbeddingBags`."""

    sharded_module_type = sharded.ShardedEmbeddingCollection
