"""What the sharders refuse, and that they leave TorchRec as they found it. One rank, in this process."""

import concurrent.futures
import copy
import inspect
import threading

import pytest
import torch

import halfwide as hw
from halfwide.integrations.dependencies import FBGEMM, TORCHREC
from tests.integrations.torchrec import models
from tests.integrations.torchrec.models import CACHED, Setup, Table, batch, build, tables_of, train
from tests.support.dependencies import raises_changed
from tests.support.manual import run_examples
from tests.support.ranks import joined

pytestmark = [pytest.mark.torchrec, pytest.mark.usefixtures("stock_torch")]

SETUP = Setup((Table("a", 50, 16), Table("b", 9, 16, "everywhere")))
FUSED = Setup(SETUP.tables[:1])
NAMES = "SplitTableBatchedEmbeddingBagsCodegen", "DenseTableBatchedEmbeddingBagsCodegen"


@pytest.fixture(scope="module", autouse=True)
def one_rank(tmp_path_factory):
    import torchrec  # noqa: F401  (before `torch.empty` is wrapped)

    with joined(tmp_path_factory.mktemp("rank")):
        yield


@pytest.fixture(autouse=True)
def kernels():
    """TorchRec's module, whose names must be FBGEMM's classes again after every test."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
    from torchrec.distributed import batched_embedding_kernel

    yield batched_embedding_kernel
    assert all(getattr(batched_embedding_kernel, name) is getattr(fbgemm, name) for name in NAMES)


def shard(setup, ours=True):
    from torchrec.distributed.types import ShardingEnv

    env = ShardingEnv.from_process_group(torch.distributed.group.WORLD)
    return models.sharder(setup, ours).shard(
        models.collection(setup), models.table_plan(setup), env, torch.device("cpu")
    )


def ops_of(sharded, setup):
    with hw.trace() as calls:
        assert sharded(batch(setup, 0)).values().shape == (12, 16)
    return [call.op for call in calls]


@pytest.mark.parametrize("pooled", [True, False])
def test_the_sharders_are_torchrecs_and_take_its_arguments(pooled):
    ours, stock = (type(models.sharder(SETUP._replace(pooled=pooled), ours)) for ours in (True, False))
    assert issubclass(ours, stock)
    assert inspect.signature(ours) == inspect.signature(stock)
    assert type(shard(SETUP._replace(pooled=pooled))) is ours().sharded_module_type


def test_the_manuals_example_runs(capsys):
    with models.only_halfwide(*models.TRAINING_OPS):
        run_examples("docs/torchrec.md")
    assert "batches=1" in capsys.readouterr().out


def test_the_planner_is_offered_only_what_is_served():
    sharder = models.sharder(SETUP)
    assert sharder.compute_kernels("table_wise", "cuda") == ["fused", "fused_uvm", CACHED]
    assert sharder.compute_kernels("data_parallel", "cuda") == ["dense"]


@pytest.mark.parametrize("kernel", ["key_value", "fused_triton", "ssd_virtual_table", "customized_kernel"])
def test_other_compute_kernels_are_refused_by_name(kernel):
    with pytest.raises(NotImplementedError, match=f"table 'a'.*'{kernel}'"):
        build(FUSED.each(kernel=kernel))


def test_a_refused_setting_names_its_tables():
    with pytest.raises(NotImplementedError, match=r"(?s)ENSEMBLE_ROWWISE_ADAGRAD.*the tables \['a'\]"):
        build(SETUP._replace(optimizer="ENSEMBLE_ROWWISE_ADAGRAD"))
    with pytest.raises(TypeError, match=r"'learning_rte'.*check fused_params"):
        build(SETUP.given(learning_rte=1))
    assert ops_of(shard(FUSED, False), FUSED) == []


def test_fbgemms_other_methods_are_refused_by_name():
    (tables,) = tables_of(build(FUSED))
    with pytest.raises(NotImplementedError, match="no ensemble_and_swap"):
        tables.ensemble_and_swap({})


def test_torchrec_finds_the_tables_where_it_looks_for_fbgemms():
    from torchrec.distributed.utils import _group_sharded_modules, weights_bytes_in_emb_kernel

    model = build(Setup((Table("a", 50, 16), Table("b", 100, 16, kernel=CACHED))))
    (tables,) = _group_sharded_modules(model)
    assert [tables] == tables_of(model)
    assert weights_bytes_in_emb_kernel(tables) == 150 * 16 * 4


def test_a_stock_sharder_in_the_same_model_keeps_fbgemm():
    from torchrec.distributed import DistributedModelParallel
    from torchrec.distributed.types import ShardingPlan

    setups = {"bags": FUSED, "sequences": FUSED._replace(pooled=False)}
    for ours in setups:
        model = DistributedModelParallel(
            torch.nn.ModuleDict({name: models.collection(setup) for name, setup in setups.items()}),
            plan=ShardingPlan({name: models.table_plan(setup) for name, setup in setups.items()}),
            sharders=[models.sharder(setup, name == ours) for name, setup in setups.items()],
        )
        for name, sharded in model.module.items():
            with hw.trace() as calls:
                sharded(batch(FUSED, 0)).wait()
            assert len(calls) == (name == ours)


def test_another_thread_is_served_as_it_asks_while_one_shards(kernels, monkeypatch):
    """The first thread stops inside `shard`. Then the second enters too, and is the last to leave."""
    variable = FUSED._replace(variable=True)  # here TorchRec tests a module's class against the rebound name
    inside, go = ({name: threading.Event() for name in ("first_0", "second_0")} for _ in range(2))
    real = kernels.BaseBatchedEmbeddingBag.__init__

    def stopping(*args, **kwargs):
        if (name := threading.current_thread().name) in inside:
            inside[name].set()
            assert go[name].wait(60)
        real(*args, **kwargs)

    monkeypatch.setattr(kernels.BaseBatchedEmbeddingBag, "__init__", stopping)
    pool = concurrent.futures.ThreadPoolExecutor
    with pool(1, "first") as one, pool(1, "second") as other:
        try:
            first = one.submit(shard, FUSED)
            assert inside["first_0"].wait(60)
            assert ops_of(shard(variable, False), variable) == []
            second = other.submit(shard, FUSED)
            assert inside["second_0"].wait(60)
            go["first_0"].set()
            assert ops_of(first.result(), FUSED) == ["embedding_forward"]
        finally:
            for event in go.values():
                event.set()
        assert ops_of(second.result(), FUSED) == ["embedding_forward"]


def test_tables_that_torchrec_builds_another_way_are_an_error(kernels, monkeypatch):
    from torchrec.distributed import embedding_lookup

    split = kernels.SplitTableBatchedEmbeddingBagsCodegen

    def bypassing(**arguments):
        with monkeypatch.context() as patch:
            patch.setattr(kernels, NAMES[0], split)
            return kernels.BatchedFusedEmbeddingBag(**arguments)

    monkeypatch.setattr(embedding_lookup, "BatchedFusedEmbeddingBag", bypassing)
    with raises_changed(TORCHREC, r"tables \['a'\] were built as fbgemm_gpu"):
        build(SETUP)


@pytest.mark.parametrize("name", NAMES)
def test_a_name_that_torchrec_no_longer_has_is_an_error(kernels, monkeypatch, name):
    sharder = models.sharder(SETUP)
    with monkeypatch.context() as patch:
        patch.delattr(kernels, name)
        with raises_changed(TORCHREC, f"there is no .*{name}"):
            sharder.shard(models.collection(SETUP), models.table_plan(SETUP), None)


def test_an_argument_that_only_a_newer_fbgemm_takes_is_an_error(kernels, monkeypatch):
    monkeypatch.setattr(kernels.SplitTableBatchedEmbeddingBagsCodegen, "__init__", lambda self, **anything: None)
    with raises_changed(FBGEMM, "constructor has other arguments.*row_alignment"):
        shard(FUSED.given(row_alignment=4))


def test_a_new_argument_to_the_tables_forward_is_an_error():
    for tables in tables_of(build(SETUP)):
        with raises_changed(TORCHREC, "forward is also given row_scales"):
            tables(indices=torch.zeros(1, dtype=torch.long), offsets=torch.arange(2), row_scales=None)


def test_a_collection_that_reshards_under_another_name_is_an_error(monkeypatch):
    from halfwide.integrations.torchrec import sharded

    monkeypatch.delattr(sharded._Bags, "update_shards")
    with raises_changed(TORCHREC, "has no update_shards"):
        sharded._cache_aware(sharded._Bags)


def test_a_copy_trains_apart_from_its_original():
    setup = FUSED.each(kernel=CACHED)
    model = build(setup)
    train(model, setup, [0])
    (tables,) = tables_of(model)
    twin = copy.deepcopy(tables)
    models.assert_same(twin.split_embedding_weights(), tables.split_embedding_weights())
    train(model, setup, [1])
    assert not torch.equal(*twin.split_embedding_weights(), *tables.split_embedding_weights())


@pytest.mark.parametrize("kernel", ["fused", CACHED])
def test_managed_collisions_evict_rows(kernel):
    """TorchRec resets an evicted row through the module, then draws it anew through the table's parameter."""
    from torchrec.distributed import DistributedModelParallel
    from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingPlan
    from torchrec.modules import mc_modules
    from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

    setup, raw = Setup((Table("a", 16, 8, "rows", kernel),)), Setup((Table("a", 60, 8),))
    torch.manual_seed(0)
    bags = models.collection(setup)
    bags.embedding_bag_configs()[0].init_fn = lambda rows: torch.nn.init.constant_(rows, 0.25)
    remap = mc_modules.MCHManagedCollisionModule(16, torch.device("cpu"), mc_modules.LRU_EvictionPolicy(), 2)
    collisions = mc_modules.ManagedCollisionCollection({"a": remap}, bags.embedding_bag_configs())
    model = DistributedModelParallel(
        ManagedCollisionEmbeddingBagCollection(bags, collisions, allow_in_place_embed_weight_update=True),
        plan=ShardingPlan({"": models.table_plan(setup)}),
        sharders=[ManagedCollisionEmbeddingBagCollectionSharder(models.sharder(setup))],
    )
    (tables,) = tables_of(model)
    evicted = []
    reset = tables.reset_embedding_weight_momentum
    tables.reset_embedding_weight_momentum = lambda **given: (evicted.append(given["pruned_indices"]), reset(**given))
    for step in range(6):
        evicted.clear()
        pooled, _ = model(batch(raw, step))
        if step == 5:
            (rows,) = evicted
            assert len(rows)
            assert (tables.split_embedding_weights()[0][rows] == 0.25).all()
            assert not tables.split_optimizer_states()[0][0][rows].any()
        pooled.values().sum().backward()
