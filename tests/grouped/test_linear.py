"""`GroupedLinear` as a layer: its constructor, its forward pass, and its ordinary gradients."""

import contextlib
import copy
import inspect
import pickle

import pytest
import torch

import halfwide as hw
from tests.support.checks import runs_on
from tests.support.experts import sizes_for
from tests.support.grouped_linear import (
    IN,
    OUT,
    SIZES,
    TOKENS,
    Batch,
    assert_exact,
    assert_step,
    check_step,
    integers,
    make,
    parameters,
    stack,
)
from tests.support.vendor import stand_in_vendor

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
FUSION = pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
LAYOUTS = pytest.mark.parametrize("stacked", [False, True], ids=["separate", "stacked"])


@HALVES
@FUSION
@LAYOUTS
def test_a_step_on_each_route(expert_runner, dtype, fused, stacked):
    layer = make(expert_runner.device, dtype, fused, stacked)
    check_step(layer, expert_runner.route, sizes_for(expert_runner, SIZES))


@HALVES
@FUSION
def test_a_step_on_the_default_route(device, dtype, fused):
    with hw.options(strict=True):
        check_step(make(device, dtype, fused, bias=False), "torch" if device == "cpu" else "triton")


@FUSION
@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_full_precision_layer_is_left_to_torch(device, dtype, fused, stacked):
    batch = Batch(make(device, dtype, fused, stacked))
    with hw.trace() as calls:
        assert_step(batch, batch.run(torch.tensor(SIZES, device=device)))
    assert not calls


@FUSION
@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast(device, dtype, fused, stacked):
    batch = Batch(make(device, dtype, fused, stacked), dtype=torch.float32)
    with runs_on("torch" if device == "cpu" else "triton"), torch.autocast(device, torch.float16):
        out = batch.run()
    assert out.dtype == (torch.float16 if dtype == torch.float32 else dtype)
    assert_step(batch, out)


@FUSION
@pytest.mark.parametrize("shape", [(2, 17), (17, 1, 2)])
def test_rows_may_have_several_dimensions(shape, fused):
    batch = Batch(make(fused=fused))
    out = batch.layer(batch.x.view(*shape, IN), SIZES)
    assert out.shape == (*shape, OUT)
    out.backward(batch.upstream.view_as(out))
    assert_step(batch, out.flatten(0, -2))


@FUSION
def test_an_empty_batch(expert_device, fused):
    batch = Batch(make(expert_device, fused=fused), [0] * 4, tokens=0)
    assert_step(batch, batch.run())


@FUSION
def test_a_list_of_sizes_may_change_after_the_forward_pass(fused):
    batch, sizes = Batch(make(fused=fused)), list(SIZES)
    out = batch.layer(batch.x, sizes)
    sizes.reverse()
    out.backward(batch.upstream)
    assert_step(batch, out)


@FUSION
def test_the_callers_buffers_are_used_and_can_be_used_again(expert_device, fused):
    out, dgrad = (torch.empty(TOKENS, n, dtype=torch.bfloat16, device=expert_device) for n in (OUT, IN))
    for _ in range(2):
        batch = Batch(make(expert_device, fused=fused))
        result = batch.run(out=out, dgrad_out=dgrad)
        assert_step(batch, result)
        assert (result.data_ptr(), batch.x.grad.data_ptr()) == (out.data_ptr(), dgrad.data_ptr())
    with torch.no_grad():
        assert_exact(batch.layer(batch.x, SIZES, out=out.zero_()), batch.answers().out)
    assert_exact(out, batch.answers().out)


@LAYOUTS
def test_a_returned_bias_is_not_added(stacked):
    layer = make(stacked=stacked, return_bias=True)
    batch = Batch(layer)
    out, bias = layer(batch.x, SIZES)
    assert_exact(out, batch.answers().out)
    assert list(map(id, [bias] if stacked else bias)) == list(map(id, parameters(layer, "bias")))
    with torch.autocast("cpu", torch.bfloat16):
        assert layer.float()(batch.x, SIZES)[1][0].dtype == torch.bfloat16


def test_without_a_bias_the_returned_ones_are_empty():
    layer = make(bias=False, return_bias=True)
    assert [bias.numel() for bias in layer(integers(TOKENS, IN), SIZES)[1]] == [0] * 4
    assert [name for name, _ in layer.named_parameters()] == ["weight0", "weight1", "weight2", "weight3"]


@pytest.mark.parametrize("arguments", [{}, {"fused": True}, {"fused": True, "delay_wgrad_compute": True}], ids=str)
def test_the_forward_passes_options_govern_the_rest(arguments):
    batch = Batch(make(**arguments))
    with stand_in_vendor(), runs_on("blas") as calls:
        with hw.options(route="blas", target="gfx942"):
            out = batch.layer(batch.x, SIZES)
        with hw.options(route="torch"):
            out.backward(batch.upstream)
            batch.layer.backward_dw()
    assert len(calls) == 4
    assert_step(batch, out)


def test_a_parametrized_weight_is_followed():
    class Negated(torch.nn.Module):
        def forward(self, weight):
            return -weight

    layer, x = make(bias=False), integers(TOKENS, IN)
    before = layer(x, SIZES)
    torch.nn.utils.parametrize.register_parametrization(layer, "weight0", Negated())
    assert_exact(layer(x, SIZES), torch.cat([-before[:5], before[5:]]).detach())


def test_the_arguments_are_in_transformer_engines_order():
    assert " ".join(inspect.signature(hw.nn.GroupedLinear).parameters) == (
        "num_gemms in_features out_features sequence_parallel fuse_wgrad_accumulation tp_group tp_size "
        "get_rng_state_tracker rng_tracker_name init_method bias return_bias params_dtype parallel_mode device "
        "ub_overlap_rs ub_overlap_ag ub_name delay_wgrad_compute save_original_input single_grouped_weight "
        "single_grouped_bias name use_grouped_tensor"
    )


