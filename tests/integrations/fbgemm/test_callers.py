"""What programs written for FBGEMM hand to the adapter, and do with it."""

import enum
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from halfwide.integrations import fbgemm
from tests.integrations.fbgemm.support import (
    BATCH_SIZES,
    MIXED,
    SHARED,
    TABLES,
    assert_equal,
    batch,
    default_route,
    dense,
    filled,
    specs,
    split,
    state_of,
    train,
    trained,
)

NUMPY_SIZES = {
    "integers": [[np.int64(size) for size in sizes] for sizes in BATCH_SIZES],
    "rows": [np.array(sizes, np.int32) for sizes in BATCH_SIZES],
    "array": np.array(BATCH_SIZES, np.uint8),
}


@pytest.mark.parametrize("as_numpy", [np.array, lambda rows: [tuple(row) for row in np.array(rows, np.int32)]])
def test_numpy_numbers_build_the_same_module(as_numpy):
    located = specs(TABLES, "cpu", locations=MIXED)
    settings = {"pooling_mode": 1, "bounds_check_mode": 2, "cache_sets": 1, "learning_rate": 0.25, "max_norm": 0.5}
    settings |= {"weight_decay_mode": 1, "weight_decay": 0.125, "stochastic_rounding": False}
    numbers = {name: np.array(value)[()] for name, value in settings.items()}
    optimizer = fbgemm.EmbOptimType.EXACT_ROWWISE_ADAGRAD
    make = fbgemm.SplitTableBatchedEmbeddingBagsCodegen
    plain = filled(make(located, SHARED, optimizer=optimizer, **settings), 0)
    module = filled(make(as_numpy(located), np.array(SHARED), optimizer=optimizer, **numbers), 0)
    for each in (plain, module):
        each.set_optimizer_step(np.int64(3))
        each.set_learning_rate(np.float32(0.5))
    with default_route("cpu"):
        assert_equal(trained(module).state_dict(), trained(plain).state_dict())
    assert module.locations == ("cached", "device", "host")


@pytest.mark.parametrize("make", [split, dense])
@pytest.mark.parametrize("sizes", NUMPY_SIZES.values(), ids=NUMPY_SIZES)
def test_numpy_batch_sizes(make, sizes, device):
    def run(batch_sizes):
        module = make(device)
        indices, offsets = batch(device, batch_sizes=BATCH_SIZES)
        weights = torch.ones(len(indices), device=device, requires_grad=True)
        wanted = torch.tensor([1, 0, 1, 1, 0, 1], device=device)
        return train(module, indices, offsets, weights, wanted, batch_sizes), weights.grad, state_of(module)

    with default_route(device):
        assert_equal(run(sizes), run(BATCH_SIZES))


def test_numpy_batch_sizes_in_a_prefetch():
    module = split(locations=MIXED)
    module.prefetch(*batch(batch_sizes=BATCH_SIZES), None, NUMPY_SIZES["array"])
    assert module.cache_statistics().batches == 1


def test_numbers_that_are_no_integers_are_still_refused():
    with pytest.raises(ValueError, match="batch_sizes must be integers"):
        split()(*batch(batch_sizes=BATCH_SIZES), None, None, np.array(BATCH_SIZES, float))
    for mode in (np.float64(1), np.True_, True):
        with pytest.raises(TypeError, match="pooling_mode must be a member"):
            fbgemm.DenseTableBatchedEmbeddingBagsCodegen(TABLES, pooling_mode=mode, use_cpu=True)


def test_the_settings_of_rules_that_are_not_in_use_change_nothing():
    settings = {"optimizer": "EXACT_ROWWISE_ADAGRAD", "weight_decay_mode": "DECOUPLE", "weight_decay": 0.1}
    unused = dict.fromkeys(["global_weight_decay", "ensemble_mode", "emainplace_mode"], SimpleNamespace(start_iter=1))
    module = split(**settings, **unused)
    module.update_hyper_parameters({"lower_bound": 0.5})
    assert_equal(state_of(trained(module)), state_of(trained(split(**settings))))
    with pytest.raises(NotImplementedError, match="DECOUPLE_GLOBAL"):
        split(**settings | {"weight_decay_mode": "DECOUPLE_GLOBAL"}, **unused)


def test_a_member_equals_its_namesake_and_nothing_else():
    ours = fbgemm.SparseType
    theirs = enum.Enum("SparseType", {"FP16": "fp16", "FP32": "fp32"})
    assert ours.FP16 == theirs.FP16 == ours.FP16
    assert ours.FP16 not in (theirs.FP32, "fp16", enum.Enum("DataType", {"FP16": "fp16"}).FP16)
    assert {theirs.FP16: 2}[ours.FP16] == 2
    assert ours(theirs.FP16) is pickle.loads(pickle.dumps(ours.FP16)) is ours.FP16


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")
@pytest.mark.parametrize("make", [split, dense])
@pytest.mark.parametrize("wrap", [lambda module: module, torch.nn.Sequential], ids=["itself", "a submodule"])
def test_scripting_is_refused(make, wrap):
    with pytest.raises(NotImplementedError, match=r"torch.jit.script can't compile halfwide's .* use torch.compile"):
        torch.jit.script(wrap(make()))
