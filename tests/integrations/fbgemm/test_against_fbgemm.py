"""The adapter beside FBGEMM's real CPU build, on the ground where that build is right."""

import enum
import inspect
import logging

import pytest
import torch
from torch.testing import assert_close

import halfwide as hw
from halfwide.integrations import fbgemm
from tests.integrations.fbgemm.support import (
    BATCH_SIZES,
    CACHED,
    LARGE,
    MIXED,
    SHARED,
    TABLES,
    assert_equal,
    batch,
    dense,
    filled,
    noise,
    specs,
    split,
    state_of,
    train,
    trained,
    with_enums,
)
from tests.support.checks import runs_on

pytestmark = pytest.mark.fbgemm

ON_THE_CPU = ["EXACT_SGD", "EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD"]
CLASSES = ["SplitTableBatchedEmbeddingBagsCodegen", "DenseTableBatchedEmbeddingBagsCodegen"]
RECORDS = ["MultiPassPrefetchConfig", "RecordCacheMetrics"]
OUR_OWN = ["provide_fbgemm_gpu", "to_inference"]
FROM_1_9 = {"ar_alpha": 0.0, "ema_beta": 0.99, "min_shrinkage": 0.1}


@pytest.fixture(scope="module")
def real():
    name = "fbgemm_gpu.split_table_batched_embeddings_ops_training"
    return pytest.importorskip(name, reason="FBGEMM level: run make test-fbgemm")


def signature(function):
    def plain(default):
        return (type(default).__name__, default.name) if isinstance(default, enum.Enum) else default

    return [(p.name, p.kind, plain(p.default)) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("method", ["__init__", "forward"])
@pytest.mark.parametrize("name", CLASSES)
def test_arguments_have_the_same_names_order_and_defaults(real, name, method):
    ours = signature(getattr(getattr(fbgemm, name), method))
    theirs = signature(getattr(getattr(real, name), method))
    names = [name for name, _, _ in theirs]
    if "eta" in names and "ar_alpha" not in names:  # FBGEMM 1.9 needs a newer torch than the tests have
        place = names.index("eta")
        theirs[place:place] = [
            (name, inspect.Parameter.POSITIONAL_OR_KEYWORD, value) for name, value in FROM_1_9.items()
        ]
    assert [(name, kind, value) for name, kind, value in ours if kind is not inspect.Parameter.KEYWORD_ONLY] == theirs


def test_methods_take_the_same_arguments(real):
    ours, theirs = (getattr(library, CLASSES[0]) for library in (fbgemm, real))
    shared = [name for name, value in vars(theirs).items() if inspect.isfunction(value) and hasattr(ours, name)]
    assert {"prefetch", "set_learning_rate", "get_uvm_cache_stats", "reset_embedding_weight_momentum"} <= set(shared)
    for name in set(shared) - {"__init__", "_prefetch"}:  # checked above, and private in both
        assert signature(getattr(ours, name)) == signature(getattr(theirs, name)), name


@pytest.mark.parametrize("name", sorted(set(fbgemm.__all__) - {*CLASSES, *RECORDS, *OUR_OWN, "EmbOptimType"}))
def test_enums_have_the_same_members(real, name):
    ours, theirs = getattr(fbgemm, name), getattr(real, name)
    assert {m.name: (m.value, str(m)) for m in ours} == {m.name: (m.value, str(m)) for m in theirs}
    assert (ours.__name__, issubclass(ours, int)) == (theirs.__name__, issubclass(theirs, int))


@pytest.mark.parametrize("name", RECORDS)
def test_records_have_the_same_fields(real, name):
    ours, theirs = getattr(fbgemm, name), getattr(real, name)
    assert (ours._fields, ours._field_defaults) == (theirs._fields, theirs._field_defaults)


def test_precisions_convert_alike(real):
    assert {m.name: m.as_int() for m in fbgemm.SparseType} == {m.name: m.as_int() for m in real.SparseType}
    for name in ("FP32", "FP16", "BF16", "NFP8"):
        dtype = real.SparseType[name].as_dtype()
        assert fbgemm.SparseType[name].as_dtype() == dtype
        assert fbgemm.SparseType.from_dtype(dtype).name == name


def test_fbgemms_own_enums_and_records_are_accepted(real):
    settings = {"optimizer": "EXACT_ROWWISE_ADAGRAD", "pooling_mode": "MEAN", "weight_decay_mode": "L2"}
    foreign = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        specs(TABLES, "cpu", real),
        SHARED,
        real.CacheAlgorithm.LFU,
        cache_precision=real.SparseType.FP16,
        weight_decay=0.1,
        record_cache_metrics=real.RecordCacheMetrics(False, False),
        extra_optimizer_config=real.UserEnabledConfigDefinition(),
        res_params=real.RESParams(),
        **with_enums(real, settings | {"weights_precision": "FP32", "bounds_check_mode": "FATAL"}),
    )
    theirs = split(library=real, weight_decay=0.1, **settings)
    foreign.load_state_dict(theirs.state_dict())
    with runs_on("torch"):
        assert_close(state_of(trained(foreign)), state_of(trained(theirs)))
    assert foreign.optimizer == real.OptimType.EXACT_ROWWISE_ADAGRAD
    assert foreign.weights_precision == real.SparseType.FP32


