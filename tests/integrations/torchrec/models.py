"""A small sharded model, with our sharder or TorchRec's, its batches, and what to compare."""

import contextlib
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch import nn

import halfwide as hw

RATE = 0.1
CACHED = "fused_uvm_caching"
TRAINING_OPS = {"embedding_forward", "embedding_update"}


class Table(NamedTuple):
    name: str
    rows: int
    width: int
    place: object = 0  # a rank, "rows", "everywhere", or a rank for each group of columns
    kernel: str = "fused"
    features: int = 1
    pooling: str = "SUM"
    precision: str = "FP32"

    @property
    def feature_names(self):
        return [f"{self.name}{number}" for number in range(self.features)]


class Setup(NamedTuple):
    tables: tuple
    pooled: bool = True
    weighted: bool = False
    variable: bool = False
    optimizer: str = "EXACT_ROWWISE_ADAGRAD"
    fused_params: tuple = ()
    device: str = "cpu"

    def each(self, **changes):
        return self._replace(tables=tuple(table._replace(**changes) for table in self.tables))

    def given(self, **fused_params):
        return self._replace(fused_params=(*self.fused_params, *fused_params.items()))


class Head(nn.Module):
    """The loss is no linear function of a row, so that a stale one changes the gradient too."""

    def __init__(self, device):
        super().__init__()
        self.scale = nn.Parameter(torch.ones((), device=device))

    def forward(self, found):
        if hasattr(found, "to_dict"):
            found = found.to_dict()
        else:
            found = {name: jagged.values() for name, jagged in found.items()}
        values = torch.cat([found[name].flatten() for name in sorted(found)])
        return (self.scale * values.float() + 0.5).sin().sum(), values.detach()


class Model(nn.Module):
    def __init__(self, sparse, device="cpu"):
        super().__init__()
        self.sparse = sparse
        self.head = Head(device)

    def forward(self, features):
        return self.head(self.sparse(features))


def collection(setup):
    import torchrec

    configs = []
    for table in setup.tables:
        shape = {"name": table.name, "num_embeddings": table.rows, "embedding_dim": table.width}
        shape |= {"feature_names": table.feature_names, "data_type": torchrec.DataType[table.precision]}
        pooling = torchrec.PoolingType[table.pooling]
        configs.append(
            torchrec.EmbeddingBagConfig(**shape, pooling=pooling) if setup.pooled else torchrec.EmbeddingConfig(**shape)
        )
    if setup.pooled:
        return torchrec.EmbeddingBagCollection(configs, setup.weighted, torch.device("meta"))
    return torchrec.EmbeddingCollection(configs, torch.device("meta"))


def sharder(setup, ours=True):
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from torchrec.distributed import embedding, embeddingbag

    from halfwide.integrations import torchrec as integration

    # Adagrad's first step is g / (|g| + eps), so a tiny eps would magnify the rounding of a tiny gradient.
    params = {"optimizer": EmbOptimType[setup.optimizer], "learning_rate": RATE, "eps": 0.1} | dict(setup.fused_params)
    if setup.pooled:
        return (integration if ours else embeddingbag).EmbeddingBagCollectionSharder(params)
    return (integration if ours else embedding).EmbeddingCollectionSharder(params)


def table_plan(setup):
    from torchrec.distributed import sharding_plan as plans

    def placed(table):
        if table.place == "everywhere":
            return plans.data_parallel()
        if table.place == "rows":
            return plans.row_wise(compute_kernel=table.kernel)
        if isinstance(table.place, tuple):
            return plans.column_wise(list(table.place), compute_kernel=table.kernel)
        return plans.table_wise(table.place, compute_kernel=table.kernel)

    places = {table.name: placed(table) for table in setup.tables}
    ranks = dist.get_world_size()
    device = torch.device(setup.device).type
    return plans.construct_module_sharding_plan(collection(setup), places, sharder(setup, False), ranks, ranks, device)


def first_weights(setup, seed=0):
    generator = torch.Generator().manual_seed(seed)
    kind = "embedding_bags" if setup.pooled else "embeddings"
    drawn = {table.name: torch.randn(table.rows, table.width, generator=generator) for table in setup.tables}
    tables = {f"sparse.{kind}.{name}.weight": table / 4 for name, table in drawn.items()}
    return tables | {"head.scale": torch.ones(())}


def build(setup, ours=True, *, seed=0, planned=False, **arguments):
    """`seed=None` keeps the weights that TorchRec draws."""
    from torchrec.distributed import DistributedModelParallel
    from torchrec.distributed.types import ShardingPlan

    model = DistributedModelParallel(
        Model(collection(setup), setup.device),
        device=torch.device(setup.device),
        plan=None if planned else ShardingPlan({"sparse": table_plan(setup)}),
        sharders=[sharder(setup, ours)],
        **arguments,
    )
    if seed is not None:
        model.load_state_dict(first_weights(setup, seed))
    return model


