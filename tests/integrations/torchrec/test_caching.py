"""Host tables and their cache under TorchRec, and checkpoints, on two ranks."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from tests.integrations.torchrec import models
from tests.integrations.torchrec.models import (
    CACHED,
    TRAINING_OPS,
    Setup,
    Table,
    assert_close,
    assert_same,
    build,
    moments,
    only_halfwide,
    tables_of,
    train,
    train_in_pipeline,
    weights,
)
from tests.integrations.torchrec.ranks import run_all

pytestmark = pytest.mark.torchrec

BEFORE, AFTER = range(4), range(4, 7)
# One set of 32 lines in each module, for batches of about 36 lookups a feature: rows hit, miss, and find no line.
BAGS = Setup(
    (
        Table("a", 90, 16, 0, CACHED),
        Table("b", 31, 8, 0, "fused_uvm"),
        Table("c", 40, 24, 0),
        Table("d", 70, 8, 1, CACHED, features=2),
        Table("e", 60, 8, 1, CACHED),
        Table("f", 151, 8, "rows", CACHED),
        Table("g", 80, 16, (1, 0, 1, 0), CACHED),
        Table("h", 9, 8, "everywhere"),
    )
).given(cache_sets=1)
SEQUENCES = BAGS._replace(tables=BAGS.tables[:-1], pooled=False).each(width=16)
PLAIN = BAGS.each(kernel="fused")
CACHE_OPS = TRAINING_OPS | {"embedding_prefetch"}


def statistics(model):
    return [module.cache_statistics() for module in tables_of(model) if module.cache_shape]


def results(model, setup, steps, run=train):
    return run(model, setup, steps), weights(model), moments(model)


def equals_uncached(setup, folder, run=train, stock_runs_it=True):
    steps = range(7)
    plain = setup.each(kernel="fused")
    model = build(setup)
    with only_halfwide(*CACHE_OPS, "embedding_flush"):
        cached = results(model, setup, steps, run)
    assert_same(cached, results(build(plain), plain, steps))
    if stock_runs_it:
        assert_close(cached, results(build(plain, False), plain, steps))
    counts = statistics(model)
    assert {count.batches for count in counts} == {len(steps)}
    assert any(count.written_rows and count.unplaced_rows and count.missed_rows < count.rows for count in counts)
    return model


def lies_where_the_plan_says(folder):
    fused = [module for module in tables_of(build(BAGS)) if hasattr(module, "table_names")]
    found = {pair for module in fused for pair in zip(module.table_names, module.locations, strict=True)}
    by_rank = [{("a", "cached"), ("b", "host"), ("c", "device")}, {("d", "cached"), ("e", "cached")}]
    assert found == by_rank[dist.get_rank()] | {("f", "cached"), ("g", "cached")}


def prefetches(setup, folder, **arguments):
    """The pipeline brings every batch in, before the forward that would otherwise have to."""
    waiting = []

    def run(model, setup, steps):
        for module in tables_of(model):
            if module.cache_shape:
                module.register_forward_pre_hook(
                    lambda own, _: waiting.append(own.cache_statistics().batches - own.steps)
                )
        return train_in_pipeline(model, setup, steps)

    equals_uncached(setup.given(prefetch_pipeline=True), folder, run, **arguments)
    assert set(map(int, waiting)) == {1}


def prefetches_beside_dense_tables(folder):
    """TorchRec calls `prefetch` on every module of a lookup that has a cache."""
    setup = Setup((Table("a", 90, 16, 0, CACHED), Table("b", 9, 16, 0, "dense")), pooled=False)
    sharded = build(setup.given(prefetch_pipeline=True), init_data_parallel=False).module.sparse
    context = sharded.create_context()
    sharded.prefetch(sharded.input_dist(context, models.batch(setup, 0)).wait().wait())
    assert [count.batches for count in statistics(sharded)] == [[1], []][dist.get_rank()]


def state_of(model):
    return {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}


def restore(model, folder, state=None):
    state = state or state_of(model)
    dcp.load(state, checkpoint_id=folder)
    model.load_state_dict(state["model"])
    model.fused_optimizer.load_state_dict(state["optimizer"])


def resumes(setup, folder, saver=True, loader=True, into=None):
    """The loader has trained too, so its cache is full of rows that must go."""
    first, second = build(setup, saver), build(into or setup, loader, seed=1)
    train(first, setup, BEFORE)
    train(second, setup, [9, 10])
    dcp.save(state_of(first), checkpoint_id=folder)
    restore(second, folder)
    if any(table.precision != "FP32" for table in setup.tables):  # for the same stochastic rounding
        second.fused_optimizer.set_optimizer_step(len(BEFORE))
    with only_halfwide(*TRAINING_OPS):
        ours = results(second if loader else first, setup, AFTER)
    other = results(first if loader else second, setup, AFTER)
    if into is None:
        (assert_same if saver == loader else assert_close)(ours, other)
    else:
        assert_close(ours[:2], other[:2])


def trained_pair():
    cached, plain = build(BAGS), build(PLAIN)
    assert_same(train(cached, BAGS, BEFORE), train(plain, PLAIN, BEFORE))
    return cached, plain


def like_uncached(action, folder):
    """Whatever `action` does to a model with dirty lines, it does to one without a cache."""
    pair = trained_pair()
    for number, model in enumerate(pair):
        action(model, folder / str(number))
    assert_same(*(results(model, BAGS, AFTER) for model in pair))


def load_one_table(model, folder):
    key = "sparse.embedding_bags.d.weight"
    model.load_state_dict({key: models.first_weights(BAGS, 1)[key]}, strict=False)


def fail_to_load(model, folder):
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.load_state_dict({"sparse.embedding_bags.h.weight": torch.zeros(3, 3)}, strict=False)


def load_in_place_only(model, folder):
    dcp.save(build(PLAIN, seed=1).state_dict(), checkpoint_id=folder)
    dcp.load(model.state_dict(), checkpoint_id=folder)


def roll_back_through_an_old_state_dict(model, folder):
    state = state_of(model)
    dcp.save(state, checkpoint_id=folder)
    train(model, BAGS, [9, 10])
    restore(model, folder, state)


def roll_back_one_table(model, folder):
    state = {key: table for key, table in model.state_dict().items() if key.endswith(".d.weight")}
    dcp.save(state, checkpoint_id=folder)
    train(model, BAGS, [9, 10])
    dcp.load(state, checkpoint_id=folder)
    model.load_state_dict(state, strict=False)


def load_its_own_old_views(model, folder):
    state = model.state_dict()
    for shard in state["sparse.embedding_bags.f.weight"].local_shards():
        shard.tensor[0] = 1
    train(model, BAGS, [9, 10])
    model.load_state_dict(state)


def draw_new_weights(model, folder):
    torch.manual_seed(dist.get_rank())
    model.module.sparse.reset_parameters()


def reshards(kernel, folder):
    # From a plan that keeps the features in order, TorchRec reshards wrongly, with any sharder.
    setup = Setup((Table("a", 90, 16, 1, kernel), Table("b", 31, 8, 0, kernel), Table("c", 70, 24, 1, kernel)))
    model, unmoved = build(setup), build(setup, False)
    assert_close(train(model, setup, BEFORE), train(unmoved, setup, BEFORE))
    moves = {"a": models.table_plan(setup.each(place=0))["a"], "b": models.table_plan(setup.each(place=1))["b"]}
    model.reshard({"sparse": (0, moves)}, "sparse")
    assert [module.table_names for module in tables_of(model)] == [[["a"]], [["b", "c"]]][dist.get_rank()]
    assert len(statistics(model)) == (kernel == CACHED)
    with only_halfwide(*TRAINING_OPS):
        outputs = train(model, setup, AFTER)
    assert_close((outputs, weights(model)), (train(unmoved, setup, AFTER), weights(unmoved)))


def with_types(setup, folder):
    """FP16 tables behind FP32 lines, and LFU, asked for in the plan as the planner's constraints would."""
    from torchrec.distributed import DistributedModelParallel
    from torchrec.distributed.types import CacheAlgorithm, CacheParams, DataType, ShardingPlan

    plan = models.table_plan(setup)
    plan["a"].cache_params = CacheParams(CacheAlgorithm.LFU, load_factor=0.5, precision=DataType.FP32)
    model = models.Model(models.collection(setup))
    model = DistributedModelParallel(model, plan=ShardingPlan({"sparse": plan}), sharders=[models.sharder(setup)])
    model.load_state_dict(models.first_weights(setup))
    (module,) = tables_of(model)
    assert (module.cache_shape, module.cache_algorithm.name) == ((4, 32), "LFU")
    train(model, setup, [0])
    (output,) = train(model, setup, [0])
    assert not torch.equal(output, output.half().float())
    assert weights(model)["sparse.embeddings.a.weight"].dtype == torch.float16


