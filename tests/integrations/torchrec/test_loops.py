"""What a training loop does around TorchRec, on two ranks: resuming Adam, schedules, resharding, and mixed pooling."""

import copy
import functools
import gc
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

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
    only_halfwide,
    tables_of,
    train,
    weights,
)
from tests.integrations.torchrec.ranks import run_all

pytestmark = pytest.mark.torchrec

BEFORE, AFTER = range(4), range(4, 7)
TABLES = Table("a", 50, 16, 1), Table("b", 31, 16, "rows", CACHED), Table("c", 20, 16, (1, 0))
ADAM = Setup(TABLES, optimizer="ADAM")


def steps_of(model):
    return {int(module.steps) for module in tables_of(model)}


def by_dcp(state, template, folder):
    dcp.save(state, checkpoint_id=folder)
    dcp.load(template, checkpoint_id=folder)
    return template


def by_pickle(state, template, folder):
    path = folder / f"{dist.get_rank()}.pt"
    torch.save(state, path)
    return torch.load(path, weights_only=False)


def resumed(first, setup, carry, folder, edit=lambda state: state):
    """Through the optimizer that a loop has: a `CombinedOptimizer` of the caller's own, around the model's."""
    second = build(setup, seed=1)
    saved, template = (
        {"model": model.state_dict(), "optimizer": models.optimizer_of(model).state_dict()} for model in (first, second)
    )
    saved["optimizer"]["state"] = {name: edit(state) for name, state in saved["optimizer"]["state"].items()}
    loaded = carry(saved, template, folder)
    second.load_state_dict(loaded["model"])
    models.optimizer_of(second).load_state_dict(loaded["optimizer"])
    return second


def goes_on_alike(first, second, setup):
    with only_halfwide(*TRAINING_OPS):
        assert_close(*((train(model, setup, AFTER), weights(model)) for model in (first, second)))


def moves_by_its_learning_rate(folder):
    """Under a constant gradient, each step of Adam is exactly the rate. From a count of zero, ten moved 0.037."""
    from torchrec import KeyedJaggedTensor

    setup = Setup((Table("a", 2, 4, "rows"),), optimizer="ADAM").given(learning_rate=0.01, eps=1e-8)
    rows = KeyedJaggedTensor(["a0"], torch.tensor([0, 1]), lengths=torch.tensor([2]))

    def after(model, steps):
        for _ in range(steps):
            model.module.sparse(rows).values().sum().backward()
        return weights(model)["sparse.embedding_bags.a.weight"]

    first = build(setup)
    saved = after(first, 300)
    moved = saved - after(resumed(first, setup, by_dcp, folder), 10)
    torch.testing.assert_close(moved, torch.full((2, 4), 0.1), rtol=1e-4, atol=0)


def resumes(setup, carry, folder, into=None):
    first = build(setup)
    train(first, setup, BEFORE)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the checkpoint has no count")
        second = resumed(first, into or setup, carry, folder)
    assert steps_of(second) == {len(BEFORE)}
    goes_on_alike(first, second, setup)


def only_the_moments(state):
    """All that TorchRec's own sharders save. FBGEMM's CPU build has no Adam, to write such a checkpoint itself."""
    return {key: value for key, value in state.items() if key.endswith((".momentum1", ".exp_avg_sq"))}


def loads_a_checkpoint_without_a_count(carry, folder):
    first = build(ADAM)
    train(first, ADAM, BEFORE)
    with pytest.warns(UserWarning, match="no count of steps.*set_optimizer_step"):
        second = resumed(first, ADAM, carry, folder, only_the_moments)
    assert steps_of(second) == {0}
    second.fused_optimizer.set_optimizer_step(len(BEFORE))
    goes_on_alike(first, second, ADAM)


def still_misses_a_moment(folder):
    def without_one(state):
        return {key: value for key, value in state.items() if not key.endswith(".momentum1")}

    for carry, error, words in (by_dcp, dcp.CheckpointException, "Missing key"), (by_pickle, ValueError, "state size"):
        with pytest.raises(error, match=words):
            resumed(build(ADAM), ADAM, carry, folder, without_one)


