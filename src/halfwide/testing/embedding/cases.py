"""Embedding steps to run. The tests, `check` and `bench` share them, and `verdicts` judges each step."""

import warnings
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

import halfwide as hw
from halfwide.testing.embedding import oracle
from halfwide.testing.embedding.oracle import Batch, Model
from halfwide.testing.embedding.verdicts import judge_pipeline, judge_step
from halfwide.testing.estimates import GRID
from halfwide.testing.judging import Verdict

FAMILY = "embedding"  # how reports name its ops together

# Rates are large and decay is strong, so that every term of a formula stands far above the rounding of a BF16 row.
OPTIMIZERS: dict[str, hw.optim.Optimizer] = {
    "sgd": hw.optim.SGD(lr=0.3),
    "adagrad": hw.optim.Adagrad(lr=0.3, eps=0.01),
    "rowwise_adagrad": hw.optim.RowwiseAdagrad(lr=0.3, eps=0.01),
    "rowwise_adagrad_l2": hw.optim.RowwiseAdagrad(lr=0.3, eps=0.01, weight_decay=0.2),
    "rowwise_adagrad_decoupled": hw.optim.RowwiseAdagrad(lr=0.3, eps=0.01, weight_decay=0.2, decoupled=True),
    "rowwise_adagrad_max_norm": hw.optim.RowwiseAdagrad(lr=0.3, eps=0.01, max_norm=6.0),
    "adam": hw.optim.Adam(lr=0.3, beta1=0.8, beta2=0.9, eps=0.01, weight_decay=0.2),
    "rowwise_adam": hw.optim.Adam(lr=0.3, beta1=0.8, beta2=0.9, eps=0.01, weight_decay=0.2, rowwise=True),
    "lamb": hw.optim.LAMB(lr=0.3, beta1=0.8, beta2=0.9, eps=0.01, weight_decay=0.2),
    "rowwise_lamb": hw.optim.LAMB(lr=0.3, beta1=0.8, beta2=0.9, eps=0.01, weight_decay=0.2, rowwise=True),
    "lars": hw.optim.LARS(lr=0.6, momentum=0.7, eta=0.5, weight_decay=0.2),
}


@dataclass(frozen=True)
class BagCase:
    """Some training steps of one module. Bags have uneven lengths, and some are empty."""

    tables: tuple[tuple[int, int], ...]  # rows and width
    optimizer: str | hw.optim.Optimizer | None = "sgd"  # a string is a name in OPTIMIZERS
    bags: int = 6  # of each feature
    length: float = 3  # of a bag, on average
    features: tuple[int, ...] | None = None
    batch_sizes: tuple[tuple[int, ...], ...] | None = None  # [feature][rank], in place of `bags`
    pooling: str = "sum"
    dtype: torch.dtype = torch.float32
    out_dtype: torch.dtype = torch.float32
    state_dtype: torch.dtype | tuple[torch.dtype, torch.dtype] = torch.float32
    index_dtype: torch.dtype = torch.int64
    weighted: bool = False
    repeats: tuple[int, ...] = ()  # the first feature also reads row i exactly repeats[i] times
    faulty: bool = False  # some indices are out of range or -1, and some offsets are out of order
    stochastic_rounding: bool = True
    max_gradient: float | None = None
    accumulate: bool = False  # two backward passes make a step
    sparse: bool = False
    steps: int = 2
    resumed: bool = False  # start from random moments and a later step, so that one step shows a whole formula
    bounds: str | None = None  # the default, or "warn" for a faulty case
    locations: str | tuple[str, ...] = "device"
    sets: int = 1  # of the cache, if a table is cached
    algorithm: str = "lru"
    cache_dtype: torch.dtype | None = None

    def __str__(self) -> str:
        changed = [field.name for field in fields(self)[2:] if getattr(self, field.name) != field.default]
        tables = ",".join(f"{rows}x{width}" for rows, width in self.tables)
        words = [tables if len(self.tables) <= 8 else f"{len(self.tables)} tables", str(self.optimizer or "gradient")]
        words += [f"{name}={getattr(self, name)}".replace(" ", "") for name in changed]
        return " ".join(words).replace("torch.", "")

    @property
    def bounds_mode(self) -> str:
        return self.bounds or ("warn" if self.faulty else "fatal")

    @property
    def places(self) -> tuple[str, ...]:
        return (self.locations,) * len(self.tables) if isinstance(self.locations, str) else self.locations

    @property
    def cache(self) -> hw.Cache | None:
        settings = hw.Cache(algorithm=self.algorithm, dtype=self.cache_dtype, sets=self.sets)
        return settings if "cached" in self.places else None

    @property
    def on_device(self) -> "BagCase":
        return replace(self, locations="device")

    @property
    def model(self) -> Model:
        features = self.features or range(len(self.tables))
        lines = tuple(self.cache_dtype if place == "cached" else None for place in self.places)
        return Model(self.tables, features, self.pooling, self.max_gradient, self.stochastic_rounding, lines)


