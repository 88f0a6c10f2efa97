"""Sharded checkpoints, written and read by Megatron's `dist_checkpointing` on two ranks."""

import functools

import pytest
import torch
import torch.distributed as dist

from tests.integrations.megatron.moe import load, local_parts, make_config, make_layer, whole_weights

pytestmark = pytest.mark.megatron


def layer_and_shards(settings, metadata):
    """`ours=False` gives Megatron's own experts, one plain MLP each."""
    settings = dict(settings)
    ours = settings.pop("ours", True)
    layer = make_layer(make_config(gradient_accumulation_fusion=False, **settings), ours)
    # The offset is that of a block's only layer, which puts an axis before the experts'.
    return layer, lambda: layer.sharded_state_dict("mlp.", ((0, 0, 1),), dict(metadata))


def move(source, target, folder, metadata=()):
    from megatron.core import dist_checkpointing

    layer, shards = layer_and_shards(source, metadata)
    whole = whole_weights(layer.config)
    load(layer, whole)
    dist_checkpointing.save(shards(), str(folder))

    layer, shards = layer_and_shards(target, metadata)
    loaded = dist_checkpointing.load(shards(), str(folder), strict="raise_all")
    torch.nn.ModuleDict({"mlp": layer}).load_state_dict(loaded)
    for parameter, want in local_parts(layer, whole):
        assert torch.equal(parameter.double(), want)


def shards_are_the_parameters(folder):
    """Megatron's optimizers find each parameter's shard by identity."""
    layer, shards = layer_and_shards({"ep": 2, "add_bias_linear": True}, ())
    held = {key: id(shard.data) for key, shard in shards().items()}
    assert all(held[f"mlp.{name}"] == id(parameter) for name, parameter in layer.named_parameters())
    assert {"mlp.experts.linear_fc2._extra_state", "mlp.experts.linear_fc2._extra_state1"} <= held.keys()


def tensor_parallel_ranks_start_differently(folder):
    for linear in make_layer(make_config(etp=2)).experts.children():
        both = [None, None]
        dist.all_gather_object(both, linear.weight0.detach())
        assert not torch.equal(*both)


BIAS = {"add_bias_linear": True}
STACKED = {"moe_single_grouped_weight": True, "moe_single_grouped_bias": True}
MOVES = {
    "from expert to data parallel": ({"ep": 2, **BIAS}, BIAS),
    "from data to expert parallel": (BIAS, {"ep": 2, **BIAS}),
    "from expert to tensor parallel": ({"ep": 2}, {"etp": 2}),
    "from tensor to expert parallel": ({"etp": 2}, {"ep": 2}),
    "from megatron's own experts": ({"ours": False, **BIAS}, {"ep": 2, **BIAS}),
    "to megatron's own experts": ({"ep": 2, **BIAS}, {"ours": False, **BIAS}),
    "from stacked parameters": ({"ep": 2, **BIAS, **STACKED}, BIAS),
    "to stacked parameters": (BIAS, {"ep": 2, **BIAS, **STACKED}),
}
SCENARIOS = {
    **{name: functools.partial(move, *ends) for name, ends in MOVES.items()},
    "with a key for each expert": functools.partial(
        move, {"ep": 2}, {"ours": False, "etp": 2}, metadata={"singleton_local_shards": True}
    ),
    **{
        scenario.__name__: scenario for scenario in (shards_are_the_parameters, tensor_parallel_ranks_start_differently)
    },
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(name, check_megatron):
    check_megatron(name)
