"""What `dispatch/backward.py` learns of the running backward pass, and the protocol for `main_grad` built on it."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from halfwide.dispatch import backward
from halfwide.tiling import main_grad

reentrant = functools.partial(checkpoint, use_reentrant=True)


class Scale(torch.autograd.Function):
    """`x * weight`, with the weight's gradient in its `main_grad`."""

    @staticmethod
    def forward(ctx, x, seen, frozen, weight):
        main_grad.begin_use([weight])
        ctx.save_for_backward(x)
        ctx.seen, ctx.weight = seen, weight
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        weight = ctx.weight
        asked = backward.asked(ctx)
        ctx.seen.append(asked)
        *_, wants_weight = asked
        dummy = None
        if wants_weight:
            buffer = weight.main_grad
            with main_grad.adding_to([weight], True) as (dummy,), main_grad.writing([weight], [buffer]) as (overwrite,):
                (buffer.copy_ if overwrite else buffer.add_)(grad * x)
        return grad * weight, None, None, dummy


def operands(device):
    x, weight = (torch.ones(2, device=device, requires_grad=True) for _ in range(2))
    weight.main_grad = torch.full((2,), 100.0, device=device)
    return x, weight


@pytest.mark.parametrize("leaf", [True, False])
def test_a_pass_is_asked_only_for_its_inputs(device, leaf):
    (x, weight), seen = operands(device), []
    hidden = x if leaf else x * 1
    loss = Scale.apply(hidden, seen, torch.ones(1), weight).sum()
    for inputs in ([x], [hidden], [weight], [x, weight]):
        torch.autograd.grad(loss, inputs, retain_graph=True)
        loss.backward(inputs=inputs, retain_graph=True)
    loss.backward()
    only_x, only_weight, both = (True, False, False, False), (False, False, False, True), (True, False, False, True)
    assert seen == [only_x] * 4 + [only_weight] * 2 + [both] * 3
    assert weight.main_grad.tolist() == [105, 105]
    assert weight.grad is None


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_only_the_first_write_of_each_backward_call_overwrites(device, depth):
    x, weight = operands(device)
    weight.overwrite_main_grad = True

    def use(x):
        return Scale.apply(x, [], None, weight)

    for _ in range(depth):
        use = functools.partial(reentrant, use)
    losses = [use(use(use(scale * x))).sum() for scale in (1, 2)]
    for loss, wanted in zip(losses, (3, 6), strict=True):
        loss.backward()
        assert weight.main_grad.tolist() == [wanted] * 2


def test_a_pass_that_failed_is_over(device):
    x, weight = operands(device)
    weight.overwrite_main_grad = True
    use = functools.partial(reentrant, lambda x: Scale.apply(x, [], None, weight))
    failing = x * 1
    failing.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        use(failing).sum().backward()
    use(use(x)).sum().backward()
    assert weight.main_grad.tolist() == [2, 2]


def test_a_buffer_that_a_hook_took_between_two_checkpoints_is_overwritten():
    (x, weight), taken = operands("cpu"), []
    weight.overwrite_main_grad, weight.grad_added_to_main_grad = True, False

    def take(weight):
        taken.append(weight.main_grad.tolist())
        weight.main_grad.fill_(torch.nan)
        weight.grad, weight.grad_added_to_main_grad = None, False

    weight.register_post_accumulate_grad_hook(take)
    use = functools.partial(reentrant, lambda x: Scale.apply(Scale.apply(x, [], None, weight), [], None, weight))
    use(use(x)).sum().backward()
    assert taken == [[2, 2], [2, 2]]
