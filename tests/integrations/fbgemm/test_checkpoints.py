"""Checkpoints, FBGEMM's and the adapter's own."""

import copy
import io
import itertools
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.testing import assert_close

from halfwide.integrations.fbgemm import EmbeddingLocation, EmbOptimType, SplitTableBatchedEmbeddingBagsCodegen
from halfwide.integrations.fbgemm import checkpoint as reading
from tests.integrations.fbgemm.support import (
    CACHED,
    FUSED,
    LARGE,
    MIXED,
    SAME_WIDTH,
    SHARED,
    TABLES,
    assert_equal,
    default_route,
    dense,
    specs,
    split,
    state_of,
    trained,
)
from tests.support.checks import TorchCalls

DATA = Path(__file__).parents[2] / "data"
PLACEMENTS = [None, MIXED, CACHED, [None, "MANAGED_CACHING", None], ["MANAGED_CACHING"] * 3]


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file)


def inside_a_model(module):
    return torch.nn.ModuleDict({"sparse": torch.nn.Sequential(module), "top": torch.nn.Linear(2, 2)})


@pytest.mark.parametrize("optimizer", FUSED)
def test_resuming_equals_not_stopping(optimizer, device):
    first = trained(split(device, optimizer=optimizer, weights_precision="BF16"), device)
    torch.manual_seed(1)
    second = split(device, optimizer=optimizer, weights_precision="BF16", seed=1)
    assert second.seed != first.seed
    inside_a_model(second).load_state_dict(through_a_file(inside_a_model(first).state_dict()), strict=True)
    with default_route(device):
        assert_equal(state_of(trained(second, device, (3, 4))), state_of(trained(first, device, (3, 4))))
    assert second.iter.tolist() == [4]


def located(locations, seed=1, tables=LARGE, **settings):
    settings = {"optimizer": "PARTIAL_ROWWISE_ADAM", "cache_sets": 1} | settings
    return split("cpu", tables, locations=locations, seed=seed, **settings)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(("before", "after"), list(itertools.product(PLACEMENTS, repeat=2)), ids=str)
def test_resuming_with_the_tables_elsewhere_equals_not_stopping(before, after, assign):
    """Both modules have lines that were never flushed."""
    first = trained(located(before, seed=0, weights_precision="BF16"), tables=LARGE)
    second = trained(located(after, weights_precision="BF16"), seeds=[3], tables=LARGE)
    inside_a_model(second).load_state_dict(through_a_file(inside_a_model(first).state_dict()), assign=assign)
    with default_route("cpu"):
        assert_equal(*(state_of(trained(module, seeds=[3], tables=LARGE)) for module in (second, first)))


@pytest.mark.parametrize("locations", PLACEMENTS, ids=str)
def test_saved_samples_load_into_any_placement(locations):
    for name, optimizer in [
        ("fbgemm-1.8.0.pt", "EXACT_ROWWISE_ADAGRAD"),
        ("fbgemm-adapter-v1.pt", "EXACT_ROWWISE_ADAGRAD"),
        ("fbgemm-adapter-uvm-v1.pt", "PARTIAL_ROWWISE_ADAM"),  # saved with MIXED
    ]:
        sample = torch.load(DATA / name)
        module = located(locations, tables=TABLES, optimizer=optimizer)
        module.load_state_dict(sample["split"], strict=True)
        with default_route("cpu"):
            assert_close(state_of(trained(module, seeds=(3, 4))), sample["later"])
    saved_now = trained(located(MIXED, seed=0, tables=TABLES)).state_dict()
    assert_close(dict(saved_now), dict(sample["split"]))