@pytest.mark.parametrize("optimizer", ON_THE_CPU)
def test_attributes_and_getters_agree(real, optimizer):
    ours, theirs = (trained(split(library=library, optimizer=optimizer)) for library in (fbgemm, real))
    for name in (
        *("embedding_specs", "feature_table_map", "dims", "total_D", "max_D", "total_hash_size", "output_dtype"),
        *("weights_physical_offsets", "weights_physical_placements", "pooling_mode", "bounds_check_mode_int"),
        *("current_device", "use_cpu", "prefetch_pipeline", "table_names", "stochastic_rounding", "weight_decay_mode"),
    ):
        assert getattr(ours, name) == getattr(theirs, name), name
    assert ours.optimizer_args._asdict().items() <= theirs.optimizer_args._asdict().items()
    assert ours.get_learning_rate() == theirs.get_learning_rate()
    assert_close(ours.get_optimizer_state(), theirs.get_optimizer_state())
    assert_close(ours.split_optimizer_states(), theirs.split_optimizer_states())
    for name, tensor in theirs.state_dict().items():
        assert_close(getattr(ours, name), tensor, msg=name)
        assert_close(ours.state_dict()[name], tensor, msg=name)


def test_one_seed_gives_the_same_start(real):
    def start(library):
        torch.manual_seed(3)
        fused = library.SplitTableBatchedEmbeddingBagsCodegen(specs(TABLES, "cpu", library))
        zero = state_of(fused)
        fused.init_embedding_weights_uniform(-0.5, 0.25)
        return zero, state_of(fused), state_of(library.DenseTableBatchedEmbeddingBagsCodegen(TABLES, use_cpu=True))

    assert_equal(start(fbgemm), start(real))


def three_steps(module, weighted, batch_sizes=None, dtype=torch.int64, **arguments):
    results = []
    for seed in range(3):
        indices, offsets = batch(seed=seed, batch_sizes=batch_sizes, dtype=dtype)
        weights = noise(indices, seed).requires_grad_() if weighted else None
        results.append(
            train(module, indices, offsets, weights, batch_size_per_feature_per_rank=batch_sizes, **arguments)
        )
        results += [weights.grad] if weighted else []
    return results, state_of(module), getattr(getattr(module, "weights", None), "grad", None)


def assert_trains_alike(real, make, settings, **inputs):
    with runs_on("torch"):
        got = three_steps(make(**settings), **inputs)
    assert_close(got, three_steps(make(library=real, **settings), **inputs))


# FBGEMM's gradient of a weighted mean is wrong, so that pair is missing.
POOLINGS = [("SUM", False), ("SUM", True), ("MEAN", False)]


@pytest.mark.parametrize("clipping", [False, True])
@pytest.mark.parametrize(("pooling", "weighted"), POOLINGS)
@pytest.mark.parametrize("optimizer", ON_THE_CPU)
def test_training(real, optimizer, pooling, weighted, clipping):
    settings = {"optimizer": optimizer, "pooling_mode": pooling, "gradient_clipping": clipping, "max_gradient": 0.5}
    assert_trains_alike(real, split, settings | {"learning_rate": 0.2, "eps": 0.01}, weighted=weighted)


@pytest.mark.parametrize("mode", ["NONE", "L2", "DECOUPLE"])
@pytest.mark.parametrize("optimizer", ON_THE_CPU)
def test_weight_decay(real, optimizer, mode):
    settings = {"optimizer": optimizer, "weight_decay_mode": mode, "weight_decay": 0.3, "learning_rate": 0.2}
    assert_trains_alike(real, split, settings, weighted=False, dtype=torch.int32)


@pytest.mark.parametrize("optimizer", ["EXACT_SGD", "EXACT_ROWWISE_ADAGRAD"])
@pytest.mark.parametrize(("pooling", "weighted"), POOLINGS)
def test_variable_batches(real, optimizer, pooling, weighted):
    settings = {"optimizer": optimizer, "pooling_mode": pooling, "learning_rate": 0.2}
    assert_trains_alike(real, split, settings, weighted=weighted, batch_sizes=BATCH_SIZES)


