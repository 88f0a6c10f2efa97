"""The same model under torchrun, with its tables sharded by TorchRec."""

import torch
import torchrec
from torch import nn
from torchrec.distributed import DistributedModelParallel, embeddingbag
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingPlan

from examples.movielens.data import FEATURES
from examples.movielens.model import CACHED, LOAD_FACTOR, WIDTH, Recommender, fbgemm
from halfwide.integrations.torchrec import EmbeddingBagCollectionSharder, embedding_modules


class Tables(nn.Module):
    def __init__(self, start, dtype):
        super().__init__()
        configs = [
            torchrec.EmbeddingBagConfig(
                name=table,
                num_embeddings=len(weights),
                embedding_dim=WIDTH,
                feature_names=[feature for feature in FEATURES if FEATURES[feature] == table],
                pooling=torchrec.PoolingType.MEAN,
                data_type=torchrec.DataType.FP16 if dtype == torch.float16 else torchrec.DataType.FP32,
            )
            for table, weights in start.items()
        ]
        self.bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))

    def forward(self, indices, offsets):
        pooled = self.bags(torchrec.KeyedJaggedTensor(list(FEATURES), indices, offsets=offsets)).to_dict()
        return torch.cat([pooled[feature] for feature in FEATURES], 1)


def build(run, start, seed, device):
    """The model, and those of this rank's modules that have a cache."""
    settings = {
        "optimizer": fbgemm().OptimType.EXACT_ROWWISE_ADAGRAD,
        "learning_rate": run.lr,
        "output_dtype": fbgemm().SparseType.from_dtype(run.out_dtype),
        "cache_load_factor": LOAD_FACTOR,
    }
    # This is all that differs between FBGEMM and halfwide.
    make = embeddingbag.EmbeddingBagCollectionSharder if run.fbgemm else EmbeddingBagCollectionSharder
    sharder = make(fused_params=settings)

    # All by row: beside such a table, TorchRec 1.8 divides the mean of a table-wise one by its bag's length twice.
    places = {
        table: row_wise(compute_kernel="fused_uvm_caching" if run.cached and table in CACHED else "fused")
        for table in start
    }
    model = Recommender(Tables(start, run.dtype), seed)
    plan = construct_module_sharding_plan(model.tables.bags, places, sharder=sharder, device_type=device.type)
    model.top.to(device)
    model = DistributedModelParallel(model, device=device, sharders=[sharder], plan=ShardingPlan({"tables.bags": plan}))

    state = model.state_dict()
    for table, weights in start.items():
        for shard in state[f"tables.bags.embedding_bags.{table}.weight"].local_shards():
            shard.tensor.copy_(weights[shard.metadata.shard_offsets[0] :][: len(shard.tensor)])
    model.load_state_dict(state)
    return model, [tables for tables in embedding_modules(model) if tables.cache_shape] if run.cached else []