_FP16, _BF16, _INT32 = torch.float16, torch.bfloat16, torch.int32
_PAIR = (20, 36), (7, 36)
_TRIO, _MIXED = ((150, 36), (7, 8), (20, 36)), ("cached", "device", "host")
_PIPELINED_STEPS = 3
AROUND_A_WAVE = 31, 32, 33, 63, 64, 65

CASES = (
    *(BagCase(_PAIR, name, bags=4) for name in OPTIMIZERS),
    # Precisions, at widths that are no multiple of a wave.
    BagCase(((20, 160), (7, 160)), "rowwise_adagrad", dtype=_FP16, out_dtype=_BF16),
    BagCase(((20, 320),), "adam", dtype=_BF16, out_dtype=_FP16, index_dtype=_INT32),
    BagCase(_PAIR, dtype=_FP16, out_dtype=_FP16, stochastic_rounding=False),
    BagCase(_PAIR, dtype=_BF16, out_dtype=_BF16, stochastic_rounding=False),
    BagCase(_PAIR, "rowwise_adagrad", dtype=torch.float8_e4m3fn),
    BagCase(_PAIR, "rowwise_adam", dtype=_FP16, state_dtype=_BF16, repeats=(129,), resumed=True, steps=1),
    # Pooling, weights and clipping.
    BagCase(_PAIR, pooling="mean"),
    BagCase(_PAIR, pooling="none", features=(1, 0, 1)),
    BagCase(_PAIR, weighted=True),
    BagCase(_PAIR, "rowwise_adagrad", pooling="mean", weighted=True, max_gradient=0.5),
    # Layouts.
    BagCase(((9, 1), (9, 3), (5, 6), (9, 130), (4, 2052)), "rowwise_adagrad", bags=3),
    BagCase(((5, 1), (5, 3)), "rowwise_adam"),  # a lane holds as many elements as moments
    BagCase(((3, 4096),), "rowwise_lamb", bags=2, weighted=True),
    BagCase(((9, 8), (5, 36)), "adagrad", features=(0, 1, 0, 0)),
    BagCase(((9, 8), (5, 36)), features=(1, 0, 1), batch_sizes=((1, 2), (0, 3), (4, 0)), weighted=True),
    BagCase(((2, 4),) * 66, bags=1, length=1, steps=1),  # more tables than a kernel looks through at once
    # Long segments of one row, and long bags.
    BagCase(_PAIR, "rowwise_adagrad", repeats=AROUND_A_WAVE),
    BagCase(_PAIR, "adam", repeats=(7, 8, 9, 127, 128, 129, 1), resumed=True, steps=1),
    BagCase(((4, 36),), repeats=(2150,), steps=1),  # more sorted blocks than a kernel looks through at once
    BagCase(((300, 36),), bags=2, length=150, pooling="mean", steps=1),
    BagCase(((300, 36), (9, 4)), batch_sizes=((1, 1), (0, 1)), length=200, weighted=True, faulty=True, steps=1),
    # Bad input that is repaired.
    BagCase(_PAIR, "rowwise_adagrad", faulty=True),
    BagCase(((9, 36), (0, 36), (5, 36)), pooling="mean", weighted=True, faulty=True, index_dtype=_INT32),
    BagCase(_PAIR, pooling="none", faulty=True),
    # Gradients that are kept.
    BagCase(_PAIR, "rowwise_adagrad", accumulate=True),
    BagCase(((9, 8), (5, 36)), None, features=(0, 1, 0), repeats=(70,)),
    BagCase(_PAIR, None, sparse=True, repeats=(70,)),
    # Tables in host memory. A batch has more rows than the one set of the cache has ways.
    BagCase(_PAIR, "adagrad", locations="host"),
    BagCase(_PAIR, "adagrad", state_dtype=_BF16, stochastic_rounding=False, locations="host"),
    BagCase(_TRIO, "rowwise_adagrad", bags=4, length=25, dtype=_FP16, weighted=True, locations=_MIXED),
    BagCase(_TRIO, "adam", bags=4, length=25, out_dtype=_BF16, locations=_MIXED, algorithm="lfu", cache_dtype=_FP16),
    # Empty sizes.
    BagCase(_PAIR, bags=0),
    BagCase(_PAIR, length=0, pooling="mean", weighted=True),
    BagCase(((0, 36), (7, 36), (0, 36)), "rowwise_adagrad"),
    BagCase(((0, 36),), faulty=True),
)