@pytest.mark.parametrize("make", [split, dense])
def test_feature_requires_grad(real, make):
    wanted = torch.tensor([1, 0, 0, 1, 1, 0], dtype=torch.int32)
    assert_trains_alike(real, make, {}, weighted=True, feature_requires_grad=wanted)


def test_no_pooling(real):
    settings = {"tables": [(rows, 8) for rows, _ in TABLES], "pooling_mode": "NONE", "learning_rate": 0.2}
    assert_trains_alike(real, split, settings, weighted=False)


@pytest.mark.parametrize(("pooling", "weighted"), POOLINGS)
def test_dense(real, pooling, weighted):
    assert_trains_alike(real, dense, {"pooling_mode": pooling}, weighted=weighted)


def test_changing_hyper_parameters(real):
    def run(library):
        module = split(library=library, optimizer="EXACT_ROWWISE_ADAGRAD", weight_decay_mode="L2")
        module.set_learning_rate(0.3)
        trained(module).update_hyper_parameters({"lr": 0.1, "eps": 0.5, "weight_decay": 0.2, "beta1": 0.5})
        return state_of(trained(module)), module.get_learning_rate()

    with runs_on("torch"):
        assert_close(run(fbgemm), run(real))


def spoiled(fault):
    indices, offsets = batch()
    tensor, position, value = {
        "large index": (indices, 3, 11),
        "negative index": (indices, 5, -2),
        "negative offset": (offsets, 0, -3),
        "falling offset": (offsets, 9, 1),
        "large offset": (offsets, -3, 1000),
        "short last offset": (offsets, -1, len(indices) - 1),
        "long last offset": (offsets, -1, len(indices) + 5),
    }[fault]
    tensor[position] = value
    return indices, offsets


FAULTS = [
    *("large index", "negative index"),
    *("negative offset", "falling offset", "large offset", "short last offset", "long last offset"),
]


@pytest.mark.filterwarnings("ignore::halfwide.BoundsWarning")
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("mode", ["WARNING", "IGNORE"])
def test_bad_input_is_repaired_alike(real, mode, fault):
    ours, theirs = (split(library=library, bounds_check_mode=mode, learning_rate=0.2) for library in (fbgemm, real))
    with runs_on("torch"):
        assert_close(train(ours, *spoiled(fault)), train(theirs, *spoiled(fault)))
    assert_close(state_of(ours), state_of(theirs))
    assert bool(ours.bounds_check_warning) == bool(theirs.bounds_check_warning) == (mode == "WARNING")


@pytest.mark.parametrize("fault", FAULTS)
def test_fatal_raises_alike(real, fault):
    with pytest.raises(RuntimeError):
        train(split(library=real, bounds_check_mode="FATAL"), *spoiled(fault))
    with pytest.raises(IndexError):
        train(split(bounds_check_mode="FATAL"), *spoiled(fault))


def test_bad_indices_are_counted_for_each_call(real):
    def counts(module):
        for bad in (3, 1, 0):
            indices, offsets = batch()
            indices[:bad] = 99
            module(indices, offsets)
            yield module.bounds_check_warning.tolist()

    with pytest.warns(hw.BoundsWarning), runs_on("torch"):
        assert list(counts(split())) == list(counts(split(library=real))) == [[3], [1], [0]]


@pytest.mark.parametrize("optimizer", ON_THE_CPU)
def test_training_moves_from_fbgemm_to_halfwide_and_back(real, optimizer):
    unbroken = trained(split(library=real, optimizer=optimizer), seeds=range(6))
    first = trained(split(library=real, optimizer=optimizer), seeds=(0, 1))
    second, third = split(optimizer=optimizer, seed=1), split(library=real, optimizer=optimizer, seed=2)
    second.load_state_dict(first.state_dict(), strict=True)
    with runs_on("torch"):
        trained(second, seeds=(2, 3))
    missing, unexpected = third.load_state_dict(second.state_dict(), strict=False)
    assert (missing, sorted(unexpected)) == ([], ["iter", "seed"])
    assert_close(state_of(trained(third, seeds=(4, 5))), state_of(unbroken))


def test_dense_checkpoints_load_strictly_both_ways(real):
    first, second, third = dense(library=real), dense(seed=1), dense(library=real, seed=2)
    second.load_state_dict(first.state_dict(), strict=True)
    third.load_state_dict(second.state_dict(), strict=True)
    assert_equal(dict(third.state_dict()), dict(dense(library=real).state_dict()))
    for name in ("embedding_specs", "weights_physical_offsets", "total_D", "max_D", "output_dtype", "use_cpu"):
        assert getattr(second, name) == getattr(first, name), name
    assert [name for name, _ in second.named_parameters()] == [name for name, _ in first.named_parameters()]


