"""Two ranks with no FBGEMM and halfwide's sharders, against two with FBGEMM and TorchRec's own sharders."""

import functools
import importlib.util
import logging
import os
import sys
import warnings
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import halfwide as hw
from halfwide.integrations.fbgemm import provide_fbgemm_gpu
from tests.integrations.torchrec import models
from tests.integrations.torchrec.models import CACHED, Setup, Table
from tests.integrations.torchrec.test_training import (
    AGAINST_ANOTHER_PLAN,
    AGAINST_STOCK,
    BY_ROW,
    BY_TABLE,
    MIXED,
    PLANS,
    sequences,
)
from tests.support.ranks import joined, run_on_two

STEPS = range(3)
PREFETCHING = "PrefetchTrainPipelineSparseDist"


class Run(NamedTuple):
    setup: Setup
    head: type = models.Head
    samples: tuple = (12, 12)  # of each rank
    deduplicates: bool = False
    expands: bool = False  # a variable batch, before the model sees it
    sends_fp16: bool = False
    weighs_positions: bool = False
    remaps_ids: bool = False
    pipeline: str | None = None


class Regrouping(models.Head):
    """Each of TorchRec's ways to regroup. One feature is used twice, and with a factor for each column."""

    def __init__(self, device):
        from torchrec.modules.regroup import KTRegroupAsDict

        super().__init__(device)
        self.groups = [["c1", "a0"], ["b0", "c0"]]
        self.regroup = KTRegroupAsDict([*self.groups, ["a0"]], ["x", "y", "z"])

    def forward(self, found):
        from torchrec.sparse.jagged_tensor import KeyedTensor, permute_multi_embedding, regroup_kts

        ways = KeyedTensor.regroup, permute_multi_embedding, regroup_kts
        parts = [part for way in ways for part in way([found], self.groups)] + list(self.regroup([found]).values())
        joined = torch.cat(parts, 1)
        joined = joined * torch.linspace(0.1, 0.5, joined.size(1), device=joined.device)
        return super().forward(KeyedTensor(["all"], [joined.size(1)], joined))


class Padding(models.Head):
    def forward(self, found):
        from torchrec import JaggedTensor

        padded = {name: jagged.to_padded_dense(2, 0.25) for name, jagged in found.items()}
        return super().forward(
            {name: JaggedTensor(dense, lengths=found[name].lengths()) for name, dense in padded.items()}
        )


class BesideRemappedIds(models.Head):
    def forward(self, found):
        embeddings, _ = found
        return super().forward(embeddings)


def with_managed_collisions(sparse, sharder, device):
    from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
    from torchrec.modules import mc_modules
    from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingCollection

    configs = sparse.embedding_configs()
    remappers = {
        config.name: mc_modules.MCHManagedCollisionModule(
            config.num_embeddings, device, mc_modules.LFU_EvictionPolicy(), eviction_interval=2, input_hash_size=40
        )
        for config in configs
    }
    collisions = mc_modules.ManagedCollisionCollection(remappers, configs)
    return ManagedCollisionEmbeddingCollection(sparse, collisions), ManagedCollisionEmbeddingCollectionSharder(sharder)


def expanded(batch):
    """The plain batch that a variable one stands for."""
    from torchrec import KeyedJaggedTensor

    features = zip(batch.to_dict().values(), batch.inverse_indices()[1].tolist(), strict=True)
    bags = [jagged.values().split(jagged.lengths().tolist())[each] for jagged, samples in features for each in samples]
    return KeyedJaggedTensor(batch.keys(), torch.cat(bags), lengths=torch.tensor([len(bag) for bag in bags]))


