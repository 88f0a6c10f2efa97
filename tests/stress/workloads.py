"""A training step of each op. It takes activations of any length, and never waits for the device."""

import functools

import torch

import halfwide as hw
from tests.support.checks import rand

FEATURES = 64


def _numbers(x, below):
    """One for each token, which follows from its values."""
    return (x[:, 0].detach().float().abs() * 10_000).long() % below


def gemms(device):
    weight = rand(128, FEATURES, device=device).requires_grad_()

    def step(x):
        logits = hw.logits(x, weight)
        return logits.detach(), *torch.autograd.grad(logits, (x, weight), logits.detach())

    return step


def losses(device):
    weight = rand(200, FEATURES, device=device).requires_grad_()
    main_grad = torch.zeros_like(weight, dtype=torch.float32)

    def step(x):
        targets = _numbers(x, 201) - 1
        loss = hw.cross_entropy(x, weight, targets, ignore_index=-1, main_grad=main_grad)
        loss.backward()
        return loss.detach(), x.grad, main_grad

    return step


def experts(device):
    layer = hw.nn.GroupedLinear(
        3, FEATURES, 128, bias=False, fuse_wgrad_accumulation=True, params_dtype=torch.bfloat16, device=device
    )
    main_grads = torch.zeros(3, 128, FEATURES, device=device)
    for weight, main_grad in zip(layer.parameters(), main_grads, strict=True):
        weight.main_grad = main_grad

    def step(x):
        out = layer(x, (_numbers(x, 3)[:, None] == torch.arange(3, device=device)).sum(0))
        out.backward(out.detach())
        return out.detach(), x.grad, main_grads

    return step


def expert_layers(device):
    gate_up, down = ((rand(3, out, FEATURES, device=device) / 8).requires_grad_() for out in (2 * FEATURES, FEATURES))
    main_grad = [torch.zeros_like(weight, dtype=torch.float32) for weight in (gate_up, down)]

    def step(x):
        ids = torch.stack([_numbers(x, 3), _numbers(x, 4)], 1)
        out = hw.moe(x, gate_up, down, ids, x[:, :2].sigmoid(), main_grad=main_grad)
        out.backward(out.detach())
        return out.detach(), x.grad, *main_grad

    return step


def _bags(device, location):
    cache = hw.Cache(sets=2) if location == "cached" else None
    bags = hw.nn.EmbeddingBags([(500, 16)] * 2, hw.optim.SGD(1e-4), locations=location, cache=cache, device=device)

    def step(x):
        count = 2 * (len(x) // 8 + 1)
        batch = _numbers(x, 500), torch.arange(count + 1, device=device) * len(x) // count
        bags.prefetch(*batch)
        out = bags(*batch)
        out.backward(out.detach())
        return (out.detach(),)

    return step


WORKLOADS = {
    "gemms": gemms,
    "losses": losses,
    "experts": experts,
    "expert layers": expert_layers,
    "bags": functools.partial(_bags, location="device"),
    "cached bags": functools.partial(_bags, location="cached"),
}


def seeded_step(name, device, seed=0):
    """The step takes activations, and returns the tensors that it made or changed."""
    torch.manual_seed(seed)
    step = WORKLOADS[name](device)
    return lambda x: step(x.detach().requires_grad_())