# Sizes that fill a GPU, and that take the other sort, several spans of offsets, and longer sorted blocks.
GPU_CASES = (
    BagCase(((100_000, 128), (50, 128), (1_000_000, 128)), "rowwise_adagrad", 3000, 12, dtype=_FP16),
    BagCase(((100_000, 128), (50, 128)), "rowwise_adagrad", 2048, 16, dtype=_FP16),  # 2^16 lookups
    BagCase(((200_000, 32), (50, 32)), "rowwise_adagrad", 30_000, 20, repeats=(200_000, 127, 128, 129)),
    BagCase(((5000, 160), (3, 160)), "adam", 1000, 4, out_dtype=_BF16, repeats=(100_000, 4097, 1025, 1)),
    BagCase(((50_000, 128), (3, 128)), "adam", 3000, 12, dtype=_BF16, state_dtype=_BF16),
    BagCase(((5000, 36), (70_000, 36)), "sgd", 20_000, 8, pooling="mean", weighted=True, faulty=True),
    BagCase(((30_000, 64), (999, 1000)), "rowwise_lamb", 500, 20, dtype=_BF16, index_dtype=_INT32, repeats=(9000,)),
    BagCase(((50_000, 64),), "sgd", 300, 250, pooling="none"),
    BagCase(((50_000, 128), (900, 8), (70, 600)), "sgd", 7, 3000, pooling="mean", dtype=_FP16, weighted=True),
    BagCase(((9000, 320), (80, 32)), "lars", batch_sizes=((3000, 0, 2500), (1, 4000, 77)), length=8),
    BagCase(((40_000, 64), (9, 64)), None, 5000, 8, sparse=True),
    BagCase(((300_000, 128), (50, 128)), "rowwise_adagrad", 3000, 12, dtype=_FP16, locations="cached", sets=997),
    BagCase(
        ((90_000, 160),), "sgd", 9000, 8, dtype=_BF16, repeats=(9000,), locations="cached", sets=500, algorithm="lfu"
    ),
)


def make_bags(case: BagCase, device: torch.device | str, seed: int = 0) -> hw.nn.EmbeddingBags:
    """A module with normal weights, which are the same on every route."""
    names = "features", "pooling", "dtype", "out_dtype", "stochastic_rounding", "max_gradient", "accumulate", "sparse"
    arguments = {name: getattr(case, name) for name in names}
    arguments |= {"bounds": case.bounds_mode, "locations": case.locations, "cache": case.cache}
    arguments |= {"state_dtype": case.state_dtype}
    optimizer = OPTIMIZERS[case.optimizer] if isinstance(case.optimizer, str) else case.optimizer
    bags = hw.nn.EmbeddingBags(case.tables, optimizer, seed=seed, device=device, **arguments)
    generator = torch.Generator(device).manual_seed(seed)
    for table in bags.table_weights():
        table.copy_(torch.randn(table.shape, generator=generator, device=device))
    if case.resumed:
        bags.steps.fill_(3)
        for moments in bags.table_states():
            for moment in moments:
                moment.uniform_(0.1, 2, generator=generator)
    return bags