def build(run, ours):
    from torchrec.distributed import DistributedModelParallel
    from torchrec.distributed import fbgemm_qcomm_codec as qcomm
    from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingPlan
    from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
    from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

    setup = run.setup._replace(weighted=True) if run.weighs_positions else run.setup
    device = torch.device(setup.device)
    options = {"use_index_dedup": True} if run.deduplicates else {}
    if run.sends_fp16:
        config = qcomm.QCommsConfig(qcomm.CommType.FP16, qcomm.CommType.FP16, backward_loss_scale=128.0)
        options["qcomm_codecs_registry"] = qcomm.get_qcomm_codecs_registry(config, device=device)
    plain = models.sharder(setup, ours)
    sharder = type(plain)(fused_params=plain.fused_params, **options)
    sparse = models.collection(setup)
    if run.weighs_positions:
        longest = {name: 3 for table in setup.tables for name in table.feature_names}
        sparse = FeatureProcessedEmbeddingBagCollection(sparse, PositionWeightedModuleCollection(longest, device))
        sharder = FeatureProcessedEmbeddingBagCollectionSharder(sharder)
    if run.remaps_ids:
        sparse, sharder = with_managed_collisions(sparse, sharder, device)
    model = models.Model(sparse, device)
    model.head = run.head(device)
    plan = ShardingPlan({"sparse": models.table_plan(setup)})
    model = DistributedModelParallel(model, device=device, plan=plan, sharders=[sharder])
    first = {name.split(".")[-2]: tensor for name, tensor in models.first_weights(setup).items()}  # by table
    tables = {name: first[name.split(".")[-2]] for name in model.state_dict() if name.endswith(".weight")}
    model.load_state_dict(model.state_dict() | tables)
    torch.manual_seed(0)  # an evicted row is drawn anew
    return model


def train(run, ours):
    """The loss and the embeddings of each step, and then the weights."""
    from torchrec.distributed import train_pipeline

    model = build(run, ours)
    optimizer = models.optimizer_of(model)
    batches = [models.batch(run.setup, step, run.samples[dist.get_rank()]) for step in STEPS]
    steps = []
    model.module.head.register_forward_hook(
        lambda _, __, results: steps.append([each.detach().cpu() for each in results])
    )
    if run.pipeline == PREFETCHING:
        models.train_in_pipeline(model, run.setup, STEPS)
    elif run.pipeline:
        pipeline = getattr(train_pipeline, run.pipeline)(model, optimizer, torch.device(run.setup.device))
        source = iter(batches)
        for _ in STEPS:
            pipeline.progress(source)
    else:
        for batch in batches:
            optimizer.zero_grad()
            loss, _ = model(expanded(batch) if run.expands else batch)
            loss.backward()
            optimizer.step()
    assert len(steps) == len(STEPS)
    return steps, models.weights(model)


ALIKE = {
    **{name: Run(setup) for name, setup in AGAINST_STOCK.items()},
    "uneven-bags": Run(BY_TABLE._replace(weighted=True), samples=(5, 9)),
    "uneven-sequences": Run(sequences(BY_ROW), samples=(5, 9)),
    "regrouped": Run(BY_TABLE, Regrouping),
    "padded": Run(sequences(BY_ROW), Padding),
    "fp16-collectives": Run(BY_TABLE, sends_fp16=True),
    "position-weights": Run(BY_TABLE, weighs_positions=True),
    "managed-collisions": Run(
        sequences(BY_ROW).each(rows=20)._replace(optimizer="EXACT_SGD"), BesideRemappedIds, remaps_ids=True
    ),
    "base-pipeline": Run(MIXED, pipeline="TrainPipelineBase"),
    "sparse-dist-pipeline": Run(MIXED, pipeline="TrainPipelineSparseDist"),
}
SGD = sequences(BY_TABLE)._replace(optimizer="EXACT_SGD").given(learning_rate=models.RATE / 100)
VARIABLE = sequences(BY_ROW)._replace(variable=True)
# Ours, and FBGEMM's. Where its CPU build can't run ours, its own is another with the same mathematics.
RUNS = {
    **{name: (run, run) for name, run in ALIKE.items()},
    **{
        name: (Run(setup), Run(other._replace(variable=setup.variable)))
        for name, (setup, other) in AGAINST_ANOTHER_PLAN.items()
    },
    **{
        f"deduplicated-{name}": (Run(sequences(setup), deduplicates=True), Run(sequences(setup)))
        for name, setup in PLANS.items()
    },
    "prefetch-pipeline": (
        Run(BY_ROW.each(kernel=CACHED).given(prefetch_pipeline=True), pipeline=PREFETCHING),
        Run(BY_ROW),
    ),
    "sequences-data-parallel": (Run(SGD.each(place="everywhere")), Run(SGD)),
    "variable-sequences": (Run(VARIABLE), Run(VARIABLE, expands=True)),
}