VARIABLE = BAGS._replace(tables=tuple(table._replace(features=4) for table in BAGS.tables[:5]), variable=True)
UNCACHED_SEQUENCES = SEQUENCES.each(kernel="fused")
partial = functools.partial
SCENARIOS = {
    "locations": lies_where_the_plan_says,
    "cached-bags": partial(equals_uncached, BAGS),
    "cached-weighted-adagrad": partial(equals_uncached, BAGS._replace(weighted=True, optimizer="EXACT_ADAGRAD")),
    "cached-sequences": partial(equals_uncached, SEQUENCES),
    "cached-variable": partial(equals_uncached, VARIABLE),
    "cache-settings": partial(with_types, Setup((Table("a", 512, 8, "rows", CACHED, precision="FP16"),), pooled=False)),
    "prefetched-bags": partial(prefetches, BAGS),
    "prefetched-sequences": partial(prefetches, SEQUENCES),
    "prefetched-variable": partial(prefetches, VARIABLE),
    "prefetched-beside-dense": prefetches_beside_dense_tables,
    "resume-bags": partial(resumes, PLAIN),
    "resume-sequences": partial(resumes, UNCACHED_SEQUENCES),
    "resume-cached-bags": partial(resumes, BAGS),
    "resume-cached-sequences": partial(resumes, SEQUENCES),
    "resume-cached-adam": partial(resumes, BAGS._replace(optimizer="ADAM")),
    "resume-cached-fp16": partial(resumes, BAGS.each(precision="FP16")),
    "resume-from-stock": partial(resumes, BAGS, saver=False),
    "resume-in-stock": partial(resumes, BAGS, loader=False),
    "resume-sequences-from-stock": partial(resumes, SEQUENCES, saver=False),
    "resume-sequences-in-stock": partial(resumes, SEQUENCES, loader=False),
    "resume-under-another-plan": partial(
        resumes, BAGS._replace(tables=BAGS.tables[:6]), into=PLAIN._replace(tables=PLAIN.tables[:6]).each(place="rows")
    ),
    "reshard": partial(reshards, "fused"),
    "reshard-cached": partial(reshards, CACHED),
    **{
        action.__name__: partial(like_uncached, action)
        for action in (
            load_one_table,
            fail_to_load,
            load_in_place_only,
            roll_back_through_an_old_state_dict,
            roll_back_one_table,
            load_its_own_old_views,
            draw_new_weights,
        )
    },
}


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    return run_all(SCENARIOS, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(check, name):
    check(name)