@pytest.mark.parametrize("name", ["fbgemm-1.8.0.pt", "fbgemm-adapter-v1.pt"])
def test_saved_samples_load_and_train_on(name, device):
    """Each holds `trained(split(optimizer=...))` and `dense()`, and the state after two more steps, from its maker."""
    sample = torch.load(DATA / name)
    module = split(device, optimizer="EXACT_ROWWISE_ADAGRAD", seed=1)
    table = dense(device, seed=1)
    module.load_state_dict(sample["split"], strict=True)
    table.load_state_dict(sample["dense"], strict=True)
    with default_route(device):
        assert_close(state_of(trained(module, device, (3, 4))), sample["later"])
    assert_equal(table.weights.detach().cpu(), sample["dense"]["weights"])
    assert set(sample["split"]) | {"iter", "seed"} == set(module.state_dict())
    assert set(sample["dense"]) == set(table.state_dict())
    if "seed" in sample["split"]:
        assert (int(module.iter), int(module.seed)) == (4, int(sample["split"]["seed"]))


def placed(module, locations):
    """The checkpoint that FBGEMM's GPU build writes for partial rowwise Adam, with tables in these locations."""
    saved = {name: tensor.clone() for name, tensor in module.state_dict().items() if name != "seed"}
    moments = zip(*module.split_optimizer_states(), strict=True)
    for state, tables in zip(("weights", "momentum1", "momentum2"), (module.table_weights(), *moments), strict=True):
        stores = {"dev": [], "host": [], "uvm": []}
        starts = []
        numbers = []
        for table, location in zip(tables, locations, strict=True):
            location = "DEVICE" if table.dim() == 1 else location
            store = stores["dev" if location == "DEVICE" else "uvm"]
            starts.append(sum(map(len, store)))
            numbers.append(EmbeddingLocation[location if state == "weights" else location.removesuffix("_CACHING")])
            store.append(table.flatten())
        saved |= {f"{state}_{place}": torch.cat([tables[0].new_zeros(0), *store]) for place, store in stores.items()}
        saved[f"{state}_offsets"] = torch.tensor([starts[table] for table in SHARED])
        saved[f"{state}_placements"] = torch.tensor([numbers[table] for table in SHARED], dtype=torch.int32)
    return saved


@pytest.mark.parametrize("locations", [["DEVICE"] * 3, ["MANAGED"] * 3, ["MANAGED", "DEVICE", "MANAGED_CACHING"]])
def test_tables_load_from_wherever_they_lay(locations, device):
    source = trained(split(optimizer="PARTIAL_ROWWISE_ADAM"))
    module = split(device, optimizer="PARTIAL_ROWWISE_ADAM", seed=1)
    module.load_state_dict(placed(source, locations), strict=True)
    assert_equal(state_of(module), state_of(source))
    assert module.iter.tolist() == [2]


def with_lines(saved, ways):
    """Two sets, with free lines. They hold the last row of the first table, and the first and last of the third."""
    held = torch.full((2, ways), -1)
    held[0, 0], held[1, 1], held[1, -1] = 10, 11, 17
    return saved | {
        "cache_hash_size_cumsum": torch.tensor([0, 0, -1, -1, 11, 11, 18]),
        "cache_index_table_map": torch.tensor([1] * 11 + [5] * 7, dtype=torch.int32),
        "lxu_cache_state": held,
        "lxu_cache_weights": torch.arange(24.0 * ways).view(2 * ways, 12),
        "lxu_state": torch.zeros_like(held),
        "res_count": torch.zeros(1, dtype=torch.int32),  # as FBGEMM 1.6 saves it
    }


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("ways", [32, 64])
@pytest.mark.parametrize("locations", PLACEMENTS, ids=str)
def test_rows_in_an_unflushed_cache_win(locations, ways, assign):
    source = trained(split(optimizer="PARTIAL_ROWWISE_ADAM", weights_precision="FP16"))
    saved = with_lines(placed(source, ["MANAGED_CACHING", "DEVICE", "MANAGED_CACHING"]), ways)
    untouched = through_a_file(saved)
    module = trained(located(locations, tables=TABLES, weights_precision="FP16"))
    module.load_state_dict(saved, strict=True, assign=assign)
    want = source.split_embedding_weights()
    lines = saved["lxu_cache_weights"]
    want[0][10], want[2][0], want[2][6] = lines[0, :8], lines[ways + 1], lines[-1]
    assert_equal(state_of(module), state_of(source))
    assert_equal(saved, untouched)


