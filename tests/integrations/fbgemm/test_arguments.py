"""Constructor arguments: what each means, and which are refused."""

import enum
import inspect
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import halfwide as hw
from halfwide.integrations.fbgemm import (
    BoundsCheckMode,
    ComputeDevice,
    DenseTableBatchedEmbeddingBagsCodegen,
    EmbeddingLocation,
    PoolingMode,
    SplitTableBatchedEmbeddingBagsCodegen,
    WeightDecayMode,
)
from tests.integrations.fbgemm.support import (
    SHARED,
    TABLES,
    assert_equal,
    batch,
    default_route,
    dense,
    specs,
    split,
    state_of,
    train,
    trained,
)

SETTINGS = {"learning_rate": 0.2, "eps": 0.1, "weight_decay": 0.3, "beta1": 0.5, "beta2": 0.6, "momentum": 0.7}
SETTINGS |= {"eta": 0.8, "max_norm": 1.5}
ADAM = {"lr": 0.2, "eps": 0.1, "weight_decay": 0.3, "beta1": 0.5, "beta2": 0.6}
ROWWISE = {"lr": 0.2, "eps": 0.1, "max_norm": 1.5}


def native_twin(module, optimizer, device, **arguments):
    twin = hw.nn.EmbeddingBags(TABLES, optimizer, features=SHARED, device=device, seed=int(module.seed), **arguments)
    for table, source in zip(twin.table_weights(), module.split_embedding_weights(), strict=True):
        table.copy_(source)
    return twin


@pytest.mark.parametrize(
    ("name", "decay", "optimizer"),
    [
        ("EXACT_SGD", "L2", hw.optim.SGD(lr=0.2)),
        ("EXACT_ADAGRAD", "L2", hw.optim.Adagrad(lr=0.2, eps=0.1)),
        ("EXACT_ROWWISE_ADAGRAD", "NONE", hw.optim.RowwiseAdagrad(**ROWWISE)),
        ("EXACT_ROWWISE_ADAGRAD", "L2", hw.optim.RowwiseAdagrad(**ROWWISE, weight_decay=0.3)),
        ("EXACT_ROWWISE_ADAGRAD", "DECOUPLE", hw.optim.RowwiseAdagrad(**ROWWISE, weight_decay=0.3, decoupled=True)),
        ("ADAM", "NONE", hw.optim.Adam(**ADAM)),
        ("PARTIAL_ROWWISE_ADAM", "L2", hw.optim.Adam(**ADAM, rowwise=True)),
        ("LAMB", "NONE", hw.optim.LAMB(**ADAM)),
        ("PARTIAL_ROWWISE_LAMB", "NONE", hw.optim.LAMB(**ADAM, rowwise=True)),
        ("LARS_SGD", "NONE", hw.optim.LARS(lr=0.2, momentum=0.7, eta=0.8, weight_decay=0.3)),
    ],
)
def test_each_optimizer_reads_its_own_settings(name, decay, optimizer, device):
    module = split(device, optimizer=name, weight_decay_mode=decay, **SETTINGS)
    twin = native_twin(module, optimizer, device)
    with default_route(device):
        trained(module, device), trained(twin, device)
    assert_equal(module.split_embedding_weights(), twin.table_weights())
    assert_equal(module.split_optimizer_states(), [] if name == "EXACT_SGD" else twin.table_states())


@pytest.mark.filterwarnings("ignore::halfwide.FallbackWarning")
@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize(
    ("weights", "output"), [("FP16", "BF16"), ("BF16", "FP32"), ("FP32", "FP16"), ("NFP8", "FP32")]
)
def test_precisions(weights, output, stochastic, device):
    fp8 = torch.float8_e4m3fnuz if torch.version.hip else torch.float8_e4m3fn
    dtypes = {"FP32": torch.float32, "FP16": torch.float16, "BF16": torch.bfloat16, "NFP8": fp8}
    module = split(device, weights_precision=weights, output_dtype=output, stochastic_rounding=stochastic)
    arguments = {"dtype": dtypes[weights], "out_dtype": dtypes[output], "stochastic_rounding": stochastic}
    twin = native_twin(module, hw.optim.SGD(), device, **arguments)
    with default_route("cpu" if weights == "NFP8" else device):
        assert_equal(train(module, *batch(device)), train(twin, *batch(device)))
    assert {table.dtype for table in module.split_embedding_weights()} == {dtypes[weights]}
    assert_equal(state_of(module), [table.float().cpu() for table in twin.table_weights()])


