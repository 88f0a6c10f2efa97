"""DistributedModelParallel on two ranks: our sharders against TorchRec's own."""

import functools

import pytest
import torch
import torch.distributed as dist

import halfwide as hw
from tests.integrations.torchrec import models
from tests.integrations.torchrec.models import (
    CACHED,
    TRAINING_OPS,
    Setup,
    Table,
    assert_close,
    assert_same,
    batch,
    build,
    moments,
    only_halfwide,
    tables_of,
    train,
    weights,
)
from tests.integrations.torchrec.ranks import run_all

pytestmark = pytest.mark.torchrec

STEPS = range(3)
BY_TABLE = Setup((Table("a", 50, 16, 0), Table("b", 31, 8, 1), Table("c", 7, 24, 1, features=2)))
BY_ROW = BY_TABLE.each(place="rows")
BY_COLUMN = Setup((Table("a", 50, 16, (0, 1, 0, 1)), Table("b", 31, 16, (1, 0, 1, 0), features=2)))
MIXED = Setup((*BY_TABLE.tables, Table("d", 45, 8, "rows"), Table("e", 20, 16, (1, 0)), Table("f", 9, 8, "everywhere")))
ONE_ROW = Setup((Table("a", 1, 8, "rows"), Table("b", 31, 8, "rows")))
# Each kind of pooling gets a module of its own, and they write into one buffer.
TWO_MODULES = Setup((Table("a", 50, 16, 0), Table("b", 31, 8, 0, pooling="MEAN"), Table("c", 7, 24, 1)), variable=True)


def sequences(setup):
    return setup.each(width=16)._replace(pooled=False)


def matches_stock(setup, folder, stock_setup=None, **arguments):
    """`stock_setup` is for plans that FBGEMM's CPU build can't run: another plan, with the same mathematics."""
    ours, stock = build(setup, **arguments), build(stock_setup or setup, False, **arguments)
    with only_halfwide(*(["embedding_forward"] if tables_of(ours) else [])) as calls:
        outputs = train(ours, setup, STEPS)
    fused = [module for module in tables_of(ours) if hasattr(module, "table_names")]
    ops = [call.op for call in calls]
    assert ops.count("embedding_forward") == len(STEPS) * len(tables_of(ours))
    assert [int(module.steps) for module in fused] == [len(STEPS)] * len(fused)
    assert ops.count("embedding_update") >= len(STEPS) * len(fused)
    with hw.trace() as stock_calls:
        assert_close(outputs, train(stock, setup, STEPS))
    assert not stock_calls
    assert_close(weights(ours), weights(stock))
    if stock_setup is None:
        assert_close(moments(ours), moments(stock))
    first = models.first_weights(setup)
    untrained = [name for name, tensor in weights(ours).items() if torch.equal(tensor, first[name])]
    assert not untrained, untrained
    return ours, stock


def the_planners_plan(setup, folder):
    ours, stock = matches_stock(setup, folder, planned=True)
    assert str(ours.plan) == str(stock.plan)
    assert "fused" in {sharding.compute_kernel for sharding in ours.plan.plan["sparse"].values()}


def dense_sequences(folder):
    """Stock FBGEMM crashes on these, on the CPU. Its fused SGD at the dense optimizer's rate is the same update."""
    setup = sequences(BY_TABLE)._replace(optimizer="EXACT_SGD").given(learning_rate=models.RATE / 100)
    matches_stock(setup.each(place="everywhere"), folder, setup)


def draws_the_same_first_weights(folder):
    drawn = []
    for ours in (True, False):
        torch.manual_seed(dist.get_rank())
        drawn.append(weights(build(MIXED, ours, seed=None)))
    assert_same(*drawn)


def follows_a_schedule(folder):
    from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

    def run(ours):
        model = build(BY_TABLE, ours)
        stages = [WarmupStage(WarmupPolicy.LINEAR, max_iters=4, value=0.1)]
        optimizer = WarmupOptimizer(models.optimizer_of(model), stages, lr=0.05)
        outputs = train(model, BY_TABLE, STEPS, optimizer)
        return model, optimizer, (outputs, weights(model), moments(model))

    with only_halfwide(*TRAINING_OPS):
        model, optimizer, results = run(True)
    assert_close(results, run(False)[2])
    optimizer.zero_grad()
    assert [module.get_learning_rate() for module in tables_of(model)] == [pytest.approx(0.05 * (0.1 + 0.9 * 3 / 4))]


