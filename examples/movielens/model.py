"""The model, the runs that are compared, and their tables on one process."""

import importlib
from typing import NamedTuple

import torch
from torch import nn

import halfwide as hw
from examples.movielens.data import FEATURES

WIDTH = 16
CACHED = "users", "movies", "words"  # the other tables are tiny
LOAD_FACTOR = 0.4


class Run(NamedTuple):
    dtype: torch.dtype = torch.float32
    out_dtype: torch.dtype = torch.float32  # and so the type of the gradient
    cached: bool = False
    fbgemm: bool = False
    lr: float = 0.05


RUNS = {
    "FP32": Run(),
    "FP16, BF16 gradients, cache": Run(torch.float16, torch.bfloat16, cached=True),
    "FBGEMM": Run(fbgemm=True),
    "frozen tables": Run(lr=0.0),
}


class Recommender(nn.Module):
    """A small DLRM: an MLP over the features' embeddings and the dot product of every pair of them."""

    def __init__(self, tables, seed):
        super().__init__()
        count = len(FEATURES)
        torch.manual_seed(seed)
        self.tables = tables
        self.top = nn.Sequential(nn.Linear(count * WIDTH + count * count, 64), nn.SiLU(), nn.Linear(64, 1))

    def forward(self, indices, offsets):
        pooled = self.tables(indices, offsets).float().unflatten(1, (len(FEATURES), WIDTH))
        pairs = (pooled @ pooled.mT).triu(1)
        return self.top(torch.cat([pooled.flatten(1), pairs.flatten(1)], 1)).squeeze(1)


def first_weights(rows, seed):
    """FP16 holds them exactly, so that every run has the same start."""
    generator = torch.Generator().manual_seed(seed)
    return {table: (0.05 * torch.randn(count, WIDTH, generator=generator)).half() for table, count in rows.items()}


def fbgemm():
    return importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")


def fbgemm_tables(shapes, features, lr, device):
    library = fbgemm()
    location, compute = ("DEVICE", "CUDA") if device.type == "cuda" else ("HOST", "CPU")
    return library.SplitTableBatchedEmbeddingBagsCodegen(
        [(*shape, library.EmbeddingLocation[location], library.ComputeDevice[compute]) for shape in shapes],
        features,
        optimizer=library.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=lr,
        pooling_mode=library.PoolingMode.MEAN,
        device=device,
    )


def build(run, start, seed, device):
    """The model, and those of its modules that have a cache."""
    shapes = [tuple(weights.shape) for weights in start.values()]
    features = [list(start).index(table) for table in FEATURES.values()]
    if run.fbgemm:
        tables = fbgemm_tables(shapes, features, run.lr, device)
        views = tables.split_embedding_weights()
    else:
        tables = hw.nn.EmbeddingBags(
            shapes,
            hw.optim.RowwiseAdagrad(run.lr, eps=1e-8),
            features=features,
            pooling="mean",
            dtype=run.dtype,
            out_dtype=run.out_dtype,
            locations=["cached" if run.cached and table in CACHED else "device" for table in start],
            cache=hw.Cache(LOAD_FACTOR) if run.cached else None,
            seed=seed,
            device=device,
        )
        views = tables.table_weights()
    for view, weights in zip(views, start.values(), strict=True):
        view.copy_(weights)
    model = Recommender(tables, seed)
    model.top.to(device)
    return model, [tables] if run.cached else []
