"""Modules and batches for the adapter's tests. `library` is the adapter or FBGEMM's own training module."""

import torch

from halfwide.integrations import fbgemm
from tests.support.checks import runs_on

TABLES = [(11, 8), (5, 4), (7, 12)]
SAME_WIDTH = [(11, 8), (5, 8), (7, 8)]
# Two features for each table, in order: only then does FBGEMM's CPU build apply rowwise Adagrad's weight decay.
SHARED = [0, 0, 1, 1, 2, 2]
BATCH_SIZES = [[1, 2], [2, 1], [0, 3], [4, 0], [2, 2], [1, 0]]
LARGE = [(150, 8), (40, 4), (120, 12)]  # a batch of these overflows one set of a cache
MIXED = ["MANAGED_CACHING", None, "MANAGED"]  # None is the compute device's own memory
CACHED = ["MANAGED_CACHING", None, "MANAGED_CACHING"]
FUSED = [
    "EXACT_SGD",
    "EXACT_ADAGRAD",
    "EXACT_ROWWISE_ADAGRAD",
    "ADAM",
    "PARTIAL_ROWWISE_ADAM",
    "LAMB",
    "PARTIAL_ROWWISE_LAMB",
    "LARS_SGD",
]
_ENUMS = {
    "optimizer": "OptimType",
    "pooling_mode": "PoolingMode",
    "bounds_check_mode": "BoundsCheckMode",
    "weight_decay_mode": "WeightDecayMode",
    "weights_precision": "SparseType",
    "output_dtype": "SparseType",
    "cache_precision": "SparseType",
    "cache_algorithm": "CacheAlgorithm",
}


def default_route(device):
    return runs_on("triton" if device == "cuda" else "torch")


def with_enums(library, arguments):
    """Tests name a member by a string, which becomes that library's own."""
    return {k: getattr(library, _ENUMS[k])[v] if k in _ENUMS else v for k, v in arguments.items()}


def specs(tables, device, library=fbgemm, locations=None):
    home, compute = ("HOST", "CPU") if device == "cpu" else ("DEVICE", "CUDA")
    located = zip(tables, locations or [None] * len(tables), strict=True)
    return [
        (*table, library.EmbeddingLocation[name or home], library.ComputeDevice[compute]) for table, name in located
    ]


def filled(module, seed):
    generator = torch.Generator().manual_seed(seed)
    for table in module.split_embedding_weights():
        table.copy_(torch.randn(table.shape, generator=generator))
    return module


def split(device="cpu", tables=TABLES, features=SHARED, *, library=fbgemm, seed=0, locations=None, **arguments):
    make = library.SplitTableBatchedEmbeddingBagsCodegen
    return filled(make(specs(tables, device, library, locations), features, **with_enums(library, arguments)), seed)


def dense(device="cpu", tables=TABLES, features=SHARED, *, library=fbgemm, seed=0, **arguments):
    make = library.DenseTableBatchedEmbeddingBagsCodegen
    return filled(make(tables, features, use_cpu=device == "cpu", **with_enums(library, arguments)), seed)


def batch(device="cpu", seed=0, tables=TABLES, features=SHARED, batch_sizes=None, dtype=torch.int64):
    """Indices and offsets, with empty bags and repeated rows."""
    generator = torch.Generator().manual_seed(seed)
    bags = [4] * len(features) if batch_sizes is None else [sum(sizes) for sizes in batch_sizes]
    lengths = [torch.randint(5, (count,), generator=generator) for count in bags]
    indices = [
        torch.randint(tables[table][0], (int(of_feature.sum()),), generator=generator)
        for table, of_feature in zip(features, lengths, strict=True)
    ]
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), *lengths]).cumsum(0)
    return torch.cat(indices).to(device, dtype), offsets.to(device, dtype)


def noise(like, seed=0):
    dtype = like.dtype if like.is_floating_point() else torch.float32
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed)).to(like.device, dtype)


def train(module, indices, offsets, *args, **kwargs):
    """One step. The module gets copies, since FBGEMM repairs its input in place."""
    output = module(indices.clone(), offsets.clone(), *args, **kwargs)
    output.backward(noise(output))
    return output.detach()


def trained(module, device="cpu", seeds=(1, 2), tables=TABLES):
    for seed in seeds:
        train(module, *batch(device, seed, tables))
    return module


def state_of(module):
    """A copy of the tables and the optimizer's state."""
    states = module.split_optimizer_states() if hasattr(module, "split_optimizer_states") else []
    tensors = [*module.split_embedding_weights(), *(state for of_table in states for state in of_table)]
    return [tensor.to("cpu", torch.float32, copy=True) for tensor in tensors]


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)