@pytest.mark.parametrize(("clipping", "moved"), [(False, -3.0), (True, -0.5)])
def test_max_gradient_counts_only_with_clipping(clipping, moved, device):
    module = SplitTableBatchedEmbeddingBagsCodegen(
        specs([(1, 3)], device), learning_rate=1.0, gradient_clipping=clipping, max_gradient=0.5
    )
    with default_route(device):
        (3 * module(torch.tensor([0], device=device), torch.tensor([0, 1], device=device))).sum().backward()
    assert module.split_embedding_weights()[0].tolist() == [[moved] * 3]


def test_arguments_for_a_cache_or_from_torchrec_change_nothing():
    harmless = {
        "cache_load_factor": 0.5,
        "cache_sets": 3,
        "cache_reserved_memory": 1e9,
        "enforce_hbm": True,
        "prefetch_pipeline": True,
        "gather_uvm_cache_stats": True,
        "uvm_host_mapped": True,
        "use_experimental_tbe": True,
        "table_names": ["a", "b", "c"],
        "embedding_shard_info": [(*table, 0, 0) for table in TABLES],
        "res_params": SimpleNamespace(),
        "embedding_table_index_type": torch.int32,
        "extra_optimizer_config": SimpleNamespace(use_rowwise_bias_correction=False),
    }
    with default_route("cpu"):
        assert_equal(state_of(trained(split(**harmless))), state_of(trained(split())))


@pytest.mark.parametrize(
    "name",
    [
        *("counter_based_regularization", "cowclip_regularization", "preallocated_host_buffers"),
        *("tbe_input_multiplexer_config", "enable_raw_embedding_streaming", "is_qr_tbe"),
    ],
)
def test_unimplemented_arguments_are_refused_by_name(name):
    with pytest.raises(NotImplementedError, match=f"^{name} is not implemented"):
        split(**{name: SimpleNamespace()})


@pytest.mark.parametrize(
    ("argument", "member"),
    [
        *(("optimizer", name) for name in ("SGD", "ROWWISE_ADAGRAD", "ENSEMBLE_ROWWISE_ADAGRAD", "SHAMPOO")),
        *(("weight_decay_mode", name) for name in ("COUNTER", "COWCLIP", "DECOUPLE_GLOBAL")),
        *(("weights_precision", name) for name in ("INT8", "INT4", "FP8", "MX4")),
        *(("output_dtype", name) for name in ("INT8", "NFP8")),
    ],
)
def test_unimplemented_members_are_refused_by_name(argument, member):
    with pytest.raises(NotImplementedError, match=rf"{argument}=\w+\.{member} is not implemented; use one of"):
        split(**{argument: member})


ON_HOST = (5, 4, EmbeddingLocation.HOST, ComputeDevice.CPU)
ON_GPU = (5, 4, EmbeddingLocation.DEVICE, 1)
ForeignType = enum.Enum("SparseType", ["FP16", "BF16", "FP4"])


@pytest.mark.parametrize(
    ("embedding_specs", "arguments", "error", "words"),
    [
        ([ON_HOST, (5, 4, EmbeddingLocation.MANAGED_CACHING, ComputeDevice.CUDA)], {}, ValueError, "mixes"),
        ([(5, 4, EmbeddingLocation.DEVICE, ComputeDevice.CPU)], {}, ValueError, "needs location HOST, MANAGED or"),
        ([("5", 4, EmbeddingLocation.MANAGED_CACHING, ComputeDevice.CPU)], {}, TypeError, "must hold integers"),
        ([(5, 4, EmbeddingLocation.MTIA, ComputeDevice.MTIA)], {}, NotImplementedError, "MTIA"),
        ([(5, 4, EmbeddingLocation.HOST, ComputeDevice.CUDA)], {}, ValueError, "needs location DEVICE"),
        ([ON_HOST, ON_GPU], {}, ValueError, "mixes"),
        ([(5, 4)], {}, ValueError, r"embedding_specs\[0\] must be"),
        ([], {}, ValueError, "at least one table"),
        ([ON_HOST, ON_HOST], {"feature_table_map": [0, 0]}, ValueError, "lacks table 1"),
        ([ON_HOST], {"learning_rte": 0.1}, TypeError, "learning_rte"),
        ([ON_HOST], {"optimizer": "adam"}, TypeError, "optimizer must be a member of EmbOptimType"),
        ([ON_HOST], {"pooling_mode": WeightDecayMode.NONE}, TypeError, "pooling_mode must be a member"),
        ([ON_HOST], {"pooling_mode": 7}, TypeError, "pooling_mode must be a member"),
        ([ON_HOST], {"weights_precision": ForeignType.FP4}, NotImplementedError, "weights_precision=SparseType.FP4"),
        ([ON_HOST], {"optimizer_state_dtypes": {"momentum1": ForeignType.FP16}}, NotImplementedError, "momentum1"),
        ([ON_HOST], {"optimizer_state_dtypes": {"exp_avg": ForeignType.BF16}}, ValueError, "exp_avg"),
        ([ON_HOST], {"optimizer_state_dtypes": ForeignType.BF16}, TypeError, "optimizer_state_dtypes"),
        ([ON_HOST], {"extra_optimizer_config": SimpleNamespace(use_x=True)}, NotImplementedError, "config.use_x"),
        ([ON_HOST], {"embedding_table_offset_type": torch.int16}, ValueError, "embedding_table_offset_type"),
    ],
)
def test_bad_arguments_are_named(embedding_specs, arguments, error, words):
    with pytest.raises(error, match=words):
        SplitTableBatchedEmbeddingBagsCodegen(embedding_specs, **arguments)


