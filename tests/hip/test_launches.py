"""What the HIP runtime gets from a direct launch is what it gets from `kernel[grid](...)`, to the byte."""

import contextlib
import functools
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from triton import knobs

import halfwide as hw
from halfwide import _compat, hardware
from halfwide.dispatch import launcher
from halfwide.dispatch.options import ROUTES_OF_OP
from halfwide.testing.embedding import cases as bag_cases
from tests.hip.runtime import build, c_compiler, mock_hip_gpu
from tests.support import jagged
from tests.support.checks import rand

pytestmark = [
    pytest.mark.compiler,
    pytest.mark.skipif(sys.platform != "linux" or not c_compiler(), reason="the mock runtime needs Linux and gcc"),
    pytest.mark.skipif(bool(torch.version.hip), reason="Triton may be bound to the real runtime"),
]


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return build(tmp_path_factory.mktemp("hip"))


def compared(runtime, kernel, launch, programs, *leading):
    """Make one launch in each way that it can go, on the same arguments."""
    if not programs:
        return
    launch(programs, *leading)  # Triton's own if it is the first, and from then on it must be direct
    with mock.patch.object(kernel, "run", side_effect=AssertionError("a known launch went through Triton")):
        launch(programs, *leading)  # tensors go as they are, as pinned ones do
        queries = runtime.pointer_queries
        with mock.patch.object(torch.Tensor, "is_cuda", True):
            launch(programs, *leading)  # and here by their addresses
        by_address = runtime.pointer_queries - queries
    with (
        mock.patch.object(knobs.runtime.launch_enter_hook, "calls", [lambda metadata: None]),  # as a profiler does
        mock.patch.object(kernel, "run", wraps=kernel.run) as tritons_run,
    ):
        queries = runtime.pointer_queries
        launch(programs, *leading)
    tritons_run.assert_called_once()
    assert by_address < runtime.pointer_queries - queries
    *ours, tritons = runtime.launches[-4:]
    assert ours == [tritons] * 3
    assert (tritons.name, tritons.grid[0], tritons.stream) == (kernel.__name__, programs, runtime.stream)
    runtime.stream += 8
    runtime.compared += 4
    if kernel.__name__ == "pack_tokens":  # torch indexes with this, so it can't stay unwritten
        leading[kernel.arg_names.index("order")].zero_()


@contextlib.contextmanager
def comparing_launches(library, target):
    def make_launcher(kernel, *arguments, **keywords):
        return functools.partial(compared, runtime, kernel, launcher.make_launcher(kernel, *arguments, **keywords))

    with mock_hip_gpu(library, target) as runtime, contextlib.ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            if name.startswith("halfwide.") and module is not launcher and "make_launcher" in vars(module):
                patches.enter_context(mock.patch.object(module, "make_launcher", make_launcher))
        runtime.compared = 0
        yield runtime
    assert runtime.compared == len(runtime.launches) > 0


# Each call is made twice, with other sizes or scalars the second time, which the same launchers then take.


def gemms():
    weight, bias = rand(32, 64), rand(32)
    huge = torch.empty(2**30 + 64, dtype=torch.bfloat16)  # its storage gets another binary
    for scale in (1.0, 0.3):
        hw.logits(rand(4, 64), weight, bias, scale=scale, softcap=30 * scale)
        hw.logits(rand(4, 64), huge[:2048].view(32, 64), bias, scale=scale, softcap=30 * scale)
        hw.linear(rand(1, 4096), rand(16, 4096), batch_invariant=True)  # split-K


def losses():
    weight = rand(16, 16).requires_grad_()
    for tokens, ignore_index in ((3, -100), (4, -(2**40))):
        targets = torch.zeros(tokens, dtype=torch.int64)
        with mock.patch("halfwide.head.arguments.check_values"):  # no kernel has written what it would look at
            hw.logprobs(rand(tokens, 16), weight, targets, ignore_index=ignore_index).sum().backward()
        hw.sample(rand(tokens, 16), weight, seed=ignore_index, position=2**33 * (tokens - 3), top_p=3 / tokens)


