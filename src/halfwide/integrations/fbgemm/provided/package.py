"""The modules of `fbgemm_gpu` that TorchRec imports, and the names in each."""

import dataclasses
import enum
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch

from halfwide.integrations.dependencies import FBGEMM
from halfwide.integrations.fbgemm import arguments, enums
from halfwide.integrations.fbgemm.dense import DenseTableBatchedEmbeddingBagsCodegen
from halfwide.integrations.fbgemm.provided import absent, codec, pooled
from halfwide.integrations.fbgemm.split import SplitTableBatchedEmbeddingBagsCodegen


class ProvidedModule(ModuleType):
    """A module that halfwide supplies in place of FBGEMM's."""


@dataclasses.dataclass
class RESParams:
    """Settings for streaming raw embeddings. TorchRec makes one for every fused module, even with streaming off."""

    res_server_port: int = 0
    res_store_shards: int = 1
    table_names: list[str] = dataclasses.field(default_factory=list)
    table_offsets: list[int] = dataclasses.field(default_factory=list)
    table_sizes: list[int] = dataclasses.field(default_factory=list)


class BackendType(enum.IntEnum):
    """The stores behind FBGEMM's key-value tables. TorchRec's signatures have these as defaults."""

    SSD = 0
    DRAM = 1
    PS = 2
    DRAM_SSD = 3


def _named(*classes: type) -> dict[str, object]:
    return {each.__name__: each for each in classes}


def _absent(*names: str) -> dict[str, object]:
    return {name: absent.class_named(name) for name in names}


def _contents() -> dict[str, dict[str, object]]:
    """The names in each module, by its path under the package. A parent comes before its children."""
    formats = _named(enums.EmbOptimType, enums.SparseType)
    modes = _named(enums.BoundsCheckMode, enums.EmbeddingLocation, enums.PoolingMode)
    config = modes | _named(enums.ComputeDevice, arguments.RecordCacheMetrics)
    settings = config | _named(enums.CacheAlgorithm, arguments.MultiPassPrefetchConfig)
    tables = _named(
        absent.tables_like(DenseTableBatchedEmbeddingBagsCodegen),
        absent.tables_like(SplitTableBatchedEmbeddingBagsCodegen),
    )
    training = tables | settings | _named(enums.SparseType, enums.WeightDecayMode, RESParams)
    training["OptimType"] = enums.EmbOptimType
    inference = modes | _absent("IntNBitTableBatchedEmbeddingBagsCodegen")
    inference["rounded_row_size_in_bytes"] = absent.function("rounded_row_size_in_bytes")
    key_value = _named(BackendType) | _absent("EvictionPolicy", "KVZCHParams", "KVZCHTBEConfig")
    ssd_tables = _absent("SSDTableBatchedEmbeddingBags")
    return {
        "permute_pooled_embedding_modules": _named(pooled.PermutePooledEmbeddings),
        "permute_pooled_embedding_modules_split": _named(pooled.PermutePooledEmbeddingsSplit),
        "quantize_comm": _named(codec.QuantizedCommCodec) | _absent("QuantizationContext"),
        "quantize_utils": _absent("RoundingMode"),
        "sparse_ops": {},  # FBGEMM's registers the fake implementations, which our operators don't need
        "split_embedding_configs": formats,
        "split_table_batched_embeddings_ops": tables,
        "split_table_batched_embeddings_ops_common": settings | key_value,
        "split_table_batched_embeddings_ops_inference": inference,
        "split_table_batched_embeddings_ops_training": training,
        "tbe": {},
        "tbe.cache": {},
        "tbe.cache.kv_embedding_ops_inference": _absent("KVEmbeddingInference"),
        "tbe.config": config,
        "tbe.config.embedding_config": config,
        "tbe.monitoring": _absent("TBEStatsReporterConfig"),
        "tbe.ssd": key_value | ssd_tables | {"ASSOC": 64 if torch.version.hip else 32},  # the ways of their cache
        "tbe.ssd.training": ssd_tables,
        "tbe.ssd.utils": {},
        "tbe.ssd.utils.partially_materialized_tensor": _absent("PartiallyMaterializedTensor"),
    }


def _empty_module(name: str) -> ModuleType:
    module = ProvidedModule(name, ProvidedModule.__doc__)
    module.__spec__ = ModuleSpec(name, loader=None, origin="provided by halfwide", is_package=True)
    module.__path__ = []  # so that importing any other submodule fails with that submodule's name
    return module


def build() -> dict[str, ModuleType]:
    """The package and its modules, by their names in `sys.modules`."""
    modules = {FBGEMM.package: _empty_module(FBGEMM.package)}
    for path, names in _contents().items():
        name = f"{FBGEMM.package}.{path}"
        modules[name] = _empty_module(name)
        vars(modules[name]).update(names)
        parent, _, child = name.rpartition(".")
        setattr(modules[parent], child, modules[name])
    return modules