def _feature_indices(case: BagCase, feature: int, bags: int, generator: torch.Generator) -> Tensor:
    table = case.model.features[feature]
    rows, count = case.tables[table][0], round(bags * case.length)
    reserved = len(case.repeats) if table == case.model.features[0] else 0
    indices = torch.randint(
        reserved, max(rows, reserved + 1), (count * (rows > 0 or case.faulty),), generator=generator
    )
    if case.faulty:
        limits = torch.iinfo(case.index_dtype)
        # The last of these is a good index to code that looks at only its low half.
        bad = torch.tensor([rows, -1, -2, limits.max, limits.min, 2 ** (limits.bits // 2) + 1])
        indices[::3] = bad[torch.arange(len(indices[::3])) % len(bad)]
    if feature == 0 and case.repeats and bags:
        indices = torch.cat([indices, torch.arange(reserved).repeat_interleave(torch.tensor(case.repeats))])
    return indices[torch.randperm(len(indices), generator=generator)]


def make_batch(case: BagCase, device: torch.device | str, seed: int = 0) -> Batch:
    generator = torch.Generator().manual_seed(seed)
    counts = [sum(ranks) for ranks in case.batch_sizes] if case.batch_sizes else [case.bags] * len(case.model.features)
    parts, starts, total = [], [], 0
    for feature, bags in enumerate(counts):
        parts.append(_feature_indices(case, feature, bags, generator))
        cuts = torch.randint(len(parts[-1]) + 1, (bags,), generator=generator).sort().values
        cuts[:1] = 0
        starts.append(total + cuts)
        total += len(parts[-1])
    offsets = torch.cat([*starts, torch.tensor([total])])
    if case.faulty and len(offsets) > 4:
        offsets[0], offsets[len(offsets) // 3], offsets[-3], offsets[-1] = 2, -5, total + 9, total - 1
    weights = torch.randn(total, generator=generator).to(device).requires_grad_() if case.weighted else None
    indices = torch.cat(parts).to(device, case.index_dtype)
    return Batch(indices, offsets.to(device, case.index_dtype), weights, case.batch_sizes)


def make_gradient(case: BagCase, batch: Batch, seed: int = 0) -> Tensor:
    """For hot rows it is coarse: their sums are then exact in FP32, so one lost lookup in a million shows."""
    device = batch.indices.device
    generator = torch.Generator(device).manual_seed(seed + 2**31)
    gradient = torch.randn(oracle.output_shape(case.model, batch), generator=generator, device=device)
    return ((gradient / GRID).round() * GRID if case.repeats else gradient).to(case.out_dtype)


def make_passes(case: BagCase, device: torch.device | str, step: int = 0) -> list[tuple[Batch, Tensor]]:
    """The batches of one step, each with the gradient of its output."""
    seeds = range(2 * step, 2 * step + 1 + case.accumulate)
    return [(batch := make_batch(case, device, seed), make_gradient(case, batch, seed)) for seed in seeds]


def _bounds_warnings(case: BagCase) -> AbstractContextManager[None]:
    return warnings.catch_warnings(action="ignore" if case.faulty else "error", category=hw.BoundsWarning)


def verify(case: BagCase, device: torch.device | str, seed: int = 0) -> Verdict:
    """Train on whichever routes the options give, and say what is wrong with the first wrong step, if there is one."""
    bags, verdicts = make_bags(case, device, seed), []
    for step in range(case.steps):
        with _bounds_warnings(case):
            verdicts.append(judge_step(bags, case.model, make_passes(case, device, seed + step)))
        if verdicts[-1].fault:
            break
        if case.optimizer:
            bags.set_learning_rate(bags.learning_rate * 0.75)
    fault = verdicts[-1].fault and f"step {len(verdicts)}: {verdicts[-1].fault}"
    # Judging a step flushes the cache, so those steps never evict a dirty line.
    if not fault and case.cache and case.cache_dtype in (None, case.dtype):
        twins = make_bags(case, device, seed), make_bags(case.on_device, device, seed)
        with _bounds_warnings(case):
            fault = judge_pipeline(*twins, [make_passes(case, device, seed + step) for step in range(_PIPELINED_STEPS)])
    return Verdict([call for verdict in verdicts for call in verdict.calls], max(v.error for v in verdicts), fault)