@pytest.mark.parametrize("locations", PLACEMENTS, ids=str)
def test_loading_builds_no_second_copy_of_a_table(locations, monkeypatch):
    monkeypatch.setattr(reading, "_COPIED_AT_ONCE", 1000)
    tables = [(11, 8), (3000, 4), (2000, 12)]
    source = located(None, seed=0, tables=tables, weights_precision="FP16")
    saved = with_lines(placed(source, ["MANAGED_CACHING", "DEVICE", "MANAGED_CACHING"]), 32)
    module = located(locations, tables=tables)
    known = {tensor.untyped_storage().data_ptr() for tensor in (*saved.values(), *module.buffers())}
    with TorchCalls() as recorded:
        module.load_state_dict(saved)
    storages = [result.untyped_storage() for _, _, result in recorded.calls if isinstance(result, torch.Tensor)]
    assert max(storage.nbytes() for storage in storages if storage.data_ptr() not in known) <= 4000
    assert_equal(state_of(module)[1], state_of(source)[1])


def test_a_load_that_fails_or_skips_the_tables_loses_no_line():
    module, twin = (trained(located(CACHED), tables=LARGE) for _ in range(2))
    with pytest.raises(RuntimeError, match="nothing was loaded"):
        inside_a_model(module).load_state_dict(inside_a_model(located(CACHED, tables=TABLES)).state_dict())
    module.load_state_dict({}, strict=False)
    assert_equal(state_of(module), state_of(twin))


@pytest.mark.parametrize("locations", [MIXED, CACHED], ids=str)
def test_a_meta_module_with_host_tables_takes_a_checkpoint(locations):
    source = trained(located(MIXED), tables=LARGE)
    settings = {"optimizer": EmbOptimType.PARTIAL_ROWWISE_ADAM}
    for saved in (source.state_dict(), trained(located(None), tables=LARGE).state_dict()):
        places = specs(LARGE, "cpu", locations=locations)
        module = SplitTableBatchedEmbeddingBagsCodegen(places, SHARED, device="meta", **settings)
        with pytest.warns(UserWarning, match="no-op"):
            module.load_state_dict(module.state_dict())
        module.load_state_dict(through_a_file(saved), assign=True)
        assert_equal(*(state_of(trained(each, tables=LARGE)) for each in (module, copy.deepcopy(source))))


def test_tables_without_an_optimizer_keep_their_two_dimensions(device):
    source, module = split(tables=SAME_WIDTH, optimizer="NONE"), split(device, SAME_WIDTH, optimizer="NONE", seed=1)
    saved = source.state_dict()
    module.load_state_dict(saved, strict=True)
    assert saved["weights_host"].shape == (23, 8)
    assert not {"iter", "seed"} & set(saved)
    assert_equal([table.cpu() for table in module.split_embedding_weights()], source.split_embedding_weights())


def adagrad(**arguments):
    return split(**{"optimizer": "EXACT_ADAGRAD"} | arguments).state_dict()


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("checkpoint", "words"),
    [
        (lambda: adagrad(tables=[(11, 8), (8, 4), (6, 12)]), "hash_size_cumsum"),  # as many elements in all
        (lambda: adagrad(tables=[(22, 4), (5, 4), (7, 12)]), "D_offsets"),
        (lambda: adagrad(features=[0, 1, 2]), "D_offsets"),
        (lambda: adagrad(optimizer="EXACT_ROWWISE_ADAGRAD"), "momentum1_host has 23 elements"),
        (lambda: adagrad() | {"weights_host": torch.zeros(192, dtype=torch.uint8)}, "only floating-point"),
        (lambda: adagrad() | {"weights_uvm": torch.zeros(4)}, "weights_uvm has 4 elements"),
        (lambda: adagrad() | {"lxu_cache_weights": torch.zeros(2, 12)}, "no lxu_cache_state"),
        (lambda: with_lines(adagrad(), 32) | {"lxu_cache_weights": torch.zeros(64, 8)}, "a cached table is 12 wide"),
        (lambda: adagrad() | {"momentum1_host": [0.0]}, "not a tensor"),
        (lambda: adagrad() | {"iter": torch.zeros(2)}, "iter"),
    ],
)
def test_a_mismatch_is_refused_before_anything_is_written(checkpoint, words, nested):
    module = trained(split(optimizer="EXACT_ADAGRAD", seed=1))
    before = through_a_file(module.state_dict())
    saved = checkpoint()
    model = torch.nn.Sequential(module) if nested else module
    with pytest.raises(RuntimeError, match=f"nothing was loaded.*{words}"):
        model.load_state_dict({f"0.{key}" if nested else key: value for key, value in saved.items()})
    assert_equal(module.state_dict(), before)


