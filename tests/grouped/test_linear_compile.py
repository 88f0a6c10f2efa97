"""`GroupedLinear` under `torch.compile`, activation checkpointing and CUDA graphs."""

import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint

import halfwide as hw
from tests.support.checks import no_waiting, runs_on
from tests.support.grouped_linear import (
    SIZES,
    START,
    Batch,
    assert_exact,
    assert_step,
    give_main_grads,
    make,
    parameters,
    stack,
)

pytestmark = pytest.mark.usefixtures("stock_torch")

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
FUSION = pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
LAYOUTS = pytest.mark.parametrize("stacked", [False, True], ids=["separate", "stacked"])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def default_route(device):
    return runs_on("torch" if device == "cpu" else "triton")


@pytest.mark.parametrize(("stacked", "listed"), [(False, False), (False, True), (True, False)])
def test_an_unfused_layer_is_one_graph(device, stacked, listed):
    batch = Batch(make(device, stacked=stacked))
    with default_route(device) as calls:
        out = batch.run(
            SIZES if listed else torch.tensor(SIZES, device=device), torch.compile(batch.layer, fullgraph=True)
        )
    assert len(calls) == 4
    assert_step(batch, out)


@LAYOUTS
@pytest.mark.parametrize("delayed", [False, True])
def test_a_fused_layer_between_compiled_code(device, stacked, delayed):
    layer = make(device, fused=True, stacked=stacked, bias=False, delay_wgrad_compute=delayed)
    compiled = torch.compile(lambda x, sizes: -layer(-x, sizes))
    for sizes in (SIZES, SIZES[::-1]):
        give_main_grads(layer, flag=True)
        batch = Batch(layer, sizes)
        with default_route(device):
            out = batch.run(torch.tensor(sizes, device=device), compiled)
            layer.backward_dw()
        assert_step(batch, out)
        assert all(w.grad_added_to_main_grad and w.grad is not None for w in parameters(layer, "weight"))


def test_a_fused_layer_is_one_graph_without_gradients():
    batch = Batch(make(fused=True))
    with torch.no_grad():
        out = torch.compile(batch.layer, fullgraph=True, backend="aot_eager")(batch.x, SIZES)
    assert_exact(out, batch.answers().out)


@FUSION
@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.stress
def test_new_sizes_stop_causing_compilation(fused, listed):
    layer, counter, counts = make(fused=fused), CompileCounter(), []
    compiled = torch.compile(lambda x, sizes: layer(x, sizes).clone(), backend=counter)
    for step in range(6):
        sizes = [size + step + 2 for size in SIZES]
        batch = Batch(layer, sizes, tokens=sum(sizes) + 2)
        layer.zero_grad()
        give_main_grads(layer)
        assert_step(batch, batch.run(sizes if listed else torch.tensor(sizes), compiled))
        counts.append(counter.frame_count)
    assert 0 < counts[1] == counts[-1]


@pytest.mark.parametrize("arguments", [{}, {"fused": True}, {"fused": True, "delay_wgrad_compute": True}], ids=str)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_adds_the_gradient_once(device, reentrant, arguments):
    batch = Batch(make(device, **arguments))
    with default_route(device) as calls:
        out = batch.run(through=functools.partial(checkpoint, batch.layer, use_reentrant=reentrant))
        batch.layer.backward_dw()
        batch.layer.backward_dw()
    assert sum(call.op == "grouped_wgrad" for call in calls) == 2
    assert_step(batch, out)


def test_saved_tensors_may_come_back_as_copies():
    batch = Batch(make(fused=True))
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
        out = batch.layer(batch.x, SIZES)
    out.backward(batch.upstream)
    assert_step(batch, out)


@pytest.mark.gpu
@HALVES
@FUSION
@LAYOUTS
def test_a_cuda_graph_is_replayed_with_other_sizes(dtype, fused, stacked):
    layer = make("cuda", dtype, fused, stacked)
    buffer, batch, sizes = give_main_grads(layer, flag=True), Batch(layer), torch.tensor(SIZES, device="cuda")
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        batch.run(sizes)
    layer.zero_grad()
    batch.x.grad = None
    with runs_on("triton"), torch.cuda.graph(graph, stream=side):
        out = batch.run(sizes)
    for batch.sizes in (SIZES, [0, 34, 0, 0], [1, 2, 0, 20], [0, 0, 0, 0]):
        sizes.copy_(torch.tensor(batch.sizes))
        buffer.fill_(START)
        graph.replay()
        assert_step(batch, out)


@pytest.mark.gpu
@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("arguments", [{}, {"fused": True}, {"fused": True, "delay_wgrad_compute": True}], ids=str)
@pytest.mark.parametrize("variant", ["separate", "stacked", "one frozen"])
def test_a_step_never_waits_for_the_gpu(variant, arguments, listed):
    layer = make("cuda", stacked=variant == "stacked", **arguments)
    if variant == "one frozen":
        layer.weight2.requires_grad_(False)
    give_main_grads(layer, flag=True)
    batch, sizes = Batch(layer), SIZES if listed else torch.tensor(SIZES, device="cuda")
    batch.run(sizes)
    layer.backward_dw()
    with runs_on("triton"), no_waiting():
        batch.run(sizes)
        layer.backward_dw()


@pytest.mark.gpu
@LAYOUTS
def test_a_fused_step_takes_no_memory_of_the_gradients_size(stacked):
    experts, width = 128, 512
    shape = experts, width, width
    layer = hw.nn.GroupedLinear(
        *shape, fuse_wgrad_accumulation=True, bias=False, params_dtype=torch.bfloat16, single_grouped_weight=stacked
    )
    buffer, batch = give_main_grads(layer, flag=True), Batch(layer, [4] * experts, tokens=4 * experts)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with runs_on("triton"):
        batch.run()
    assert torch.cuda.max_memory_allocated() - before < buffer.nbytes // 32
    assert_exact(stack(layer, "weight", "main_grad"), batch.answers().weight + START)
