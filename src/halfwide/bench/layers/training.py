"""A forward and backward pass through an expert layer: its errors, its time, and the memory that it keeps."""

import functools
import gc

import torch
from torch import Tensor

import halfwide as hw
from halfwide.bench import timing
from halfwide.bench.layers import peers, reference
from halfwide.bench.layers.peers import SONIC, Forward
from halfwide.bench.layers.reference import Results
from halfwide.bench.layers.workloads import Layer
from halfwide.bench.reports import OURS, Row, route_and_config
from halfwide.bench.variants import PORTABLE, on_portable, unless_it_fails

GEMMS = f"{OURS}, six GEMMs alone"
MAIN_GRAD = f"{OURS}, into main_grad"
SONIC_THEN_ADD = f"{SONIC} + add_"

_QUEUED_STEPS = 4

Buffers = tuple[Tensor, Tensor]  # the FP32 `main_grad` of gate_up and of down


def ours(layer: Layer, main_grad: Buffers | None = None) -> Tensor:
    return hw.moe(layer.x, layer.gate_up, layer.down, layer.ids, layer.weights, main_grad=main_grad)


def step(forward: Forward, layer: Layer) -> Results:
    output = forward(layer)
    trained = layer.x, layer.weights, layer.gate_up, layer.down
    return Results(output.detach(), *torch.autograd.grad(output, trained, layer.grad, allow_unused=True))


def step_into_main_grad(layer: Layer, buffers: Buffers) -> Results:
    gate_up, down = buffers
    return step(functools.partial(ours, main_grad=buffers), layer)._replace(gate_up=gate_up, down=down)


def step_then_add(forward: Forward, layer: Layer, buffers: Buffers) -> Results:
    gate_up, down = buffers
    results = step(forward, layer)
    return results._replace(gate_up=gate_up.add_(results.gate_up), down=down.add_(results.down))


def six_gemms(layer: Layer) -> timing.Run:
    """A step's grouped GEMMs, on rows that are sorted already, with nothing between them."""
    gate_up, down = layer.gate_up.detach(), layer.down.detach()
    sizes = layer.sizes()
    token_of_row = layer.ids.flatten().argsort() // layer.ids.shape[1]
    x = layer.x.detach()[token_of_row]
    grad = layer.grad[token_of_row]
    activated, grad_pre = (x.new_empty(len(x), width).normal_() for width in (down.shape[2], gate_up.shape[1]))
    grad_gate_up, grad_down = map(torch.empty_like, (gate_up, down))

    def run() -> None:
        hw.grouped_mm(x, gate_up, sizes)
        hw.grouped_mm(activated, down, sizes)
        hw.grouped_mm(grad, down, sizes, transposed=True)
        hw.grouped_wgrad(grad, activated, sizes, out=grad_down, accumulate=False)
        hw.grouped_mm(grad_pre, gate_up, sizes, transposed=True)
        hw.grouped_wgrad(grad_pre, x, sizes, out=grad_gate_up, accumulate=False)

    return run


def _kept_bytes(forward: Forward, layer: Layer) -> int:
    """What a forward pass leaves allocated, beyond its operands and its output."""
    before = torch.cuda.memory_allocated(layer.x.device)
    output = forward(layer)
    return torch.cuda.memory_allocated(layer.x.device) - before - output.nbytes


def measure(name: str, layer: Layer, skipped: list[str]) -> Row:
    """Check every variant, then time them all in turns. Only ours are judged: the peers' errors are there for scale."""
    device = layer.x.device
    wanted = reference.sample(layer)
    gate_up_buffer, down_buffer = (torch.zeros(weight.shape, device=device) for weight in (layer.gate_up, layer.down))
    buffers = gate_up_buffer, down_buffer
    forwards: dict[str, Forward] = {}
    steps: dict[str, timing.Run] = {}
    errors: dict[str, dict[str, float]] = {}

    def enter(variant: str, forward: Forward) -> None:
        errors[variant] = reference.errors_of(step(forward, layer), wanted)
        forwards[variant] = forward
        steps[variant] = functools.partial(step, forward, layer)

    def enter_adding(variant: str, add: functools.partial[Results]) -> None:
        for buffer in buffers:
            buffer.zero_()
        add()
        errors[variant] = reference.errors_of(add(), wanted, additions=2)
        steps[variant] = add

    with hw.trace() as calls:
        enter(OURS, ours)
    with hw.trace() as portable_calls:
        enter(PORTABLE, on_portable(ours))
    for peer, make in peers.makers(layer).items():
        with unless_it_fails(f"{peer} on {name}", skipped):
            enter(peer, make())
    steps[GEMMS] = six_gemms(layer)
    enter_adding(MAIN_GRAD, functools.partial(step_into_main_grad, layer, buffers))
    if SONIC in forwards:
        enter_adding(SONIC_THEN_ADD, functools.partial(step_then_add, forwards[SONIC], layer, buffers))

    gc.collect()  # garbage that was freed during a forward pass would hide what that keeps
    kept = {variant: _kept_bytes(own, layer) for variant, own in forwards.items()} if device.type == "cuda" else {}
    judged = [error for variant in (OURS, PORTABLE, MAIN_GRAD) for error in errors[variant].values()]
    return {
        **route_and_config(calls[0]),
        "portable": route_and_config(portable_calls[0]),
        "errors": errors,
        "right": all(error < reference.BOUND for error in judged),
        "microseconds": timing.queued_microseconds(steps, device, _QUEUED_STEPS),
        "kept_bytes": kept,
    }
