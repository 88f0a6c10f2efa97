"""Memory runs out at each allocation in turn. Nothing may have changed, and a second try must give the usual bits."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

import halfwide as hw
from halfwide.grouped.configs import LONG_EXPERT, SplitKConfig
from halfwide.testing.judging import bits
from tests.embedding.conftest import TORCH, TRITON
from tests.stress.short_memory import ShortMemory, visible_allocations
from tests.support.bags import changed
from tests.support.checks import rand, runs_on

SIZES = [20, 0, 9, 35]


class Attempt(NamedTuple):
    run: Callable[[], object]
    read: Callable[[], dict]  # the tensors that a failure must leave as they were


@pytest.fixture(autouse=True)
def _visible_allocations(fresh_state):
    with visible_allocations():
        yield


def snapshot(attempt):
    return {name: bits(torch.as_tensor(value)).clone() for name, value in attempt.read().items()}


def seeded(prepare):
    torch.manual_seed(0)
    attempt = prepare()
    return attempt, snapshot(attempt)


def usual_result(prepare):
    attempt, before = seeded(prepare)
    attempt.run()
    assert changed(before, snapshot(attempt))
    return snapshot(attempt)


def failures(attempt):
    """Try again and again, each time with one more allocation granted, until that is enough."""
    for count in itertools.count():
        try:
            with ShortMemory(count) as memory:
                attempt.run()
        except torch.OutOfMemoryError as error:
            yield memory, error
        else:
            return


def check_every_allocation(prepare):
    """Return how many there were."""
    usual, (attempt, before), count = usual_result(prepare), seeded(prepare), 0
    for count, _ in enumerate(failures(attempt), 1):
        assert not changed(before, snapshot(attempt)), f"after failing at allocation {count}"
    assert not changed(usual, snapshot(attempt))
    return count


def integers(*shape, device, dtype=torch.bfloat16):
    """Every route sums these to the same bits."""
    return torch.randint(-3, 4, shape).to(device, dtype)


def test_an_op_that_allocates_after_it_writes_is_caught(device):
    def prepare():
        total = torch.zeros(2, device=device)
        return Attempt(lambda: total.add_(1).add_(total * 2), lambda: {"total": total})

    with pytest.raises(AssertionError, match="after failing at allocation 1"):
        check_every_allocation(prepare)


@pytest.mark.filterwarnings("ignore::halfwide.FallbackWarning")  # `widen` leaves the call to `blas` where it can
def test_mm_into_out(runner):
    def prepare():  # so deep that the kernels split K
        a, b, bias, out = (integers(*shape, device=runner.device) for shape in [(3, 2304), (2304, 16), (16,), (3, 16)])
        return Attempt(lambda: hw.mm(a, b, bias=bias, out=out, beta=1.0), lambda: {"out": out})

    assert check_every_allocation(prepare)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("accumulate", [True, False])
def test_grouped_wgrad(accumulate, dtype, expert_runner):
    device, route, _ = expert_runner

    def prepare():
        grad, x = rand(64, 32, device=device), rand(64, 16, device=device)
        out = [rand(32, 16, dtype=dtype, device=device) for _ in SIZES]
        return Attempt(
            lambda: hw.grouped_wgrad(grad, x, SIZES, out=out, accumulate=accumulate), lambda: dict(enumerate(out))
        )

    with runs_on(route):
        assert check_every_allocation(prepare) or route == "blas"  # which may write with no buffer at all


@pytest.mark.parametrize("expert_runner", TRITON, indirect=True)
def test_grouped_wgrad_with_split_k(expert_device):
    def prepare():
        x, out = rand(LONG_EXPERT, 64, device=expert_device), rand(1, 64, 64, device=expert_device).float()
        return Attempt(lambda: hw.grouped_wgrad(x, x, [LONG_EXPERT], out=out), lambda: {"out": out})

    with hw.trace() as calls:
        assert check_every_allocation(prepare)
    assert isinstance(calls[0].config, SplitKConfig)


def test_grouped_mm_into_out(expert_device):
    def prepare():
        x, weight, bias, out = (rand(*s, device=expert_device) for s in [(70, 16), (4, 32, 16), (4, 32), (70, 32)])
        return Attempt(lambda: hw.grouped_mm(x, weight, SIZES, bias, out=out), lambda: {"out": out})

    assert check_every_allocation(prepare)


def with_main_grad(weight):
    """As Megatron's DDP prepares a weight."""
    weight.main_grad, weight.grad_added_to_main_grad = torch.randn(weight.shape).to(weight.device), False
    return weight


def main_grads(weights):
    names = "main_grad", "grad_added_to_main_grad"
    return {(number, name): getattr(weight, name) for number, weight in enumerate(weights) for name in names}


def check_grouped_linear(device, dtype, stacked, delayed):
    settings = {"fuse_wgrad_accumulation": True, "delay_wgrad_compute": delayed, "single_grouped_weight": stacked}

    def prepare():
        layer = hw.nn.GroupedLinear(4, 16, 32, bias=False, params_dtype=dtype, device=device, **settings)
        weights = [with_main_grad(weight) for weight in layer.parameters()]
        x, grad = rand(64, 16, dtype=dtype, device=device), rand(64, 32, dtype=dtype, device=device)

        def step():
            layer(x.detach().requires_grad_(), SIZES).backward(grad)

        if delayed:
            step()
        return Attempt(layer.backward_dw if delayed else step, lambda: main_grads(weights))

    return check_every_allocation(prepare)


@pytest.mark.parametrize(("stacked", "delayed"), [(False, False), (True, False), (False, True)])
def test_grouped_linear_into_main_grad(stacked, delayed, expert_runner):
    with runs_on(expert_runner.route):
        count = check_grouped_linear(expert_runner.device, torch.bfloat16, stacked, delayed)
    assert count or (delayed and expert_runner.route == "blas")