def takes_the_optimizer_applied_in_backward(folder):
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed import DistributedModelParallel
    from torchrec.distributed.types import ShardingPlan

    def run(ours):
        model = models.Model(models.collection(BY_ROW))
        _apply_optimizer_in_backward(torch.optim.Adagrad, model.sparse.parameters(), {"lr": 0.3, "eps": 0.1})
        plan = ShardingPlan({"sparse": models.table_plan(BY_ROW)})
        sharder = type(models.sharder(BY_ROW, ours))()
        model = DistributedModelParallel(model, plan=plan, sharders=[sharder])
        model.load_state_dict(models.first_weights(BY_ROW))
        return train(model, BY_ROW, STEPS), weights(model), moments(model)

    with only_halfwide(*TRAINING_OPS):
        results = run(True)
    assert results[2]["a.momentum1"][0].shape == (25, 16)
    assert_close(results, run(False))


def trains_position_weights(folder):
    """A sharder that wraps ours, and the gradient of per-sample weights."""
    from torchrec.distributed import DistributedModelParallel
    from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingPlan
    from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
    from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

    setup = BY_TABLE._replace(weighted=True)

    def run(ours):
        torch.manual_seed(0)
        positions = PositionWeightedModuleCollection(
            {name: 3 for table in setup.tables for name in table.feature_names}
        )
        model = DistributedModelParallel(
            models.Model(FeatureProcessedEmbeddingBagCollection(models.collection(setup), positions)),
            plan=ShardingPlan({"sparse": models.table_plan(setup)}),
            sharders=[FeatureProcessedEmbeddingBagCollectionSharder(models.sharder(setup, ours))],
        )
        return train(model, BY_TABLE, STEPS), weights(model)

    with only_halfwide(*TRAINING_OPS):
        outputs, trained = run(True)
    assert_close((outputs, trained), run(False))
    assert any((tensor != 1).any() for name, tensor in trained.items() if "position" in name)


def merges_bf16_variable_batches(folder):
    """TorchRec allocates FP16 for these. FBGEMM's CPU build has no BF16, so FP32 rounded once is the reference."""
    from fbgemm_gpu.split_embedding_configs import SparseType

    setup = TWO_MODULES._replace(tables=(*TWO_MODULES.tables, Table("d", 9, 8, 1, pooling="MEAN")))
    model = build(setup.given(output_dtype=SparseType.BF16))
    with only_halfwide(*TRAINING_OPS):
        (narrow,) = train(model, setup, [0])
    assert_same(narrow, train(build(setup), setup, [0])[0].bfloat16())
    assert [bool(shard.any()) for (shard,) in moments(model).values()] == [True, True]


def keeps_fp16_tables(folder):
    setup = MIXED.each(precision="FP16").given(stochastic_rounding=False)
    ours, stock = build(setup), build(setup, False)
    with only_halfwide(*TRAINING_OPS):
        outputs = train(ours, setup, [0])
    assert_close(outputs, train(stock, setup, [0]))
    torch.testing.assert_close(weights(ours), weights(stock), rtol=2**-10, atol=2e-6)  # a tie may round either way


def keeps_bf16_moments(folder):
    from fbgemm_gpu.split_embedding_configs import SparseType

    wide_setup = MIXED._replace(optimizer="PARTIAL_ROWWISE_ADAM")
    setup = wide_setup.given(optimizer_state_dtypes={"momentum1": SparseType.BF16, "momentum2": SparseType.BF16})
    narrow, wide = build(setup), build(wide_setup)
    with only_halfwide(*TRAINING_OPS):
        assert_same(train(narrow, setup, [0]), train(wide, setup, [0]))
    assert_same(weights(narrow), weights(wide))
    assert {state.dtype for tables in tables_of(narrow)[:1] for state in tables.table_states()[0]} == {torch.bfloat16}
    place = torch.finfo(torch.bfloat16).eps
    torch.testing.assert_close(moments(narrow), moments(wide), rtol=place, atol=0, check_dtype=False)
    wide.fused_optimizer.load_state_dict(narrow.fused_optimizer.state_dict())
    torch.testing.assert_close(moments(wide), moments(narrow), rtol=0, atol=0, check_dtype=False)


