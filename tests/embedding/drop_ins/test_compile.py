"""The drop-ins under `torch.compile`, `torch.export` and CUDA graphs."""

import copy

import pytest
import torch
from torch import nn

import halfwide as hw
from tests.support.checks import no_waiting, runs_on

pytestmark = pytest.mark.usefixtures("stock_torch")

ADAM = hw.optim.Adam(0.1)
each_optimizer = pytest.mark.parametrize("optimizer", [None, ADAM], ids=["ordinary", "fused"])


class EveryWay(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.rows = hw.nn.Embedding(20, 8, padding_idx=1, max_norm=2.0, scale_grad_by_freq=True, **settings)
        self.mean = hw.nn.EmbeddingBag(20, 8, **settings)
        self.padded = hw.nn.EmbeddingBag(20, 8, padding_idx=1, **settings)
        self.max = hw.nn.EmbeddingBag(20, 8, mode="max", padding_idx=1, **settings)

    def forward(self, indices, offsets):
        flat = indices.flatten()
        parts = self.rows(indices), self.mean(indices), self.padded(flat, offsets), self.max(flat, offsets)
        return sum(part.square().sum() for part in parts)


def batch(device, size):
    return torch.randint(20, (size, 3), device=device), torch.arange(0, 3 * size, 2, device=device)


def results(model):
    gradients = {name: own.grad for name, own in model.named_parameters() if own.grad is not None}
    return dict(model.state_dict()), gradients


@each_optimizer
def test_one_graph_trains_as_eager_code_does(optimizer, routed):
    eager = EveryWay(optimizer=optimizer).to(routed)
    compiled = copy.deepcopy(eager)
    run = torch.compile(compiled, backend="inductor" if routed == "cuda" else "aot_eager", fullgraph=True, dynamic=True)
    for size, stance in ((6, "default"), (9, "fail_on_recompile")):
        inputs = batch(routed, size)
        with torch.compiler.set_stance(stance):
            losses = eager(*inputs), run(*inputs)
        sum(losses).backward()
        torch.testing.assert_close(*losses)
    torch.testing.assert_close(results(compiled), results(eager))


def test_a_compiled_head_may_read_a_fused_weight_but_not_train_it(routed):
    embedding = hw.nn.Embedding(20, 8, device=routed, optimizer=ADAM)
    indices = torch.tensor([1, 2], device=routed)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def loss(detaches):
        weight = embedding.weight.detach() if detaches else embedding.weight
        return (embedding(indices) @ weight.t()).sum()

    loss(detaches=True).backward()
    with pytest.raises(RuntimeError, match="only lookups can train"):
        loss(detaches=False).backward()
    assert int(embedding.steps) == 1
    assert torch.equal(torch.compile(lambda own: -own, backend="aot_eager")(embedding.weight), -embedding.weight)


@pytest.mark.parametrize(
    ("optimizer", "strict", "settings"),
    [
        (ADAM, False, {"mode": "max", "padding_idx": 1}),
        (None, True, {"mode": "max", "dtype": torch.float16}),
        (ADAM, True, {"mode": "mean", "scale_grad_by_freq": True}),
    ],
    ids=["padded max", "ordinary max", "by frequency"],
)
def test_a_decomposed_export_pools_as_torch_does_and_refuses_to_train(optimizer, strict, settings, routed):
    torch.manual_seed(0)
    bag = hw.nn.EmbeddingBag(20, 8, device=routed, optimizer=optimizer, **settings)
    stock = nn.EmbeddingBag(20, 8, device=routed, **settings).double()
    stock.load_state_dict(bag.state_dict(), strict=False)
    example = torch.tensor([3, 1, 7, 7, 2], device=routed), torch.tensor([0, 2, 4], device=routed)
    sizes = [{0: torch.export.Dim.DYNAMIC}] * 2
    program = torch.export.export(bag, example, dynamic_shapes=sizes, strict=strict).run_decompositions()
    other = torch.tensor([1, 5, 9, 1, 19, 0, 5], device=routed), torch.tensor([0, 3, 3, 4], device=routed)
    out = program.module()(*other)
    torch.testing.assert_close(out, stock(*other).to(out.dtype))
    with pytest.raises(NotImplementedError, match="no backward pass"):
        out.sum().backward()


@pytest.mark.gpu
@each_optimizer
def test_no_step_waits_and_a_graph_replays_it(optimizer):
    eager = EveryWay(optimizer=optimizer).cuda()
    graphed = copy.deepcopy(eager)
    indices, offsets = batch("cuda", 6)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def step(model):
        model(indices, offsets).backward()

    with runs_on("triton"):
        step(eager)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            step(graphed)
        with torch.cuda.graph(graph, stream=stream):
            step(graphed)
        for _ in range(3):
            indices.random_(20)
            with no_waiting():
                step(eager)
            graph.replay()
    torch.testing.assert_close(results(graphed), results(eager), rtol=0, atol=0)