def experts():
    weight, main_grad = rand(2, 16, 16), torch.zeros(2, 16, 16)
    for sizes in ([3, 2], [0, 7]):
        x = rand(sum(sizes), 16)
        hw.grouped_mm(x, weight, torch.tensor(sizes))
        hw.grouped_wgrad(x, x, sizes, out=list(main_grad))


def expert_layers():
    gate_up, down = rand(2, 32, 16).requires_grad_(), rand(2, 16, 16).requires_grad_()
    for tokens in (5, 7):
        ids = torch.zeros(tokens, 2, dtype=torch.int64)
        hw.moe(rand(tokens, 16).requires_grad_(), gate_up, down, ids, rand(tokens, 2).requires_grad_()).sum().backward()


def bags():
    case = bag_cases.BagCase(((40, 8),), "sgd", weighted=True, locations="cached", stochastic_rounding=False)
    tables = bag_cases.make_bags(case, "cpu")
    for count in (6, 7):
        ((batch, gradient),) = bag_cases.make_passes(replace(case, bags=count), "cpu")
        tables.prefetch(batch.indices, batch.offsets)
        tables(batch.indices, batch.offsets, batch.per_sample_weights).backward(gradient)
    tables.flush()


def jagged_batches():
    for size in (5, 7):
        moves = jagged.permute((3, 2), size, [1, 0]), jagged.bucketize((3, 2), size, 2), jagged.columns(size)
        for case in (*moves, jagged.cumsum(size), jagged.invert(size)):
            jagged.results_of(case)


# Both wave sizes, since the launcher multiplies the warps by it.
FAMILIES = {
    "mm": (gemms, "gfx942"),
    "logprobs": (losses, "gfx1100"),
    "grouped": (experts, "gfx1201"),
    "moe": (expert_layers, "gfx942"),
    "embedding": (bags, "gfx1100"),
    "jagged": (jagged_batches, "gfx1100"),
}


def test_every_op_is_in_a_family():
    assert all(op.startswith(tuple(FAMILIES)) for op in ROUTES_OF_OP)


@pytest.mark.parametrize("family", FAMILIES)
def test_direct_launches_equal_tritons_own(family, library):
    calls, target = FAMILIES[family]
    with comparing_launches(library, target) as runtime, hw.trace() as traced:
        calls()
    assert {(call.op, call.route) for call in traced} == {
        (op, "triton") for op in ROUTES_OF_OP if op.startswith(family)
    }
    assert all(launch.block[0] % hardware.from_target(target).wave_size == 0 for launch in runtime.launches)


def wrong_shared_memory(direct):
    """The one tuple in the head is the kernel's metadata, which ends with its shared memory."""
    return direct._replace(head=[(*own[:-1], own[-1] + 4) if type(own) is tuple else own for own in direct.head])


def wrong_grid(direct):
    return direct._replace(run=lambda x, y, *rest: direct.run(x, y + 1, *rest))


def wrong_scalar(direct):
    def negated(values):
        return [-own if type(own) is float else own for own in values]

    if direct.packs:
        return direct._replace(run=lambda *given: direct.run(*given[:-1], negated(given[-1])))
    return direct._replace(run=lambda *given: direct.run(*negated(given)))


@pytest.mark.parametrize("spoil", [wrong_shared_memory, wrong_grid, wrong_scalar])
def test_a_planted_fault_is_seen(spoil, library, monkeypatch):
    sound = _compat.direct_launch
    monkeypatch.setattr(_compat, "direct_launch", lambda *arguments, **keywords: spoil(sound(*arguments, **keywords)))
    with pytest.raises(AssertionError, match="Launch"), comparing_launches(library, "gfx942"):
        gemms()