def test_dense_refuses_other_tables_of_the_same_size():
    module = dense(seed=1)
    with pytest.raises(RuntimeError, match=r"nothing was loaded.*hash_size_cumsum"):
        module.load_state_dict(dense(tables=[(11, 8), (8, 4), (6, 12)]).state_dict())
    assert_equal(state_of(module), state_of(dense(seed=1)))


@pytest.mark.parametrize(
    ("saved", "wanted", "words"), [("EXACT_SGD", "ADAM", "missing"), ("ADAM", "EXACT_SGD", "unexp")]
)
def test_another_optimizers_tables_load_only_without_strict(saved, wanted, words):
    source = trained(split(optimizer=saved))
    module = split(optimizer=wanted, seed=1)
    with pytest.raises(RuntimeError, match=rf"nothing was loaded.*{words}\w* \['momentum1', 'momentum2'\]"):
        module.load_state_dict(source.state_dict())
    assert_equal(state_of(module), state_of(split(optimizer=wanted, seed=1)))
    missing, unexpected = module.load_state_dict(source.state_dict(), strict=False)
    assert "momentum2_host" in (missing if wanted == "ADAM" else unexpected)
    assert_equal(state_of(module)[:3], state_of(source)[:3])


def test_the_learning_rate_is_the_callers():
    module = split(learning_rate=0.25)
    module.load_state_dict(split(learning_rate=0.5).state_dict())
    with default_route("cpu"):
        assert_equal(state_of(trained(module)), state_of(trained(split(learning_rate=0.25))))


@pytest.mark.parametrize("dropped", [(), ("iter", "seed")])
def test_a_meta_module_takes_a_checkpoint_without_copying_it(dropped, device):
    source = trained(split(device, optimizer="EXACT_ADAGRAD"), device)
    saved = {name: tensor for name, tensor in through_a_file(source.state_dict()).items() if name not in dropped}
    module = SplitTableBatchedEmbeddingBagsCodegen(
        specs(TABLES, device), SHARED, optimizer=EmbOptimType.EXACT_ADAGRAD, device="meta"
    )
    module.load_state_dict(saved, assign=True)
    assert (
        module.table_weights()[0].data_ptr() == saved["weights_host" if device == "cpu" else "weights_dev"].data_ptr()
    )
    assert not any(tensor.is_meta for tensor in (*module.buffers(), *module.parameters()))
    with default_route(device):
        assert_equal(state_of(trained(module, device)), state_of(trained(source, device)))


@pytest.mark.usefixtures("stock_torch")
@pytest.mark.parametrize(
    "make",
    [
        lambda seed: split(optimizer="ADAM", seed=seed),
        lambda seed: split(optimizer="ADAM", locations=MIXED, seed=seed),
        lambda seed: dense(seed=seed),
    ],
)
def test_distributed_checkpoint_finds_every_key_through_a_wrapper(make):
    source = trained(make(0))
    module = make(1)
    saved = get_model_state_dict(torch.compile(inside_a_model(source), backend="eager"))
    set_model_state_dict(torch.compile(inside_a_model(module), backend="eager"), saved)
    assert_equal(dict(module.state_dict()), dict(source.state_dict()))
    storages = [tensor.untyped_storage().data_ptr() for tensor in saved.values() if tensor.numel()]
    assert len(set(storages)) == len(storages)  # safetensors refuses keys that share memory