def test_dense_refuses_mtia_and_says_when_there_is_no_gpu(monkeypatch):
    with pytest.raises(NotImplementedError, match="use_mtia"):
        dense(use_mtia=True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="use_cpu=True"):
        DenseTableBatchedEmbeddingBagsCodegen(TABLES)


def test_foreign_enums_match_by_name_and_are_kept():
    module = SplitTableBatchedEmbeddingBagsCodegen(
        [(5, 4, 3, 0)], weights_precision=ForeignType.BF16, pooling_mode=int(PoolingMode.MEAN)
    )
    assert module.weights_host.dtype == torch.bfloat16
    assert module.weights_precision is ForeignType.BF16


@pytest.mark.parametrize(("number", "mode"), [("0", "FATAL"), ("2", "IGNORE"), ("5", "WARNING"), ("6", "FATAL")])
def test_the_environment_overrides_the_bounds_mode(number, mode, monkeypatch):
    monkeypatch.setenv("FBGEMM_TBE_BOUNDS_CHECK_MODE", number)
    assert split(bounds_check_mode="NONE").bounds_check_mode_int == BoundsCheckMode[mode]


@pytest.mark.parametrize("value", ["FATAL", "9"])
def test_a_bad_bounds_mode_in_the_environment_is_named(value, monkeypatch):
    monkeypatch.setenv("FBGEMM_TBE_BOUNDS_CHECK_MODE", value)
    with pytest.raises(ValueError, match=f"FBGEMM_TBE_BOUNDS_CHECK_MODE.*{value}"):
        split()


def test_it_trains_without_fbgemm_or_triton():
    program = (
        "import sys; sys.modules['fbgemm_gpu'] = sys.modules['triton'] = None\n"
        "import torch, halfwide.integrations.fbgemm as f\n"
        "module = f.SplitTableBatchedEmbeddingBagsCodegen([(1, 1, 3, 0)], learning_rate=2.0)\n"
        "module(torch.tensor([0]), torch.tensor([0, 1])).sum().backward()\n"
        "print(module.weights_host.item())"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "-2.0\n"


def test_the_initial_accumulator_outlasts_new_settings_and_comes_back_with_a_reset_row():
    module = split(optimizer="EXACT_ROWWISE_ADAGRAD", initial_accumulator_value=0.5)
    assert {value for (state,) in module.split_optimizer_states() for value in state.tolist()} == {0.5}
    module.update_hyper_parameters({"eps": 0.1})
    (state,) = module.split_optimizer_states()[0]
    state.fill_(7)
    module.reset_embedding_weight_momentum(*map(torch.tensor, ([2], [0, 1], [0], [0])))
    assert state[1:4].tolist() == [7, 0.5, 7]
    with pytest.raises(ValueError, match="initial_accumulator_value needs EXACT_ADAGRAD"):
        split(optimizer="ADAM", initial_accumulator_value=0.5)


def test_an_eta_in_its_place_of_fbgemm_1_8_is_refused():
    parameters = list(inspect.signature(SplitTableBatchedEmbeddingBagsCodegen).parameters.values())
    defaults = [parameter.default for parameter in parameters[1:22]]
    with pytest.raises(NotImplementedError, match=r"ar_alpha is not implemented.*pass that by name"):
        SplitTableBatchedEmbeddingBagsCodegen(specs(TABLES, "cpu"), *defaults, 0.001)


@pytest.mark.parametrize("is_summed", [False, True])
def test_a_reset_row_loses_its_waiting_gradient(is_summed):
    """Under managed collisions the row has gone to another id."""
    module = split(tables=[(3, 4), (3, 4)], features=[0, 1], learning_rate=1.0, accumulate=True)
    before = torch.cat(state_of(module))
    module(torch.tensor([0, 1, 2, 2, 1, 0]), torch.tensor([0, 3, 6])).sum().backward()
    if is_summed:
        torch.nn.utils.clip_grad_norm_(module.parameters(), 100.0)
    module.reset_embedding_weight_momentum(*map(torch.tensor, ([1], [0, 1], [1], [0])))
    module.step()
    assert_equal(torch.cat(state_of(module)), before - torch.tensor([1, 1, 1, 1, 0, 1])[:, None])