def an_optimizer_without_counts_loads_ours(folder):
    from torchrec.optim import KeyedOptimizer

    model = build(ADAM)
    other = build(ADAM).fused_optimizer
    train(model, ADAM, [0])
    stock = KeyedOptimizer(other.params, {key: only_the_moments(state) for key, state in other.state.items()}, [])
    stock.load_state_dict(model.fused_optimizer.state_dict())
    assert stock.state_dict()["state"]["sparse.embedding_bags.b.weight"]["b.momentum1"].local_tensor().any()


def each_tables_own_optimizer_has_the_count_and_the_rate(folder):
    first, second = build(ADAM), build(ADAM)
    train(first, ADAM, BEFORE)
    (source,), (target,) = (
        model.module.sparse.embedding_bags["b"].weight._in_backward_optimizers for model in (first, second)
    )
    target.load_state_dict(source.state_dict())
    target.param_groups[0].update(lr=0.25)
    (module,) = [module for module in tables_of(second) if module.table_names == ["b"]]
    assert (int(module.steps), module.get_learning_rate()) == (len(BEFORE), 0.25)


def a_new_rate_holds_from_the_next_step(folder):
    """The usual order, in which the scheduler comes last."""
    setup = Setup(TABLES, optimizer="EXACT_SGD")
    model, by_hand = build(setup), build(setup)
    schedule = torch.optim.lr_scheduler.ExponentialLR(model.fused_optimizer, 0.5)
    for step in range(3):
        for module in tables_of(by_hand):
            module.set_learning_rate(models.RATE * 0.5**step)
        for each in (model, by_hand):
            each(batch(setup, step))[0].backward()
        model.fused_optimizer.step()
        model.fused_optimizer.zero_grad()
        schedule.step()
    assert_same(weights(model), weights(by_hand))


def a_copys_rate_is_its_own(folder):
    model = build(ADAM)
    group = model.module.sparse.embedding_bags["b"].weight._in_backward_optimizers[0].param_groups[0]
    group["params"] = []
    twin = copy.deepcopy(group)
    twin["lr"] = 0.5
    assert (twin.tables.get_learning_rate(), group.tables.get_learning_rate()) == (0.5, pytest.approx(models.RATE))


def trained_and_moves(optimizer):
    """Two models alike, and the change of plan for one."""
    setup = Setup((Table("a", 90, 16, 1), Table("b", 31, 8, 0), Table("c", 70, 24, 1)), optimizer=optimizer)
    pair = build(setup), build(setup)
    for model in pair:
        train(model, setup, BEFORE)
        for group in model.fused_optimizer.param_groups:
            group["lr"] = 0.03
    moves = {"a": models.table_plan(setup.each(place=0))["a"], "b": models.table_plan(setup.each(place=1))["b"]}
    return setup, pair, {"sparse": (0, moves)}


def resharding_keeps_the_count_and_the_rate(folder):
    setup, (model, unmoved), moves = trained_and_moves("EXACT_ADAGRAD")
    model.reshard(moves, "sparse")
    assert steps_of(model) == {len(BEFORE)}
    goes_on_alike(model, unmoved, setup)


def resharding_a_second_moment_is_refused(folder):
    setup, (model, unmoved), moves = trained_and_moves("ADAM")
    with pytest.raises(NotImplementedError, match=r"only the first moment, and the tables \['a', 'b', 'c'\]"):
        model.reshard(moves, "sparse")
    goes_on_alike(model, unmoved, setup)


def pools_as_the_unsharded_collection(folder, shared=False):
    """With one table of means that is sharded by rows, TorchRec alone divides all those that are not."""
    import torchrec
    from torchrec.distributed import DistributedModelParallel
    from torchrec.distributed.types import ShardingPlan

    places = [0, (1, 0), "everywhere", "rows"]
    tables = [
        Table(f"{pooling}{number}", 20, 8, place, pooling=pooling)
        for number, place in enumerate(places)
        for pooling in ("MEAN", "SUM")
    ]
    setup = Setup(tuple(tables))

    def configs():
        found = models.collection(setup).embedding_bag_configs()
        for config in found if shared else ():
            config.feature_names = [*config.feature_names, "MEAN00"][config.name == "MEAN0" :]
        return found

    plain = models.Model(torchrec.EmbeddingBagCollection(configs()))
    model = DistributedModelParallel(
        models.Model(torchrec.EmbeddingBagCollection(configs(), device=torch.device("meta"))),
        plan=ShardingPlan({"sparse": models.table_plan(setup)}),
        sharders=[models.sharder(setup)],
    )
    for each in (plain, model):
        each.load_state_dict(models.first_weights(setup))
    with only_halfwide("embedding_forward"):
        assert_close(model(batch(setup, 0))[1], plain(batch(setup, 0))[1])