def test_tables_in_several_places_are_gathered_from_fbgemms_own_split(real):
    """Only a GPU build makes such a module, but the CPU build has the function that lays it out."""
    locations = [real.EmbeddingLocation[name] for name in ("MANAGED", "DEVICE", "MANAGED")]
    placed = [(*table, location, real.ComputeDevice.CUDA) for table, location in zip(TABLES, locations, strict=True)]
    source = trained(split(library=real, optimizer="EXACT_ADAGRAD"))
    saved = source.state_dict()
    for state, tables in (("weights", state_of(source)[:3]), ("momentum1", state_of(source)[3:])):
        plan = real.construct_split_state(placed, rowwise=False, cacheable=False)
        cpu = torch.device("cpu")
        real.apply_split_helper(saved.__setitem__, {}.__setitem__, cpu, False, SHARED, plan, state, torch.float, True)
        for table, location, start in zip(tables, plan.placements, plan.offsets, strict=True):
            store = saved[f"{state}_{'dev' if location.name == 'DEVICE' else 'uvm'}"]
            store[start : start + table.numel()] = table.flatten()
    ours = split(optimizer="EXACT_ADAGRAD", seed=1)
    ours.load_state_dict(saved, strict=True)
    assert_equal(state_of(ours), state_of(source))


def meant_for_a_gpu(library, locations, optimizer="PARTIAL_ROWWISE_ADAM", **settings):
    """FBGEMM's CPU build can't run such a module, but with `enforce_hbm` it builds, saves and loads one."""
    return library.SplitTableBatchedEmbeddingBagsCodegen(
        specs(LARGE, "cuda", library, locations),
        SHARED,
        device="cpu",
        cache_sets=2,
        enforce_hbm=True,
        gather_uvm_cache_stats=True,
        record_cache_metrics=library.RecordCacheMetrics(True, True),
        **with_enums(library, settings | {"optimizer": optimizer}),
    )


@pytest.mark.parametrize("optimizer", ["EXACT_SGD", "EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD", "PARTIAL_ROWWISE_ADAM"])
@pytest.mark.parametrize("locations", [MIXED, CACHED, ["MANAGED"] * 3], ids=str)
def test_managed_tables_are_laid_out_alike_and_load_into_fbgemm(real, locations, optimizer):
    ours, theirs = (meant_for_a_gpu(library, locations, optimizer) for library in (fbgemm, real))
    for name, value in vars(theirs).items():
        if "_physical_" in name or name in ("max_D_cache", "gather_uvm_cache_stats", "record_cache_metrics"):
            assert getattr(ours, name) == value, name
    for name in ("lxu_cache_weights", "uvm_cache_stats", "cache_miss_counter", "table_wise_cache_miss"):
        mine, wanted = getattr(ours, name), getattr(theirs, name)
        assert (mine.shape, mine.dtype) == (wanted.shape, wanted.dtype), name
    assert_equal(ours.get_uvm_cache_stats(True), theirs.get_uvm_cache_stats(True))
    described = {name: tensor.clone() for name, tensor in theirs.state_dict().items() if name in ours.state_dict()}
    assert_equal({name: ours.state_dict()[name] for name in described}, described)

    trained(filled(ours, 0), tables=LARGE)
    missing, unexpected = theirs.load_state_dict(ours.state_dict(), strict=False)
    assert all("cache" in name or name == "lxu_state" for name in missing)
    assert set(unexpected) <= {"iter", "seed"}
    assert_equal(state_of(theirs), state_of(ours))


@pytest.mark.parametrize("ways", [32, 64])
@pytest.mark.parametrize("settings", [{"cache_algorithm": "LFU"}, {"prefetch_pipeline": True}], ids=str)
def test_fbgemms_own_cache_loads_strictly(real, settings, ways, monkeypatch):
    monkeypatch.setattr(real, "DEFAULT_ASSOC", ways)
    theirs = filled(meant_for_a_gpu(real, CACHED, **settings), 0)
    ours = meant_for_a_gpu(fbgemm, MIXED)
    theirs.lxu_cache_state[1, ways - 1] = theirs.cache_hash_size_cumsum[5] + 7
    theirs.lxu_cache_weights[-1] = 3.0
    ours.load_state_dict(theirs.state_dict(), strict=True)
    theirs.split_embedding_weights()[2][7] = 3.0
    assert_equal(state_of(ours), state_of(theirs))


def test_the_statistics_are_logged_alike(real, caplog):
    ours, theirs = (meant_for_a_gpu(library, CACHED) for library in (fbgemm, real))
    theirs.uvm_cache_stats = trained(ours, seeds=range(3), tables=LARGE).get_uvm_cache_stats()
    caplog.clear()
    with caplog.at_level(logging.INFO):
        ours.print_uvm_cache_stats(), theirs.print_uvm_cache_stats()
    assert caplog.messages[0].replace(ours.uuid, theirs.uuid) == caplog.messages[1]
