"""Saving, loading, moving and casting modules that have tables in host memory."""

import copy
import itertools
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import halfwide as hw
from halfwide.testing.embedding import cases
from halfwide.testing.embedding.cases import BagCase
from tests.support.bags import changed, state_bits, train_on_ones, train_steps
from tests.support.cache_machine import contents, pickled, same_bits, saved_tables
from tests.support.cache_model import lines_of

DATA = Path(__file__).parent.parent / "data"
MIXED = "cached", "device", "host"
PLACEMENTS = "device", "host", "cached", MIXED, ("device", "cached", "device")
# Its first moment is split like the weights, and its second stays whole.
CASE = BagCase(((90, 8), (9, 4), (70, 8)), "rowwise_adam", length=6, dtype=torch.float16, locations=MIXED)


def trained(device, case=CASE, seed=0):
    """Its cache has dirty lines."""
    bags = cases.make_bags(case, device, seed)
    train_steps(bags, case, range(seed, seed + 2))
    return bags


def assert_same_future(bags, twin, case=CASE):
    outputs = [train_steps(module, case, range(5, 7)) for module in (bags, twin)]
    assert same_bits([outputs[0], *contents(bags)], [outputs[1], *contents(twin)])


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(("source", "target"), list(itertools.product(PLACEMENTS, repeat=2)), ids=str)
def test_any_placement_loads_into_any_other(source, target, assign):
    saved, bags = trained("cpu", replace(CASE, locations=source)), trained("cpu", replace(CASE, locations=target), 9)
    own_format = bags.format.clone()
    bags.load_state_dict(copy.deepcopy(saved.state_dict()), assign=assign)
    assert torch.equal(bags.format, own_format)
    assert_same_future(bags, trained("cpu", CASE.on_device))


@pytest.mark.gpu
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(("source", "target"), [(MIXED, "device"), ("device", MIXED), (MIXED, MIXED)], ids=str)
def test_placements_on_a_gpu(source, target, assign):
    saved, bags = trained("cuda", replace(CASE, locations=source)), trained("cuda", replace(CASE, locations=target), 9)
    bags.load_state_dict(copy.deepcopy(saved.state_dict()), assign=assign)
    assert_same_future(bags, trained("cuda", CASE.on_device))


def test_a_checkpoint_from_64_ways_resumes_on_32():
    with hw.options(target="gfx942", route="torch"):
        wide = trained("cpu")
    narrow = trained("cpu", seed=9)
    narrow.load_state_dict(wide.state_dict())
    assert (wide.cache_shape, narrow.cache_shape) == ((1, 64), (1, 32))
    assert lines_of(narrow) == [{}]
    assert_same_future(narrow, wide)


def test_the_state_dict_is_laid_out_as_the_manual_says(device):
    bags, twin = trained(device), trained(device, CASE.on_device)
    state, plain = bags.state_dict(), twin.state_dict()
    assert state.keys() - plain.keys() == {"host_weights", "host_first_moment"}
    assert state["format"].tolist() == [2, plain["format"][1], 90, 8, 1, 9, 4, 0, 70, 8, 1]
    assert plain["format"][0] == 1
    for name in ("weights", "first_moment"):
        assert state[f"host_{name}"].is_cpu
        assert same_bits(saved_tables(state, name), saved_tables(plain, name))
    assert torch.equal(state["second_moment"], plain["second_moment"])


def test_a_module_can_load_its_own_state_dict(device):
    bags = trained(device)
    bags.load_state_dict(bags.state_dict())
    assert_same_future(bags, trained(device, CASE.on_device))


def test_a_load_that_brings_no_weights_loses_no_update(device):
    bags = trained(device)
    missing, _ = bags.load_state_dict({}, strict=False)
    assert "host_weights" in missing
    assert_same_future(bags, trained(device, CASE.on_device))


def test_weights_alone_load_across_placements_and_optimizers():
    saved, bags = trained("cpu"), cases.make_bags(replace(CASE, optimizer="sgd", locations="cached"), "cpu")
    bags.load_state_dict(saved.state_dict(), strict=False)
    assert same_bits(bags.table_weights(), saved.table_weights())


def make_for_sample(**arguments):
    return hw.nn.EmbeddingBags([(5, 4), (3, 6)], hw.optim.Adam(0.25, rowwise=True), dtype=torch.float16, **arguments)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("locations", ["device", "cached", ("cached", "device"), ("device", "host")], ids=str)