def optimizer_of(model):
    from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper
    from torchrec.optim.optimizers import in_backward_optimizer_filter

    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    for name in model.fused_optimizer.params:  # after resharding, the filter no longer knows them
        dense.pop(name, None)
    wrapped = KeyedOptimizerWrapper(dense, lambda parameters: torch.optim.SGD(parameters, RATE / 100))
    return CombinedOptimizer([model.fused_optimizer, wrapped])


def batch(setup, step, samples=12):
    """Each rank's is its own. With `variable`, each feature has its own count of distinct samples."""
    from torchrec import KeyedJaggedTensor

    generator = torch.Generator().manual_seed(2 * step + dist.get_rank())

    def below(limit, count):
        return torch.randint(limit, (count,), generator=generator)

    rows = {name: table.rows for table in setup.tables for name in table.feature_names}
    sizes = [1 + int(below(samples, 1)) if setup.variable else samples for _ in rows]
    if setup.variable and setup.pooled and any(table.place == "rows" for table in setup.tables):
        # gloo gathers only equal sizes. These add up alike on both ranks, where the last two features share a table.
        sizes = [3 + step, 5, *((2, 7) if dist.get_rank() else (7, 2))]
    lengths = [below(4, size) for size in sizes]
    values = torch.cat([below(limit, int(bags.sum())) for limit, bags in zip(rows.values(), lengths, strict=True)])
    extras = {"weights": torch.rand(len(values), generator=generator)} if setup.weighted else {}
    if setup.variable:
        extras["stride_per_key_per_rank"] = [[size] for size in sizes]
        extras["inverse_indices"] = list(rows), torch.stack([below(size, samples) for size in sizes])
    return KeyedJaggedTensor(list(rows), values, lengths=torch.cat(lengths), **extras).to(torch.device(setup.device))


def train(model, setup, steps, optimizer=None):
    """The embeddings of each step."""
    optimizer, outputs = optimizer or optimizer_of(model), []
    for step in steps:
        optimizer.zero_grad()
        loss, values = model(batch(setup, step))
        loss.backward()
        optimizer.step()
        outputs.append(values)
    return outputs


def train_in_pipeline(model, setup, steps):
    """As `train`, with the next batch prefetched between each forward and its backward."""
    from torchrec.distributed.train_pipeline import PrefetchTrainPipelineSparseDist

    pipeline = PrefetchTrainPipelineSparseDist(model, optimizer_of(model), torch.device(setup.device))
    batches = (batch(setup._replace(device="cpu"), step) for step in steps)
    with pytest.MonkeyPatch.context() as patch:
        if setup.device == "cpu":  # the pipeline prefetches only if it has a stream
            pipeline._data_dist_stream = torch.cpu.Stream()
            pipeline._data_dist_stream.device = torch.device("cpu")
            patch.setattr(torch.Tensor, "record_stream", lambda *_: None)
        return [pipeline.progress(batches) for _ in steps]


def _whole(tensor):
    if not hasattr(tensor, "local_shards"):
        return tensor.detach().to("cpu", copy=True)
    whole = torch.zeros(tensor.size(), dtype=torch.float64)
    for shard in tensor.local_shards():
        spans = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes, strict=True)
        whole[tuple(slice(start, start + size) for start, size in spans)] = shard.tensor.cpu()
    if dist.get_world_size() > 1:
        dist.all_reduce(whole)
    return whole.to(tensor.dtype)


def weights(model):
    """A copy of each whole tensor, on every rank."""
    return {name: _whole(tensor) for name, tensor in sorted(model.state_dict().items())}


def moments(model):
    """This rank's shards of the fused optimizer's state."""
    states = model.fused_optimizer.state_dict()["state"]
    return {
        name: [shard.tensor.to("cpu", copy=True) for shard in tensor.local_shards()]
        for state in states.values()
        for name, tensor in state.items()
    }


def assert_close(ours, stock):
    torch.testing.assert_close(ours, stock, rtol=1e-5, atol=2e-6)


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@contextlib.contextmanager
def only_halfwide(*ops, route="torch"):
    """Fail unless the block runs our `ops`, by `route`, and never enters one of FBGEMM's own modules."""
    strangers = []

    def note(module, _):
        if type(module).__module__.startswith("fbgemm_gpu.split_table"):
            strangers.append(module)

    with nn.modules.module.register_module_forward_pre_hook(note), hw.trace() as calls:
        yield calls
    assert not strangers
    assert {call.op for call in calls} >= set(ops)
    assert {call.route for call in calls} <= {route}


def tables_of(model):
    from halfwide.integrations.torchrec import embedding_modules

    return embedding_modules(model)
