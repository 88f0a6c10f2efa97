"""The methods and attributes that training loops and TorchRec use."""

import copy
import pickle

import pytest
import torch

from halfwide.integrations.fbgemm import EmbOptimType, SparseType, SplitTableBatchedEmbeddingBagsCodegen
from tests.integrations.fbgemm.support import (
    SAME_WIDTH,
    TABLES,
    assert_equal,
    batch,
    default_route,
    dense,
    filled,
    specs,
    split,
    state_of,
    trained,
)


@pytest.mark.parametrize("precision", ["FP32", "BF16", "NFP8"])
def test_it_starts_at_zero_until_filled(precision, device):
    generator = torch.get_rng_state()
    module = SplitTableBatchedEmbeddingBagsCodegen(
        specs([*TABLES, (0, 3)], device), weights_precision=SparseType[precision], optimizer=EmbOptimType.ADAM
    )
    assert torch.equal(torch.get_rng_state(), generator)
    assert not any(tensor.any() for tensor in state_of(module))
    module.init_embedding_weights_uniform(1.0, 2.0)
    for table in state_of(module)[:3]:
        assert 1.0 <= table.min() < 1.3 < 1.7 < table.max() <= 2.0


@pytest.mark.parametrize(
    ("optimizer", "shapes"),
    [
        ("EXACT_ADAGRAD", {"sum": (5, 4)}),
        ("EXACT_ROWWISE_ADAGRAD", {"sum": (5,)}),
        ("ADAM", {"exp_avg": (5, 4), "exp_avg_sq": (5, 4)}),
        ("PARTIAL_ROWWISE_LAMB", {"exp_avg": (5, 4), "exp_avg_sq": (5,)}),
    ],
)
def test_optimizer_state_is_a_view_of_the_flat_storage(optimizer, shapes):
    module = split(optimizer=optimizer)
    state = module.get_optimizer_state()[1]
    assert {name: tensor.shape for name, tensor in state.items()} == shapes
    for number, tensor in enumerate(state.values(), start=1):
        tensor.fill_(number)
        flat, starts = (getattr(module, f"momentum{number}_{name}") for name in ("host", "physical_offsets"))
        assert flat.sum() == flat[starts[1] : starts[2]].sum() == number * tensor.numel()


def test_optimizers_without_named_state():
    assert split().get_optimizer_state() == split().split_optimizer_states() == []
    with pytest.raises(NotImplementedError, match="use split_optimizer_states"):
        split(optimizer="LARS_SGD").get_optimizer_state()


@pytest.mark.parametrize(
    ("method", "args"),
    [
        ("get_optimizer_state", ()),
        ("split_optimizer_states", ()),
        ("set_learning_rate", (0.1,)),
        ("set_optimizer_step", (1,)),
        ("update_hyper_parameters", ({},)),
        ("reset_embedding_weight_momentum", (None,) * 4),
    ],
)
def test_optimizer_methods_need_an_optimizer(method, args):
    with pytest.raises(NotImplementedError, match=f"{method} needs a fused optimizer"):
        getattr(split(tables=SAME_WIDTH, optimizer="NONE"), method)(*args)


def test_changed_settings_train_as_if_given_at_the_start(device):
    settings = {"eps": 0.1, "beta1": 0.5, "beta2": 0.6, "weight_decay": 0.3}
    changed, given = split(device, optimizer="ADAM"), split(device, optimizer="ADAM", learning_rate=0.25, **settings)
    changed.update_hyper_parameters(settings | {"lr": 0.25})
    for bad, error in [({"eta": 1.0}, NotImplementedError), ({"beta1": 2.0}, ValueError), ({"lr": -1.0}, ValueError)]:
        with pytest.raises(error):
            changed.update_hyper_parameters({"lr": 9.0, "eps": 9.0} | bad)
    assert (changed.optimizer_args, changed.get_learning_rate()) == (given.optimizer_args, 0.25)
    with default_route(device):
        assert_equal(state_of(trained(changed, device)), state_of(trained(given, device)))


def test_the_learning_rate_may_be_a_tensor(device):
    module = split(device)
    module.set_learning_rate(torch.tensor(0.375, device=device))
    assert module.get_learning_rate() == 0.375
    with default_route(device):
        assert_equal(state_of(trained(module, device)), state_of(trained(split(device, learning_rate=0.375), device)))


def test_iter_counts_updates_and_setting_it_reaches_them(device):
    module = SplitTableBatchedEmbeddingBagsCodegen(
        specs([(1, 1)], device), optimizer=EmbOptimType.ADAM, learning_rate=1.0, beta1=0.5, beta2=0.0, eps=0.0
    )
    inputs = torch.tensor([0], device=device), torch.tensor([0, 1], device=device)
    module.set_optimizer_step(2)
    with default_route(device):
        with torch.no_grad():
            module(*inputs)
        module(*inputs).sum().backward()
    assert module.iter.tolist() == [3]
    assert module.split_embedding_weights()[0].item() == pytest.approx(-0.5 / (1 - 0.5**3))
    with pytest.raises(ValueError, match="negative"):
        module.set_optimizer_step(-1)


def test_without_a_cache_its_methods_do_nothing(device):
    module = trained(split(device), device)
    before = state_of(module)
    module.flush()
    module.reset_cache_states()
    module.prefetch(*batch(device))
    assert_equal(state_of(module), before)
    assert module.lxu_cache_weights.numel() == 0


def test_the_flat_storage_can_be_replaced(device):
    module = SplitTableBatchedEmbeddingBagsCodegen(specs(TABLES, "cuda"), [0, 0, 1, 1, 2, 2], device=device)
    trained(module, device)
    module.weights_dev = replacement = torch.cat([table.flatten() for table in state_of(split())]).to(device)
    with default_route(device):
        want = state_of(trained(split(device), device))
        trained(module, device)
    assert_equal(list(replacement.cpu().tensor_split(module.weights_physical_offsets[1:])), [t.flatten() for t in want])
    assert module.weights_host.numel() == module.weights_uvm.numel() == 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_trains_alike_and_apart(duplicate, device):
    module = trained(split(device, optimizer="ADAM", weights_precision="BF16"), device)
    twin = duplicate(module)
    before = state_of(module)
    with default_route(device):
        trained(twin, device)
        assert_equal(state_of(module), before)
        assert_equal(dict(twin.state_dict()), dict(trained(module, device).state_dict()))


def test_a_meta_module_becomes_a_real_one(device):
    module = SplitTableBatchedEmbeddingBagsCodegen(
        specs(TABLES, device), [0, 0, 1, 1, 2, 2], optimizer=EmbOptimType.ADAM, device="meta"
    )
    module.set_learning_rate(0.25)
    assert all(tensor.is_meta for tensor in module.state_dict().values())
    assert (module.get_learning_rate(), module.get_optimizer_state()[2]["exp_avg"].shape) == (0.25, (7, 12))
    assert module(*batch("meta")).shape == (4, 48)
    module.to_empty(device=device).reset_parameters()
    twin = split(device, optimizer="ADAM", learning_rate=0.25)
    with default_route(device):
        assert_equal(dict(trained(filled(module, 0), device).state_dict()), dict(trained(twin, device).state_dict()))


def test_dense_trains_under_a_torch_optimizer(device):
    module = dense(device)
    before = module.weights.detach().clone()
    with default_route(device):
        trained(module, device)
    torch.optim.SGD(module.parameters(), lr=0.5).step()
    assert module.weights.grad.any()
    assert_equal(module.weights.detach(), before - 0.5 * module.weights.grad)
    assert module.weights_physical_offsets == [0, 88, 108, 192]