def quantizes_only_tables_on_the_device(folder):
    from torchrec import DataType
    from torchrec.distributed.utils import EmbeddingQuantizationUtils

    model = build(ADAM)
    with pytest.raises(NotImplementedError, match=r"host memory of the tables \['b'\]"):
        EmbeddingQuantizationUtils().quantize_embedding_modules(model, DataType.FP16)
    assert_same(weights(model), models.first_weights(ADAM))
    model = build(ADAM.each(kernel="fused"))
    EmbeddingQuantizationUtils().quantize_embedding_modules(model, DataType.FP16)
    assert {module.split_embedding_weights()[0].dtype for module in tables_of(model)} == {torch.float16}


def joined(setup, steps):
    """The batches of these steps as one."""
    from torchrec import KeyedJaggedTensor

    parts = [batch(setup, step).to_dict() for step in steps]
    by_feature = [part[name] for name in parts[0] for part in parts]
    values, lengths = torch.cat([own.values() for own in by_feature]), torch.cat([own.lengths() for own in by_feature])
    return KeyedJaggedTensor(list(parts[0]), values, lengths=lengths)


def accumulates_as_one_batch(setup, folder):
    """Adagrad is not linear, so an update from each microbatch would differ. TorchRec's own tables get the whole."""
    ours, stock = build(setup.given(accumulate=True)), build(setup, ours=False)
    ours(batch(setup, 9))[0].backward()
    ours.fused_optimizer.zero_grad()
    for steps in ((0, 1, 2), (3, 4)):
        with only_halfwide(*TRAINING_OPS):
            for step in steps:
                ours(batch(setup, step))[0].backward()
            ours.fused_optimizer.step()
        stock(joined(setup, steps))[0].backward()
    assert_close(weights(ours), weights(stock))


def a_table_optimizer_scales_and_schedules(setup, folder):
    ours, stock = build(setup), build(setup, ours=False)
    optimizer, scaler = hw.optim.TableOptimizer(ours), torch.amp.GradScaler("cpu", init_scale=64)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(own, 0.5) for own in (optimizer, stock.fused_optimizer)]
    for steps in ((0, 1), (2, 3), (4, 5)):
        with only_halfwide(*TRAINING_OPS if tables_of(ours) else ()):
            for step in steps:
                scaler.scale(ours(batch(setup, step))[0]).backward()
            ours.fused_optimizer.step()  # as a CombinedOptimizer would; neither call may touch the tables
            ours.fused_optimizer.zero_grad()
            scaler.step(optimizer)
        scaler.update()
        stock(joined(setup, steps))[0].backward()
        stock.fused_optimizer.step()
        for schedule in schedules:
            schedule.step()
        stock.fused_optimizer.zero_grad()
    assert_close(weights(ours), weights(stock))


def an_overflow_on_one_rank_skips_the_step_on_all(setup, folder):
    model = build(setup)
    optimizer, scaler = hw.optim.TableOptimizer(model), torch.amp.GradScaler("cpu", init_scale=64)
    found = model.module.sparse(batch(setup, 0)).to_dict()
    scaler.scale(found["a0"].sum() * torch.inf + sum(values.sum() for values in found.values())).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 32
    assert_same(weights(model), models.first_weights(setup))


def tables_that_wait_for_a_step_are_not_left_without_one(folder):
    accumulating, taken_over = build(APART.given(accumulate=True)), build(APART)
    hw.optim.TableOptimizer(taken_over)
    gc.collect()
    with pytest.raises(RuntimeError, match="is gone, so nothing would step those tables"):
        taken_over.fused_optimizer.step()
    for model in (accumulating, taken_over):
        with pytest.raises(NotImplementedError, match="would keep the old ones"):
            model.reshard({"sparse": (0, {"a": models.table_plan(APART.each(place=0))["a"]})}, "sparse")


def loading_drops_the_waiting_gradient(folder):
    model = build(APART.given(accumulate=True))
    model(batch(APART, 0))[0].backward()
    model.load_state_dict(models.first_weights(APART))
    model.fused_optimizer.step()
    assert_same(weights(model), models.first_weights(APART))


