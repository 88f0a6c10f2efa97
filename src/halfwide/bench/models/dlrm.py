"""A training step of DLRM: 26 FP32 tables, two MLPs and a dot interaction under BF16 autocast, and SGD."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import halfwide as hw
from halfwide.bench.embedding.measure import find_fbgemm, with_each_kernel
from halfwide.bench.embedding.workloads import MULTI_HOT
from halfwide.bench.models import rows
from halfwide.bench.reports import OURS, Row
from halfwide.bench.timing import Run
from halfwide.testing import judging

STOCK = "torch.nn.EmbeddingBag"
DENSE_FEATURES = 13

# MLPerf's DLRM-DCNv2 on Criteo, with the tables cut to 2 million rows so that three copies fit.
_MOST = 2_000_000
ROWS = [_MOST, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, _MOST, _MOST, 405282, 10, 2209, 11938, 155, 4, 976, 14]
ROWS += [_MOST, _MOST, _MOST, 590152, 12973, 108, 36]
BAGS = MULTI_HOT

_BATCHES = 8192, 65536  # MLPerf's for one GPU and for all
_CHECKED_TABLES = 0, 5, 21  # a large one, one whose three rows take a whole batch, and one with long bags
_LEARNING_RATE = 1e-3
_CHECKED_MOVE = 2**-12  # of a row, for one lookup. A real step moves a rare row by less than FP32 can show.
_BOUNDS = {"pooled": 1e-5, "update": 2**-10}  # in L2. Rounding the gradient to 8 bits would give 1.7e-3.


class Batch(NamedTuple):
    dense: Tensor
    labels: Tensor
    bags: list[Tensor]  # each table's indices, [batch, bag]
    indices: Tensor  # the same, joined
    offsets: Tensor


class Tables(NamedTuple):
    module: torch.nn.Module
    weights: list[Tensor]
    look_up: Callable[[Batch], Tensor]
    update: Run = lambda: None  # fused ones update in the backward pass


def make_batch(counts: Sequence[int], size: int, device: torch.device, skew: float = 1.05) -> Batch:
    """Rows are drawn by Zipf's law, and the popular ones are scattered over their table, as hashed ids are."""
    chances = ((torch.randperm(count, device=device) + 1).double() ** -skew for count in counts)
    bags = [own.multinomial(size * bag, True).view(size, bag) for own, bag in zip(chances, BAGS, strict=False)]
    offsets = F.pad(torch.tensor([own.shape[1] for own in bags]).repeat_interleave(size).cumsum(0), (1, 0)).to(device)
    dense, labels = torch.rand(size, DENSE_FEATURES, device=device), torch.rand(size, device=device).round()
    return Batch(dense, labels, bags, torch.cat([own.flatten() for own in bags]), offsets)


def our_tables(shapes: list[tuple[int, int]], lr: float, device: torch.device) -> Tables:
    bags = hw.nn.EmbeddingBags(shapes, hw.optim.SGD(lr), device=device)
    return Tables(bags, bags.table_weights(), lambda batch: bags(batch.indices, batch.offsets))


def torch_tables(shapes: list[tuple[int, int]], lr: float, device: torch.device) -> Tables:
    bags = [torch.nn.EmbeddingBag(*shape, mode="sum", sparse=True, device=device) for shape in shapes]
    optimizer = torch.optim.SGD([own.weight for own in bags], lr)

    def look_up(batch: Batch) -> Tensor:
        return torch.cat([own(indices) for own, indices in zip(bags, batch.bags, strict=True)], 1)

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()

    return Tables(torch.nn.ModuleList(bags), [own.weight.detach() for own in bags], look_up, update)


def _fbgemm_tables(shapes: list[tuple[int, int]], lr: float, device: torch.device) -> dict[str, Tables]:
    if not (library := find_fbgemm(device).library):
        return {}
    place = library.EmbeddingLocation.DEVICE, library.ComputeDevice.CUDA
    bags = library.SplitTableBatchedEmbeddingBagsCodegen(
        [(*shape, *place) for shape in shapes], optimizer=library.OptimType.EXACT_SGD, learning_rate=lr, device=device
    )
    look_ups = with_each_kernel(bags, lambda batch: bags(batch.indices, batch.offsets))
    return {name: Tables(bags, bags.split_embedding_weights(), look_up) for name, look_up in look_ups.items()}


def initialise(variants: Sequence[Tables], device: torch.device) -> None:
    """Give all variants the same rows, drawn on `device`. A bag's sum is about as large whatever its length."""
    for bag, *weights in zip(BAGS, *(tables.weights for tables in variants), strict=False):
        values = torch.randn(weights[0].shape, device=device).mul_((weights[0].shape[1] * bag) ** -0.5)
        for weight in weights:
            weight.copy_(values)


def _mlp(*widths: int) -> torch.nn.Sequential:
    layers = torch.nn.Sequential()
    for pair in itertools.pairwise(widths):
        linear = torch.nn.Linear(*pair)
        torch.nn.init.xavier_normal_(linear.weight)  # under torch's default, hardly any gradient reaches the tables
        layers.extend([linear, torch.nn.ReLU()])
    return layers


