"""Small calls of every op that can be tuned, and their problems."""

from dataclasses import replace

import torch

import halfwide as hw
from halfwide import hardware
from halfwide.bench import timing


def pretend(monkeypatch, time_of):
    """Make up each candidate's time."""
    monkeypatch.setattr(
        timing, "device_microseconds", lambda variants, *_, **__: {name: time_of(name) for name in variants}
    )


def rand(*shape, device="cpu", dtype=torch.bfloat16):
    return torch.randn(shape, device=device, dtype=dtype).requires_grad_()


def head_step(device="cpu", tokens=100, classes=300, features=64, **keywords):
    hidden, weight = rand(tokens, features, device=device), rand(classes, features, device=device)
    hw.cross_entropy(hidden, weight, torch.arange(tokens, device=device) % classes, **keywords).backward()


def experts_step(device="cpu", sizes=(70, 30), features=128):
    x, weight = rand(sum(sizes), features, device=device), rand(len(sizes), features, features, device=device)
    y = hw.grouped_mm(x, weight, torch.tensor(sizes, device=device))
    y.backward(torch.ones_like(y))


def layer_step(device="cpu", tokens=12, hidden=64, inner=32):
    gate_up, down = rand(2, 2 * inner, hidden, device=device), rand(2, hidden, inner, device=device)
    ids = torch.arange(2 * tokens, device=device).view(tokens, 2) % 2
    out = hw.moe(rand(tokens, hidden, device=device), gate_up, down, ids, rand(tokens, 2, device=device))
    out.backward(torch.ones_like(out))


def bags_step(device="cpu", widths=(128, 128), bag=10, bags=4, optimizer=hw.optim.RowwiseAdagrad(), **keywords):  # noqa: B008
    tables = hw.nn.EmbeddingBags([(50, width) for width in widths], optimizer, device=device, **keywords)
    lookups = len(widths) * bags * bag
    out = tables(torch.arange(lookups, device=device) % 50, torch.arange(0, lookups + 1, bag, device=device))
    out.backward(torch.ones_like(out))


def every_step(device="cpu"):
    hw.linear(rand(8, 64, device=device), rand(128, 64, device=device))
    for step in (head_step, experts_step, layer_step, bags_step):
        step(device)


def tasks_of(step, target=None, **arguments):
    """Each op and problem of a step, as planned for `target`."""
    with hw.trace() as calls:
        step(**arguments)
    planned = {"hardware": hardware.from_target(target)} if target else {}
    return [(call.op, replace(call.problem, **planned)) for call in calls]
