"""Specs, attributes and refusals, in one process."""

import contextlib
import functools
import inspect
import types
import warnings

import pytest
import torch

from halfwide.integrations import megatron as ours
from halfwide.integrations.dependencies import MEGATRON
from halfwide.integrations.megatron.mlp import build_experts
from tests.integrations.megatron.moe import EXPERTS, make_config
from tests.support.dependencies import raises_changed
from tests.support.manual import run_examples

pytestmark = [pytest.mark.megatron, pytest.mark.filterwarnings("ignore:::megatron")]

ALONE = types.SimpleNamespace(ep=None, expt_tp=None, expt_dp=None)
LAYERS = ours.ColumnParallelGroupedLinear, ours.RowParallelGroupedLinear


@pytest.fixture(autouse=True)
def experts(stock_torch):
    pytest.importorskip("megatron", reason="run `make test-megatron`")
    from megatron.core.transformer.moe import experts

    return experts


def build(config, layer=ours.ColumnParallelGroupedLinear, **arguments):
    usual = {"init_method": torch.nn.init.ones_, "bias": True, "skip_bias_add": False, "pg_collection": ALONE}
    return layer(2, 8, 6, config=config, **usual | arguments)


def experts_in(layer_spec):
    return layer_spec.submodules.mlp.keywords["submodules"].experts


def test_the_layers_take_what_megatron_says_it_passes(experts):
    builders = experts.GroupedLinearFc1Builder, experts.GroupedLinearFc2Builder
    for builder, layer in zip(builders, LAYERS, strict=True):
        passed = [*inspect.signature(builder.__call__).parameters][1:]
        taken = [*inspect.signature(layer).parameters][:-1]
        assert passed in (taken, [name for name in taken if name != "num_virtual_experts"])  # new in 0.21


def test_virtual_experts_are_refused():
    assert build(make_config(), num_virtual_experts=0).num_gemms == 2
    with pytest.raises(ValueError, match="can't run with moe_virtual_expert_load_balance"):
        build(make_config(), num_virtual_experts=2)


def test_a_blocks_spec_is_copied_with_its_moe_layers_changed(experts):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

    config = make_config(num_layers=2, moe_layer_freq=[0, 1])
    block = get_gpt_decoder_block_spec(config, use_transformer_engine=False, pp_rank=0)
    dense, sparse = ours.with_experts(block).layer_specs
    assert dense is block.layer_specs[0]
    assert experts_in(block.layer_specs[1]).func is experts.SequentialMLP
    assert experts_in(sparse).func is build_experts
    assert experts_in(sparse).keywords["submodules"] == experts.GroupedMLPSubmodules(*LAYERS)
    with pytest.raises(ValueError, match="holds no MoESubmodules"):
        ours.with_experts(dense)


def test_a_specs_own_activation_is_kept(experts):
    from megatron.core.transformer.moe.moe_layer import MoESubmodules

    theirs = functools.partial(experts.TEGroupedMLP, submodules=experts.GroupedMLPSubmodules(None, None, torch.nn.GELU))
    assert ours.with_experts(MoESubmodules(theirs)).experts.keywords["submodules"].activation_func is torch.nn.GELU


def test_the_manuals_example_builds_a_spec():
    names = run_examples("docs/megatron.md")
    assert experts_in(names["layer_spec"]).keywords["submodules"].linear_fc1 is ours.ColumnParallelGroupedLinear


@pytest.mark.parametrize(("ep", "etp", "allreduce"), [(1, 1, True), (2, 1, False), (1, 2, False)])
def test_parameters_say_how_they_are_reduced_and_divided(ep, etp, allreduce):
    column, row = (build(make_config(ep, etp), layer) for layer in LAYERS)
    assert {parameter.allreduce for parameter in (*column.parameters(), *row.parameters())} == {allreduce}
    divided = [(p.tensor_model_parallel, p.partition_dim) for p in (column.weight1, column.bias1, row.weight1)]
    assert divided == [(True, 0), (True, 0), (True, 1)]
    assert not getattr(row.bias1, "tensor_model_parallel", False)


def test_experts_beside_dense_weights_under_gtp_are_reduced_over_their_own_group():
    config = make_config()
    config.gtp_weight_remat_size = 2
    assert build(config).weight0.allreduce is False


def test_initialisation_follows_the_config():
    assert build(make_config()).weight0.eq(1).all()
    build(make_config(perform_initialization=False), init_method=pytest.fail)
    layer = build(make_config(EXPERTS, use_cpu_initialization=False, init_model_with_meta_device=True))
    assert layer.weight0.is_meta
    layer.to_empty(device="cpu").reset_parameters()
    assert layer.weight0.eq(1).all()
    assert layer.weight0.allreduce is False


def test_weights_off_the_cpu_are_initialised_under_the_experts_random_state(monkeypatch):
    from megatron.core.tensor_parallel import random

    forks = []
    tracker = random.get_cuda_rng_tracker()
    monkeypatch.setattr(tracker, "is_initialized", lambda: True)
    monkeypatch.setattr(tracker, "fork", lambda name: contextlib.nullcontext(forks.append(name)))
    build(make_config())
    build(make_config(use_cpu_initialization=False))
    assert forks == [random.get_expert_parallel_rng_tracker_name()] * 2


@pytest.mark.parametrize(
    "setting",
    [{"fp8": "e4m3"}, {"fp4": "e2m1"}, {"use_transformer_engine_op_fuser": True}, {"expert_gtp_weight_remat_size": 2}],
    ids=str,
)
def test_what_only_transformer_engine_does_is_refused(setting):
    config = make_config()
    assert setting.keys() <= vars(config).keys()
    vars(config).update(setting)
    with pytest.raises(ValueError, match=f"can't run with {next(iter(setting))}"):
        build(config)


def test_a_changed_megatron_is_named_with_what_changed(experts, monkeypatch):
    with raises_changed(MEGATRON, "an expert layer is also given stride"):
        build(make_config(), stride=2)
    with raises_changed(MEGATRON, "forward is also given scales"):
        build(make_config())(torch.ones(2, 8), [1, 1], scales=None)
    renamed = types.SimpleNamespace(**vars(make_config()))
    del renamed.gradient_accumulation_fusion
    with raises_changed(MEGATRON, "has no gradient_accumulation_fusion"):
        build(renamed)
    monkeypatch.setattr(experts, "GroupedMLPSubmodules", lambda up, down: None)
    with raises_changed(MEGATRON, "takes no linear_fc1"):
        ours.experts_spec()
    monkeypatch.delattr(experts, "TEGroupedMLP")
    with raises_changed(MEGATRON, r"there is no megatron\.core\.transformer\.moe\.experts\.TEGroup"):
        ours.experts_spec()


def test_a_megatron_without_an_attribute_or_a_hook_of_the_layers_is_an_error(experts, monkeypatch):
    from megatron.core.tensor_parallel import layers

    monkeypatch.delitem(layers._MODEL_PARALLEL_ATTRIBUTE_DEFAULTS, "partition_dim")
    with raises_changed(MEGATRON, "parameters have no attribute partition_dim"):
        build(make_config())
    monkeypatch.delattr(experts.TEGroupedMLP, "backward_dw")
    with raises_changed(MEGATRON, "TEGroupedMLP has no backward_dw"):
        build(make_config())


def test_only_an_untried_megatron_gets_a_warning(monkeypatch):
    config = make_config()
    with warnings.catch_warnings(action="error"):
        build(config)
    monkeypatch.setattr("megatron.core.__version__", "99.0.0")
    with pytest.warns(UserWarning, match=r"still reads allreduce.*found 99\.0\.0"):
        build(config)
