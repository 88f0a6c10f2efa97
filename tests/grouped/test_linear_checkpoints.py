"""A `GroupedLinear`'s state dict, which is TransformerEngine's."""

from pathlib import Path

import pytest
import torch

import halfwide as hw
from tests.support.grouped_linear import assert_exact, make, stack

SAMPLE = Path(__file__).parent.parent / "data" / "grouped-linear-v1.pt"
SHAPE = 2, 4, 3
WEIGHT, BIAS = torch.arange(24).view(2, 3, 4), -torch.arange(6).view(2, 3)


def in_a_model(**arguments):
    return torch.nn.ModuleDict({"fc": make(shape=SHAPE, **arguments)})


def saved(layout):
    return torch.load(SAMPLE)[layout]


@pytest.mark.parametrize("layout", ["separate", "stacked"])
@pytest.mark.parametrize("single_weight", [False, True])
@pytest.mark.parametrize("single_bias", [False, True])
@pytest.mark.parametrize("assign", [False, True])
def test_version_1_loads_into_every_layout(layout, single_weight, single_bias, assign):
    state, arguments = saved(layout), {"single_grouped_weight": single_weight, "single_grouped_bias": single_bias}
    model = in_a_model(device="meta" if assign else "cpu", **arguments)
    model.load_state_dict(state, assign=assign)
    assert_exact(stack(model.fc, "weight"), WEIGHT)
    assert_exact(stack(model.fc, "bias"), BIAS)
    assert list(state) == list(saved(layout))
    assert (model.fc.weight if single_weight else model.fc.weight1).tensor_model_parallel


@pytest.mark.parametrize("layout", ["separate", "stacked"])
def test_what_is_saved_today_is_version_1(layout):
    model = in_a_model(stacked=layout == "stacked")
    model.load_state_dict(saved(layout))
    state = model.state_dict()
    assert list(state) == list(saved(layout))
    assert state._metadata["fc"]["version"] == 1
    torch.testing.assert_close(state, saved(layout), rtol=0, atol=0)


def test_the_keys_are_transformer_engines():
    assert list(saved("separate")) == ["fc.weight0", "fc.bias0", "fc.weight1", "fc.bias1", "fc._extra_state"]
    assert list(saved("stacked")) == ["fc.weight", "fc.bias", "fc._extra_state"]
    state = hw.nn.GroupedLinear(*SHAPE, bias=False).state_dict()
    assert list(state) == ["weight0", "weight1", "_extra_state"]
    assert (state["_extra_state"].dtype, state["_extra_state"].shape) == (torch.uint8, (0,))


@pytest.mark.parametrize(
    "extra",
    [{}, {"_extra_state": None}, {"_extra_state": torch.ones(9).byte(), "_extra_state1": torch.ones(9).byte()}],
)
def test_extra_state_is_never_needed_or_opened(extra):
    layer = make(shape=SHAPE)
    layer.load_state_dict({"weight": WEIGHT, "bias": BIAS[:, None], **extra})
    assert_exact(stack(layer, "bias"), BIAS)


@pytest.mark.parametrize(
    ("edit", "version", "message"),
    [
        ({}, 2, "format version 2"),
        ({"fc.bias": torch.zeros(3, 3)}, 1, r"bias has shape \(3, 3\), and this module takes \(2, 3\)"),
        ({"fc.bias1": 0.0}, 1, "bias1 is a float"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(edit, version, message):
    model, state = in_a_model(), saved("stacked")
    state.update(edit)
    state._metadata["fc"]["version"] = version
    before = stack(model.fc, "weight")
    with pytest.raises(RuntimeError, match=f"nothing was loaded into fc: .*{message}"):
        model.load_state_dict(state)
    assert_exact(stack(model.fc, "weight"), before)


@pytest.mark.parametrize("stacked", [False, True])
def test_too_few_or_too_many_experts_are_named(stacked):
    state, model = saved("separate"), in_a_model(stacked=stacked)
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"fc\.weight2"'):
        model.load_state_dict(state | {"fc.weight2": WEIGHT[0]})
    del state["fc.weight1"]
    with pytest.raises(RuntimeError, match=r'Missing key.*"fc\.weight'):
        model.load_state_dict(state)