def refuses_what_replicas_would_break(folder):
    """DMPCollection itself runs only on GPUs. This is the environment that it gives to a sharder."""
    from torchrec.distributed.types import ShardingEnv2D, ShardingStrategy

    mesh = dist.init_device_mesh("cpu", (1, 2), mesh_dim_names=("replicate", "shard"))

    def shard(setup, strategy):
        groups = mesh.get_group("shard"), mesh.get_group("replicate"), dist.group.WORLD
        env = ShardingEnv2D(*groups, mesh, sharding_strategy=strategy)
        return models.sharder(setup).shard(models.collection(setup), models.table_plan(setup), env, torch.device("cpu"))

    assert tables_of(shard(BY_TABLE, ShardingStrategy.DEFAULT))
    with pytest.raises(NotImplementedError, match=r"table 'a': DMPCollection.sync\(\)"):
        shard(BY_TABLE.each(kernel=CACHED), ShardingStrategy.DEFAULT)
    with pytest.raises(NotImplementedError, match="FULLY_SHARDED"):
        shard(BY_TABLE, ShardingStrategy.FULLY_SHARDED)


def refuses_on_every_rank(folder):
    with pytest.raises(NotImplementedError, match=r"table 'a'.*'key_value'"):
        build(Setup((Table("a", 50, 16, 0, "key_value"),)))


def evaluates(setup, folder):
    ours = build(setup).eval()
    stock = build(setup, False).eval()
    with torch.no_grad(), only_halfwide("embedding_forward"):
        output = ours(batch(setup, 0))
    assert_close(output, stock(batch(setup, 0)))
    assert_same(weights(ours), models.first_weights(setup))


PLANS = {"table-wise": BY_TABLE, "row-wise": BY_ROW, "column-wise": BY_COLUMN}
AGAINST_STOCK = {
    **{f"bags-{name}": setup for name, setup in PLANS.items()},
    **{f"weighted-{name}": setup._replace(weighted=True) for name, setup in PLANS.items()},
    **{f"mean-{name}": setup.each(pooling="MEAN")._replace(optimizer="EXACT_SGD") for name, setup in PLANS.items()},
    **{f"variable-{name}": setup._replace(variable=True) for name, setup in PLANS.items()},
    **{f"sequences-{name}": sequences(setup) for name, setup in PLANS.items()},
    "variable-weighted": BY_TABLE._replace(variable=True, weighted=True),
    "mixed": MIXED,
    "mixed-adagrad": MIXED._replace(optimizer="EXACT_ADAGRAD"),
    "data-parallel": BY_TABLE.each(place="everywhere")._replace(weighted=True),
    "a-rank-without-tables": BY_TABLE.each(place=1),
    "a-shard-without-rows-sgd": ONE_ROW._replace(optimizer="EXACT_SGD"),
}
AGAINST_ANOTHER_PLAN = {
    "a-shard-without-rows": (ONE_ROW, ONE_ROW.each(place=0)),
    "a-module-without-rows": (Setup(ONE_ROW.tables[:1]), Setup(ONE_ROW.each(place=0).tables[:1])),
    "sequences-without-rows": (sequences(ONE_ROW), sequences(ONE_ROW).each(place=0)),
    "variable-data-parallel": (
        BY_TABLE.each(place="everywhere")._replace(variable=True),
        BY_TABLE._replace(optimizer="EXACT_SGD").given(learning_rate=models.RATE / 100),
    ),
    "variable-two-modules": (
        TWO_MODULES._replace(tables=TWO_MODULES.tables[:2]),
        TWO_MODULES._replace(tables=(TWO_MODULES.tables[0], TWO_MODULES.tables[1]._replace(place=1))),
    ),
}
LARGE = Setup((Table("a", 20000, 64), Table("b", 9000, 64, features=2), Table("c", 10, 64)))
SCENARIOS = {
    **{name: functools.partial(matches_stock, setup) for name, setup in AGAINST_STOCK.items()},
    **{
        name: functools.partial(matches_stock, setup, stock_setup=other)
        for name, (setup, other) in AGAINST_ANOTHER_PLAN.items()
    },
    "planned-bags": functools.partial(the_planners_plan, LARGE),
    "planned-sequences": functools.partial(the_planners_plan, LARGE._replace(pooled=False)),
    "evaluation": functools.partial(evaluates, MIXED),
    # On the CPU, the op with which TorchRec expands these passes no gradient.
    "variable-sequences": functools.partial(evaluates, sequences(BY_ROW)._replace(variable=True)),
    **{
        scenario.__name__: scenario
        for scenario in (
            dense_sequences,
            draws_the_same_first_weights,
            follows_a_schedule,
            takes_the_optimizer_applied_in_backward,
            trains_position_weights,
            merges_bf16_variable_batches,
            keeps_fp16_tables,
            keeps_bf16_moments,
            refuses_what_replicas_would_break,
            refuses_on_every_rank,
        )
    },
}


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    return run_all(SCENARIOS, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(check, name):
    check(name)