def test_the_defaults():
    layer = hw.nn.GroupedLinear(2, 100, 200)
    assert [name for name, _ in layer.named_parameters()] == ["weight0", "bias0", "weight1", "bias1"]
    assert (layer.weight1.shape, layer.weight1.dtype) == ((200, 100), torch.float32)
    assert layer.weight1.is_cuda == torch.cuda.is_available()
    assert stack(layer, "weight").std().item() == pytest.approx(0.023, rel=0.02)
    assert not stack(layer, "bias").any()


@pytest.mark.parametrize(("mode", "shape", "dim"), [(None, (8, 6), 0), ("column", (4, 6), 0), ("row", (8, 3), 1)])
def test_tensor_parallelism_divides_one_side(mode, shape, dim):
    weight = hw.nn.GroupedLinear(2, 6, 8, tp_size=2, bias=False, parallel_mode=mode).weight1
    assert weight.shape == shape
    assert (weight.tensor_model_parallel, weight.partition_dim, weight.partition_stride) == (True, dim, 1)


@LAYOUTS
@pytest.mark.parametrize("name", [None, "experts"])
def test_each_weight_is_initialised_under_the_tracker(name, stacked):
    events = []

    class Tracker:
        @contextlib.contextmanager
        def fork(self, name="default"):
            events.append(name)
            yield
            events.append("done")

    def init(weight):
        events.append(weight.shape)
        weight.fill_(len(events))

    arguments = {"get_rng_state_tracker": Tracker, "rng_tracker_name": name, "single_grouped_weight": stacked}
    layer = hw.nn.GroupedLinear(2, 3, 4, init_method=init, **arguments)
    assert events == [name or "default", (4, 3), "done"] * 2
    assert stack(layer, "weight")[:, 0, 0].tolist() == [2, 5]


@LAYOUTS
@pytest.mark.parametrize("to_empty", [False, True])
def test_a_layer_made_on_the_meta_device_is_initialised_later(to_empty, stacked):
    arguments = {"init_method": torch.nn.init.ones_, "delay_wgrad_compute": True, "single_grouped_weight": stacked}
    with torch.device("meta"):
        layer = hw.nn.GroupedLinear(2, 3, 4, **arguments)
    assert all(parameter.is_meta for parameter in layer.parameters())
    (layer.to_empty(device="cpu") if to_empty else layer).reset_parameters()
    assert stack(layer, "weight").eq(1).all()
    assert not stack(layer, "bias").any()
    assert all(parameter.requires_grad and parameter.skip_backward_post_hook for parameter in layer.parameters())


@pytest.mark.usefixtures("stock_torch")
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_works_and_keeps_megatrons_attributes(duplicate):
    layer = duplicate(make(delay_wgrad_compute=True, parallel_mode="row"))
    assert (layer.weight0.partition_dim, layer.weight0.skip_backward_post_hook) == (1, True)
    batch = Batch(layer)
    out = batch.run()
    layer.backward_dw()
    assert_step(batch, out)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"num_gemms": 0}, ValueError, "num_gemms must be at least 1"),
        ({"num_gemms": 4097}, ValueError, "at most 4096"),
        ({"in_features": 2.0}, TypeError, "in_features must be an integer"),
        ({"params_dtype": torch.int8}, TypeError, "params_dtype must be"),
        ({"parallel_mode": "rows"}, ValueError, "parallel_mode must be"),
        ({"ub_overlap_ag": True}, ValueError, "no communication"),
        ({"tp_size": 2}, ValueError, "bias must be False"),
        ({"tp_size": 4, "bias": False, "parallel_mode": "row"}, ValueError, "in_features must be a multiple"),
    ],
)
def test_a_bad_constructor_argument(arguments, error, message):
    with pytest.raises(error, match=message):
        hw.nn.GroupedLinear(**{"num_gemms": 2, "in_features": 6, "out_features": 8} | arguments)


@FUSION
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        ({"inp": [1.0]}, TypeError, "inp must be a tensor"),
        ({"inp": torch.ones(TOKENS // 2, 2 * IN)}, ValueError, rf"inp must have shape \[..., {IN}\]"),
        ({"inp": torch.ones(TOKENS, IN).half()}, TypeError, "inp is torch.float16, but the weights"),
        ({"m_splits": [5, 5]}, ValueError, "2 counts, but the layer has 4"),
        ({"m_splits": [5, 5, 24, 31]}, ValueError, "counts, not offsets"),
        ({"m_splits": [5, -1, 2, 2]}, ValueError, "must not be negative"),
        ({"m_splits": torch.ones(4)}, TypeError, "int32 or int64"),
        ({"out": torch.ones(TOKENS, IN)}, ValueError, rf"out must be \({TOKENS}, {OUT}\)"),
        ({"dgrad_out": torch.ones(TOKENS, IN).half()}, ValueError, "dgrad_out must be .* got .* torch.float16"),
    ],
)
def test_a_bad_forward_argument(edit, error, message, dtype, fused):
    with pytest.raises(error, match=message):
        make(dtype=dtype, fused=fused)(**{"inp": integers(TOKENS, IN, dtype=dtype), "m_splits": SIZES} | edit)


def test_a_buffer_must_not_require_a_gradient():
    with pytest.raises(ValueError, match=r"pass out\.detach\(\)"):
        make()(integers(TOKENS, IN), SIZES, out=integers(TOKENS, OUT).requires_grad_())