def a_table_optimizer_resumes_each_tables_rate_under_another_plan(folder):
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed import DistributedModelParallel
    from torchrec.distributed.types import ShardingPlan

    from halfwide.integrations.torchrec import EmbeddingBagCollectionSharder

    def built(setup):
        bags = models.collection(setup)
        for name, rate in (("a", 0.5), ("b", 0.125)):
            _apply_optimizer_in_backward(torch.optim.SGD, bags.embedding_bags[name].parameters(), {"lr": rate}, False)
        plan = ShardingPlan({"sparse": models.table_plan(setup)})
        model = DistributedModelParallel(models.Model(bags), plan=plan, sharders=[EmbeddingBagCollectionSharder()])
        return model, hw.optim.TableOptimizer(model)

    (first, saved), (second, resumed) = built(ON_ONE_RANK), built(APART)
    for group in saved.param_groups:
        group["lr"] /= 2
    resumed.load_state_dict(by_dcp(saved.state_dict(), resumed.state_dict(), folder))
    (tables,) = tables_of(second)
    assert tables.table_optimizer_group["lr"] == {"a": 0.25, "b": 0.0625}[tables.table_names[0]]
    # TorchRec's own groups must save the scheduled rate too, or loading them would undo it.
    first.fused_optimizer.save_param_groups(True)
    first.fused_optimizer.load_state_dict(first.fused_optimizer.state_dict())
    assert [group["lr"] for group in saved.param_groups] == [0.0625, 0.25]


def adagrad_starts_from_its_initial_accumulator(folder):
    model = build(Setup(TABLES, optimizer="EXACT_ADAGRAD").given(initial_accumulator_value=0.25), seed=None)
    shards = [shard for of_table in models.moments(model).values() for shard in of_table]
    assert torch.cat([shard.flatten() for shard in shards]).unique().tolist() == [0.25]


SPREAD = Setup(TABLES)
APART = Setup((Table("a", 50, 16, 1), Table("b", 31, 16, 0)))
ON_ONE_RANK = APART.each(place=1)

partial = functools.partial
SCENARIOS = {
    "adam-dcp": partial(resumes, ADAM, by_dcp),
    "adam-pickle": partial(resumes, ADAM, by_pickle),
    "adam-under-another-plan": partial(resumes, ADAM, by_dcp, into=ADAM.each(place="rows")),
    "rowwise-lamb": partial(resumes, ADAM._replace(optimizer="PARTIAL_ROWWISE_LAMB"), by_dcp),
    "sequences": partial(resumes, ADAM._replace(pooled=False, optimizer="PARTIAL_ROWWISE_ADAM"), by_dcp),
    "no-count-dcp": partial(loads_a_checkpoint_without_a_count, by_dcp),
    "no-count-pickle": partial(loads_a_checkpoint_without_a_count, by_pickle),
    "accumulates-bags": partial(accumulates_as_one_batch, SPREAD),
    "accumulates-sequences": partial(accumulates_as_one_batch, SPREAD._replace(pooled=False)),
    "table-optimizer": partial(a_table_optimizer_scales_and_schedules, SPREAD),
    "table-optimizer-with-an-empty-rank": partial(a_table_optimizer_scales_and_schedules, ON_ONE_RANK),
    "overflow": partial(an_overflow_on_one_rank_skips_the_step_on_all, APART),
    "overflow-with-an-empty-rank": partial(an_overflow_on_one_rank_skips_the_step_on_all, ON_ONE_RANK),
    "means-of-a-shared-feature": partial(pools_as_the_unsharded_collection, shared=True),
    **{
        scenario.__name__: scenario
        for scenario in (
            moves_by_its_learning_rate,
            still_misses_a_moment,
            an_optimizer_without_counts_loads_ours,
            each_tables_own_optimizer_has_the_count_and_the_rate,
            a_new_rate_holds_from_the_next_step,
            a_copys_rate_is_its_own,
            resharding_keeps_the_count_and_the_rate,
            resharding_a_second_moment_is_refused,
            tables_that_wait_for_a_step_are_not_left_without_one,
            loading_drops_the_waiting_gradient,
            a_table_optimizer_resumes_each_tables_rate_under_another_plan,
            adagrad_starts_from_its_initial_accumulator,
            pools_as_the_unsharded_collection,
            quantizes_only_tables_on_the_device,
        )
    },
}


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    return run_all(SCENARIOS, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(check, name):
    check(name)