class Dense(torch.nn.Module):
    """All of DLRM but its tables. At a width of 128 the MLPs are MLPerf's."""

    pairs: Tensor

    def __init__(self, tables: int, width: int) -> None:
        super().__init__()
        left, right = torch.triu_indices(tables + 1, tables + 1, 1)
        self.register_buffer("pairs", F.pad(left * (tables + 1) + right, (0, -len(left) % 8)))  # for tensor cores
        self.bottom = _mlp(DENSE_FEATURES, 4 * width, 2 * width, width)
        self.top = _mlp(width + len(self.pairs), 8 * width, 8 * width, 4 * width, 2 * width, 1)[:-1]

    def forward(self, features: Tensor, pooled: Tensor) -> Tensor:
        bottom = self.bottom(features)
        vectors = torch.cat([bottom, pooled.to(bottom.dtype)], 1).unflatten(1, (-1, bottom.shape[1]))
        dots = (vectors @ vectors.mT).flatten(1).index_select(1, self.pairs)
        logits: Tensor = self.top(torch.cat([bottom, dots], 1))
        return logits[:, 0]


def stepper(tables: Tables, dense: Dense, lr: float, autocast: bool = True) -> Callable[[Batch], Tensor]:
    optimizer = torch.optim.SGD(dense.parameters(), lr)

    def step(batch: Batch) -> Tensor:
        pooled = tables.look_up(batch)
        with torch.autocast(pooled.device.type, torch.bfloat16, enabled=autocast):
            logits = dense(batch.dense, pooled)
        loss = F.binary_cross_entropy_with_logits(logits.float(), batch.labels)
        loss.backward()
        tables.update()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _check(tables: Tables, dense: Dense, step: Callable[[Batch], Tensor], batch: Batch) -> rows.Errors:
    """The errors of some tables' pooled rows and of their update, against float64.

    Their gradient is scaled up, so that FP32 rows show the update. The rows are put back afterwards.
    """
    before = {index: tables.weights[index].double() for index in _CHECKED_TABLES}
    seen: list[Tensor] = []

    def enlarge(grad: Tensor) -> Tensor:
        scales = grad.new_ones(len(BAGS), 1)
        scales[[*_CHECKED_TABLES]] = _CHECKED_MOVE / _LEARNING_RATE / float(grad.std())
        seen.append((grad.unflatten(1, (len(BAGS), -1)) * scales).flatten(1))
        return seen[-1].clone()

    def watch(module: Dense, inputs: tuple[Tensor, Tensor]) -> None:
        _, pooled = inputs
        seen.append(pooled.detach())
        pooled.register_hook(enlarge)

    with dense.register_forward_pre_hook(watch):
        step(batch)
    pooled, upstream = (tensor.unflatten(1, (len(BAGS), -1)) for tensor in seen)
    errors: dict[str, list[float]] = {"pooled": [], "update": []}
    for index, old in before.items():
        exact = F.embedding_bag(batch.bags[index], old.requires_grad_(), mode="sum")
        (gradient,) = torch.autograd.grad(exact, old, upstream[:, index].double())
        errors["pooled"].append(judging.relative_error(pooled[:, index], exact))
        errors["update"].append(judging.relative_error(old - tables.weights[index], _LEARNING_RATE * gradient))
        tables.weights[index].copy_(old.detach())
    return {of: judging.worst(own) for of, own in errors.items()}


def _variant(tables: Tables, dense: Dense, batches: list[Batch]) -> rows.Variant:
    step = stepper(tables, dense, _LEARNING_RATE)
    turns = itertools.cycle(batches)
    check = functools.partial(_check, tables, dense, step, batches[0])
    return rows.Variant(lambda: step(next(turns)), check, rows.bytes_of(tables.module, tables.weights, dense))


def measure(device: torch.device, shrunk: bool, skipped: list[str]) -> Iterator[Row]:
    counts, width = ([min(count, 500) for count in ROWS], 8) if shrunk else (ROWS, 128)
    given = [(count, width) for count in counts], _LEARNING_RATE, device
    torch.manual_seed(0)
    tables = {OURS: our_tables(*given), **_fbgemm_tables(*given), STOCK: torch_tables(*given)}
    initialise(list(tables.values()), device)
    dense = Dense(len(counts), width).to(device)
    description = (
        f"DLRM with {len(counts)} FP32 tables of width {width} and {sum(counts)} rows in all, {sum(BAGS)} lookups a "
        "sample by Zipf's law, its dense part under BF16 autocast, and SGD."
    )
    for size in (size // 256 if shrunk else size for size in _BATCHES):
        batches = [make_batch(counts, size, device) for _ in range(4)]  # so that no step finds its rows in L2
        variants = {name: _variant(own, copy.deepcopy(dense), batches) for name, own in tables.items()}
        yield rows.make(f"DLRM, batch {size}", description, rows.benchmark(variants, device, repeats=4), _BOUNDS)
