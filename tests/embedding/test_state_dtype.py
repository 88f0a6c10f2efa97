"""Moments in BF16: their rounding, and keeping their type through casts, copies and checkpoints."""

import copy
import math
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import halfwide as hw
from halfwide.testing.embedding import cases
from halfwide.testing.embedding.cases import BagCase
from halfwide.testing.embedding.verdicts import train
from tests.embedding.conftest import not_interpreted
from tests.support.bags import check_bag_case, check_routes_agree, train_steps
from tests.support.cache_machine import contents, same_bits

FP32, BF16 = torch.float32, torch.bfloat16
MIXED = "cached", "device", "host"
CASE = BagCase(((60, 8), (7, 8), (9, 8)), "adam", 4, 6, state_dtype=BF16, locations=MIXED)
PLACES = pytest.mark.parametrize("locations", ["device", MIXED], ids=["device", "mixed"])


def moments(bags):
    return [moment for table in bags.table_states() for moment in table]


def types(bags):
    (found,) = {tuple(moment.dtype for moment in table) for table in bags.table_states()}
    return found


def trained(case, device):
    bags = cases.make_bags(case, device)
    train_steps(bags, case, range(2))
    return bags


@pytest.mark.parametrize("given", [torch.float16, "bf16", None, (BF16,), (BF16, torch.float64), (BF16,) * 3], ids=str)
def test_another_type_is_refused(given):
    with pytest.raises(TypeError, match="state_dtype must be one of"):
        hw.nn.EmbeddingBags([(4, 4)], hw.optim.Adam(), state_dtype=given)


@pytest.mark.parametrize(("kind", "sizes"), [(hw.nn.EmbeddingBags, [[(4, 4)]]), (hw.nn.Embedding, [4, 4])])
def test_it_needs_a_fused_optimizer(kind, sizes):
    with pytest.raises(ValueError, match="state_dtype needs a fused optimizer"):
        kind(*sizes, optimizer=None, state_dtype=BF16)


@pytest.mark.parametrize(
    ("optimizer", "state_dtype"),
    [("rowwise_adagrad", BF16), ("adam", (BF16, FP32)), ("rowwise_lamb", (FP32, BF16)), ("lars", BF16)],
    ids=str,
)
def test_each_moment_may_be_narrow(optimizer, state_dtype, bag_runner):
    case = BagCase(((9, 36),), optimizer, 3, state_dtype=state_dtype, resumed=True, steps=1)
    check_bag_case(case, bag_runner.device, bag_runner.route)
    wanted = state_dtype if isinstance(state_dtype, tuple) else (state_dtype,)
    assert types(cases.make_bags(case, bag_runner.device)) == wanted


@pytest.mark.parametrize(("optimizer", "width"), [("adam", 36), ("rowwise_adam", 8)])
def test_the_routes_draw_the_same_noise(optimizer, width, kernel_runner):
    case = BagCase(((40, width),), optimizer, length=12, dtype=BF16, state_dtype=BF16, resumed=True)
    check_routes_agree(case, kernel_runner.device)


def test_the_weights_and_each_moment_have_noise_of_their_own(bag_device):
    """One step takes all three from zero to halfway between two BF16 values. The gradient is 1."""
    halfway, rows, width = 0.5 + 2**-9, 16, 256
    optimizer = hw.optim.Adam(lr=halfway, beta1=1 - halfway, beta2=1 - halfway, eps=0)
    arguments = {"pooling": "none", "dtype": BF16, "state_dtype": BF16, "seed": 1, "device": bag_device}
    bags = hw.nn.EmbeddingBags([(rows, width)], optimizer, **arguments)
    bags.weights.zero_()
    bags(torch.arange(rows, device=bag_device), torch.arange(rows + 1, device=bag_device)).sum().backward()
    w, m, v = (tensor.abs() > 0.5 for tensor in (bags.weights, bags.first_moment, bags.second_moment))
    for coins in (w, m, v, w == m, w == v, m == v):
        assert abs(float(coins.double().mean()) - 0.5) < 5 * 0.5 / math.sqrt(rows * width)


@not_interpreted
@pytest.mark.parametrize(
    ("optimizer", "steps", "wanted"),
    [
        (hw.optim.Adagrad(lr=0), 2000, 2000.0),  # rounded to nearest, it stays at 256
        (hw.optim.Adam(lr=0, beta2=0.999, rowwise=True), 2000, 1 - 0.999**2000),  # and this at 0.25
    ],
    ids=["adagrad", "rowwise adam"],
)
def test_a_second_moment_does_not_stall(optimizer, steps, wanted, bag_device):
    rows = 64
    arguments = {"state_dtype": BF16, "stochastic_rounding": False, "bounds": "ignore", "seed": 1}
    bags = hw.nn.EmbeddingBags([(rows, 1)], optimizer, device=bag_device, **arguments)
    loss = bags(torch.arange(rows, device=bag_device), torch.tensor([0, rows], device=bag_device)).sum()
    for _ in range(steps):
        loss.backward(retain_graph=True)
    # Each rounding is unbiased, with a standard deviation of at most half a place.
    place = torch.finfo(BF16).eps * 2 ** math.floor(math.log2(wanted))
    assert abs(float(moments(bags)[-1].double().mean()) - wanted) < 5 * place / 2 * math.sqrt(steps / rows)