def quietly():
    warnings.filterwarnings("ignore", module="torch|fbgemm")  # about each other's deprecations
    logging.disable(logging.WARNING)


def with_fbgemm():
    quietly()
    sys.path.append(os.environ["REAL_FBGEMM"])


def without_fbgemm():
    quietly()
    assert importlib.util.find_spec("fbgemm_gpu") is None
    provide_fbgemm_gpu()


def record(run, folder):
    torch.save(train(run, ours=False), folder / f"{dist.get_rank()}.pt")


def repeat(run, recorded, folder):
    models.assert_close(train(run, ours=True), torch.load(recorded / f"{dist.get_rank()}.pt"))


@pytest.fixture(scope="module")
def checks(tmp_path_factory):
    if "REAL_FBGEMM" not in os.environ:
        pytest.skip("run make test-without-fbgemm")
    folder = tmp_path_factory.mktemp("with")
    records = {name: functools.partial(record, theirs) for name, (_, theirs) in RUNS.items()}
    repeats = {name: functools.partial(repeat, ours, folder / name) for name, (ours, _) in RUNS.items()}
    return (
        run_on_two(with_fbgemm, records, folder),
        run_on_two(without_fbgemm, repeats, tmp_path_factory.mktemp("without")),
    )


@pytest.mark.without_fbgemm
@pytest.mark.parametrize("name", RUNS)
def test_the_losses_and_weights_are_fbgemms(checks, name):
    for check in checks:
        check(name)


# On a GPU, TorchRec permutes variable batches by another operator.
ON_ONE_RANK = Setup((Table("a", 50, 16, (0, 0)), Table("b", 31, 16, "rows"), Table("c", 7, 16, 0, features=2)))
GPU_RUNS = [
    Run(ON_ONE_RANK),
    Run(ON_ONE_RANK.each(place="everywhere")),
    Run(sequences(ON_ONE_RANK)),
    Run(SGD.each(place="everywhere")),
    Run(ON_ONE_RANK._replace(weighted=True), Regrouping),
    Run(ON_ONE_RANK._replace(weighted=True, variable=True)),
    Run(ON_ONE_RANK, pipeline="TrainPipelineSparseDist"),
    Run(sequences(ON_ONE_RANK), Padding, deduplicates=True),
    Run(sequences(ON_ONE_RANK)._replace(variable=True)),
]


def compare_with_the_cpu(_, folder, device, backend):
    quietly()
    sys.modules["fbgemm_gpu"] = None  # which hides any that is installed
    provide_fbgemm_gpu()
    (folder / "cpu").mkdir()
    with joined(folder / "cpu"):
        expected = [train(run, ours=True) for run in GPU_RUNS]
    with joined(folder, backend=backend), hw.trace() as calls:
        found = [train(run._replace(setup=run.setup._replace(device=device)), ours=True) for run in GPU_RUNS]
    models.assert_close(found, expected)
    on_kernels = {call.op for call in calls if call.route == "triton"}
    assert {f"jagged_{op}" for op in ("offsets", "permute", "bucketize", "invert", "columns")} <= on_kernels


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("torchrec"), reason="there is no TorchRec here")
def test_a_gpu_trains_as_the_cpu_does(tmp_path):
    mp.spawn(compare_with_the_cpu, (tmp_path, "cuda:0", "nccl"))