@pytest.mark.parametrize("delayed", [False, True])
def test_an_fp32_grouped_linear_into_main_grad(delayed, device):
    assert check_grouped_linear(device, torch.float32, False, delayed)


def test_an_expert_layer_into_main_grad(layer_device):
    def prepare():
        x, bias, weights = (rand(*shape, device=layer_device).requires_grad_() for shape in [(9, 16), (2, 16), (9, 2)])
        both = [with_main_grad(rand(2, out, 16, device=layer_device).requires_grad_()) for out in (32, 16)]
        out = hw.moe(x, *both, torch.randint(2, (9, 2)).to(layer_device), weights, down_bias=bias, main_grad=True)
        grad = torch.randn_like(out)
        return Attempt(lambda: out.backward(grad), lambda: main_grads(both) | gradients(x, bias, weights))

    assert check_every_allocation(prepare)


def loss_backward(device, tokens, classes, dtype, **settings):
    hidden, bias = rand(tokens, 64, dtype=dtype, device=device), rand(classes, device=device)
    weight = with_main_grad(rand(classes, 64, dtype=dtype, device=device).requires_grad_())
    targets, grad = torch.randint(classes, (tokens,)).to(device), torch.randn(tokens).to(device)

    found = hw.logprobs(hidden.requires_grad_(), weight, targets, bias.requires_grad_(), main_grad=True, **settings)
    return Attempt(lambda: found.backward(grad), lambda: main_grads([weight]) | gradients(hidden, bias))


def gradients(*leaves):
    return {number: torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for number, leaf in enumerate(leaves)}


@pytest.mark.parametrize(("dtype", "recompute"), [(torch.bfloat16, True), (torch.float16, False)])
def test_a_loss_into_main_grad(dtype, recompute, head_device):
    assert check_every_allocation(lambda: loss_backward(head_device, 9, 100, dtype, recompute=recompute))


def test_a_loss_in_several_blocks_and_chunks(head_runner, head_device):
    """The `torch` route makes temporaries for each chunk, but needs the most memory before its first write."""
    prepare = functools.partial(loss_backward, head_device, 130, 130, torch.bfloat16, recompute=True, max_scratch=81920)
    if head_runner.route == "triton":
        assert check_every_allocation(prepare)
        return
    usual, (attempt, before) = usual_result(prepare), seeded(prepare)
    for memory, error in failures(attempt):
        if changed(before, snapshot(attempt)):
            assert not memory.needed_more
            assert error.__notes__ == ["main_grad may hold a part of this pass's gradient"]
            bits(attempt.read()[0, "main_grad"]).copy_(before[0, "main_grad"])
    assert not changed(usual, snapshot(attempt))


def tables_and_state(bags):
    """With the cache's lines laid over the tables. Flushing would leave no dirty line to lose."""
    found = {name: tensor.clone() for name, tensor in bags.named_buffers()}
    if bags.cache_shape:
        rows, lines = bags.cached_rows().view(-1), bags._cache.tensors.lines
        found["host_weights"].view(-1, lines.shape[1])[rows[rows >= 0]] = lines[rows >= 0]
    return found


def batch_of(rows, device):
    """Two features of four bags."""
    indices = torch.cat([torch.randint(9, (8,)), torch.as_tensor(rows)])
    return indices.to(device), torch.tensor([0, 2, 2, 5, 8, 9, 12, 20, len(indices)], device=device)


def embedding_step(device, location, accumulate=False):
    """An earlier step has left moments, and a cache of one set full of dirty lines."""
    places = {"locations": ["device", location], "cache": hw.Cache(sets=1) if location == "cached" else None}
    bags = hw.nn.EmbeddingBags([(9, 4), (200, 8)], hw.optim.Adam(), accumulate=accumulate, device=device, **places)
    first, second = (batch_of(rows, device) for rows in (range(64), range(50, 90)))
    bags(*first).sum().backward()

    def step():
        bags(*second).sum().backward()

    if accumulate:
        step()
    return Attempt(bags.step if accumulate else step, lambda: tables_and_state(bags))


STEPS = [("device", False), ("cached", False), ("cached", True)]


@pytest.mark.parametrize(("location", "accumulate"), STEPS)
@pytest.mark.parametrize("bag_runner", TRITON, indirect=True)
def test_an_embedding_step(location, accumulate, bag_device):
    assert check_every_allocation(lambda: embedding_step(bag_device, location, accumulate))


@pytest.mark.stress
@pytest.mark.parametrize("location", ["device", "cached"])
def test_an_embedding_step_on_the_torch_route(location):
    with runs_on("torch"):
        assert check_every_allocation(lambda: embedding_step("cpu", location))


@pytest.mark.parametrize(("location", "accumulate"), STEPS)
@pytest.mark.parametrize("bag_runner", TORCH, indirect=True)
def test_an_embedding_step_on_the_torch_route_after_each_write(location, accumulate, bag_device):
    """Each failure meets the same cache, where trying again and again would fill it bit by bit."""
    prepare = functools.partial(embedding_step, bag_device, location, accumulate)
    usual, (attempt, _) = usual_result(prepare), seeded(prepare)
    with ShortMemory() as ample:
        attempt.run()
    counts = ample.writes - {ample.granted}
    assert counts
    for count in counts:
        attempt, before = seeded(prepare)
        with pytest.raises(torch.OutOfMemoryError), ShortMemory(count):
            attempt.run()
        assert not changed(before, snapshot(attempt)), f"after failing at allocation {count + 1}"
        attempt.run()
        assert not changed(usual, snapshot(attempt))