@pytest.mark.parametrize("version", [1, 2])
def test_the_saved_samples_resume_with_the_same_rounding(version, locations, assign):
    sample = torch.load(DATA / f"bags-v{version}.pt")
    assert sample["saved"]["format"][0] == version
    bags = make_for_sample(locations=locations, seed=99, device="meta" if assign else "cpu")
    bags.load_state_dict(sample["saved"], assign=assign)
    train_on_ones(bags, [0, 4, 4, 2], [0, 3, 4])
    assert same_bits(bags.table_weights(), saved_tables(sample["a step later"]))
    moments = [first for first, _ in bags.table_states()]
    torch.testing.assert_close(moments, saved_tables(sample["a step later"], "first_moment"))
    torch.testing.assert_close(bags.second_moment, sample["a step later"]["second_moment"])


def _with_version(state, number):
    return state | {"format": torch.cat([torch.tensor([number]), state["format"][1:]])}


@pytest.mark.parametrize("locations", [MIXED, "cached"], ids=str)
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: _with_version(state, 3), "format version 3"),
        (lambda state: _with_version(state, 1), "holds tables of"),
        (lambda state: state | {"format": state["format"][:-1]}, "tables|format"),
        (lambda state: state | {"host_weights": state["host_weights"][:-8]}, "host_weights has shape"),
        (lambda state: state | {"host_first_moment": torch.zeros(3)}, "host_first_moment has shape"),
        (lambda state: state | {"host_weights": [1.0]}, "host_weights is a list"),
        (lambda state: state | {"second_moment": torch.zeros(3)}, "second_moment has shape"),
        (lambda _: trained("cpu", replace(CASE, optimizer="rowwise_lamb", locations="host")).state_dict(), "optimizer"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(spoil, message, locations):
    bags = trained("cpu", replace(CASE, locations=locations))
    with pytest.raises(RuntimeError, match=f"nothing was loaded into .*({message})"):
        bags.load_state_dict(spoil(trained("cpu", seed=9).state_dict()))
    assert_same_future(bags, trained("cpu", CASE.on_device))


def test_without_a_format_the_layout_must_be_the_module_s_own():
    def formless(bags):
        return {name: tensor for name, tensor in bags.state_dict().items() if name != "format"}

    bags = trained("cpu", seed=9)
    before = state_bits(bags)
    with pytest.raises(RuntimeError, match="nothing was loaded"):
        bags.load_state_dict(formless(trained("cpu", CASE.on_device)), strict=False)
    assert not changed(before, state_bits(bags))
    bags.load_state_dict(formless(trained("cpu")), strict=False)
    assert_same_future(bags, trained("cpu", CASE.on_device))


@pytest.mark.parametrize("cast", ["float", "bfloat16", "half"])
def test_casting_keeps_unflushed_updates_and_fp32_moments(cast):
    bags, twin = (getattr(trained("cpu", case), cast)() for case in (CASE, CASE.on_device))
    assert (bags.host_weights.dtype, bags.host_first_moment.dtype) == (twin.weights.dtype, torch.float32)
    assert_same_future(bags, twin)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled], ids=["deepcopy", "pickle"])
def test_a_copy_has_every_update_and_shares_nothing(duplicate, device):
    bags = trained(device)
    other = duplicate(bags)
    assert (other.locations, lines_of(other)) == (MIXED, [{}])
    for module in (other, bags):
        assert_same_future(module, trained(device, CASE.on_device))


def test_moving_takes_the_ways_of_the_new_place(device):
    with hw.options(target="gfx1100"):
        bags = hw.nn.EmbeddingBags([(640, 8)], locations="cached", device="meta")
    assert bags.cache_shape == (4, 32)
    with hw.options(target="gfx942"):
        bags.to_empty(device=device)
    assert bags.cache_shape == (2, 64)


@pytest.mark.gpu
def test_a_trip_to_the_cpu_and_back_loses_nothing():
    bags, twin = (trained("cuda", case).cpu() for case in (CASE, CASE.on_device))
    assert bags.host_weights.is_cpu
    assert_same_future(bags, twin)
    for module in (bags, twin):
        train_steps(module, CASE, [8])
    assert_same_future(bags.cuda(), twin.cuda())


def test_reset_parameters_reaches_host_tables_and_drops_the_lines(device):
    bags = trained(device)
    before = contents(bags)
    train_steps(bags, CASE, [3])
    bags.reset_parameters()
    assert lines_of(bags) == [{}]
    for table, old in zip(bags.table_weights(), before, strict=False):
        assert (table != old).float().mean() > 0.9
        assert 0.6 < table.float().std() < 1.4
    assert not any(moment.any() for moments in bags.table_states() for moment in moments)