def test_where_a_table_lies_changes_no_bit(routed):
    assert same_bits(contents(trained(CASE, routed)), contents(trained(CASE.on_device, routed)))


@PLACES
def test_casts_and_moves_leave_the_moments_as_they_are(locations, device):
    bags = trained(replace(CASE, locations=locations, state_dtype=(BF16, FP32)), device)
    before = [moment.clone() for moment in moments(bags)]
    for change in (bags.half, bags.bfloat16, bags.float, bags.cpu, lambda: bags.to(device, torch.float16)):
        assert types(change()) == (BF16, FP32)
        assert same_bits(moments(bags), before)
    assert types(bags.to("meta").to_empty(device=device)) == (BF16, FP32)
    assert not any(moment.any() for moment in moments(bags))


@PLACES
def test_copies_and_checkpoints_resume_with_the_same_bits(locations, routed):
    case = replace(CASE, locations=locations)
    bags = trained(case, routed)
    loaded = cases.make_bags(case, routed, seed=5)
    loaded.load_state_dict(bags.state_dict())
    modules = bags, loaded, copy.deepcopy(bags), pickle.loads(pickle.dumps(bags))
    for module in modules:
        train_steps(module, case, [2])
        assert types(module) == (BF16, BF16)
        assert same_bits(contents(module), contents(bags))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(("saved_at", "own_at"), [("device", "device"), (MIXED, MIXED), (MIXED, "host")], ids=str)
@pytest.mark.parametrize(("saved_type", "own_type"), [(FP32, BF16), (BF16, FP32)], ids=str)
def test_a_checkpoint_is_converted_to_the_modules_type(saved_type, own_type, saved_at, own_at, assign, device):
    source = trained(replace(CASE, optimizer="rowwise_adam", state_dtype=saved_type, locations=saved_at), device)
    arguments = {"state_dtype": own_type, "locations": own_at, "device": "meta" if assign else device}
    bags = hw.nn.EmbeddingBags(CASE.tables, source.optimizer, **arguments)
    bags.load_state_dict(source.state_dict(), assign=assign)
    assert types(bags) == (own_type, own_type)
    assert same_bits(moments(bags), [moment.to(own_type) for moment in moments(source)])
    assert same_bits(bags.table_weights(), source.table_weights())


def test_a_released_checkpoint_loads_into_narrow_moments():
    saved = torch.load(Path(__file__).parent.parent / "data" / "bags-v1.pt")["saved"]
    bags = hw.nn.EmbeddingBags([(5, 4), (3, 6)], hw.optim.Adam(rowwise=True), dtype=torch.float16, state_dtype=BF16)
    bags.load_state_dict(saved)
    narrowed = {name: saved[name].to(BF16) for name in ("first_moment", "second_moment")}
    torch.testing.assert_close(dict(bags.state_dict()), dict(saved) | narrowed, rtol=0, atol=0)


def test_a_table_optimizer_resumes_from_one_whose_moments_were_wider(routed):
    wide, narrow, plain = (cases.make_bags(replace(CASE, state_dtype=dtype), routed) for dtype in (FP32, BF16, BF16))
    for bags in (wide, plain):
        bags.set_learning_rate(0.125)
    optimizer = hw.optim.TableOptimizer(narrow)
    optimizer.load_state_dict(hw.optim.TableOptimizer(wide).state_dict())
    for bags in (narrow, plain):
        train(bags, cases.make_passes(CASE, routed))
    optimizer.step()
    assert types(narrow) == (BF16, BF16)
    assert same_bits(contents(narrow), contents(plain))


@pytest.mark.parametrize("kind", [hw.nn.Embedding, hw.nn.EmbeddingBag])
def test_the_drop_ins_take_it(kind, routed):
    weight = torch.ones(5, 4, device=routed)
    module = kind.from_pretrained(weight, freeze=False, optimizer=hw.optim.Adagrad(), state_dtype=BF16).half()
    module(torch.tensor([[1], [1], [3]], device=routed)).sum().backward()
    ((moment,),) = copy.deepcopy(module).table_states()
    assert (moment.dtype, moment[:, 0].tolist()) == (BF16, [0, 4, 0, 1, 0])
