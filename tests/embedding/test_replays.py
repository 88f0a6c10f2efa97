"""A step that keeps coming back is replayed from tapes, which serve batches of about one size, with the same bits."""

import gc
import weakref
from unittest import mock

import pytest
import torch

import halfwide as hw
from halfwide.embedding import steps
from halfwide.embedding.configs import forward
from tests.support.bags import planned_as_large
from tests.support.checks import runs_on

ROWS, WIDTH, BAGS = 3000, 8, 3
TWO_STREAMS = 2 * forward.MOST_IN_ONE_STREAM  # lookups
COUNTS = 20, 30, 25, 13, 36  # of lookups
FIRST_REPLAY = steps.UPDATES_BEFORE_RECORDING + 1


def make_bags(device, optimizer=None, **settings):
    torch.manual_seed(0)
    optimizer = optimizer or hw.optim.RowwiseAdagrad(lr=0.1)
    return hw.nn.EmbeddingBags([(ROWS, WIDTH)] * 2, optimizer, dtype=torch.float16, device=device, **settings)


def make_batch(device, lookups, bags=BAGS, weighted=False):
    indices = (torch.rand(lookups) ** 3 * ROWS).long()
    offsets = torch.cat([torch.zeros(1), torch.rand(2 * bags - 1).sort().values * lookups, torch.tensor([lookups])])
    return indices.to(device), offsets.long().to(device), torch.rand(lookups).to(device) if weighted else None


def train(bags, batches):
    outputs = []
    for batch in batches:
        outputs.append(bags(*batch))
        outputs[-1].backward(outputs[-1].detach().sin())
    return [*outputs, *bags.state_dict().values()]


def count_replays(calls):
    return sum(steps.REPLAYED in call.why for call in calls)


def check_same_bits(device, batches, **settings):
    with mock.patch.object(steps, "UPDATES_BEFORE_RECORDING", 10**9):
        wanted = train(make_bags(device, **settings), batches)
    with runs_on("triton") as calls:
        found = train(bags := make_bags(device, **settings), batches)
    assert count_replays(calls) == 2 * (len(batches) - FIRST_REPLAY)
    for own, other in zip(found, wanted, strict=True):
        assert torch.equal(own, other)
    return bags


def warmed_up(device, lookups=20, bags=BAGS, **settings):
    module = make_bags(device, **settings)
    train(module, [make_batch(device, lookups, bags) for _ in range(FIRST_REPLAY)])
    return module


KINDS = pytest.mark.parametrize(
    ("weighted", "settings"),
    [
        (False, {}),
        (True, {"pooling": "mean", "optimizer": hw.optim.Adam(), "bounds": "ignore"}),
        (False, {"pooling": "none"}),
    ],
    ids=["sum", "weighted mean", "unpooled"],
)


@KINDS
def test_batches_of_about_one_size_share_a_tape(weighted, settings, kernel_runner):
    device = kernel_runner.device
    check_same_bits(device, [make_batch(device, count, weighted=weighted) for count in COUNTS], **settings)


@pytest.mark.parametrize("padding_idx", [None, 0])
def test_an_embeddings_inputs_of_about_one_length_share_a_tape(padding_idx, kernel_runner):
    device = kernel_runner.device
    theirs = torch.nn.Embedding(ROWS, WIDTH, padding_idx, device=device)
    table = theirs.weight.detach().clone()
    ours = hw.nn.Embedding.from_pretrained(table, False, padding_idx, optimizer=hw.optim.SGD(lr=0.5))
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.5)
    lengths = 250, 231, 240, 256, 225, 255
    with runs_on("triton") as calls:
        for length in lengths:
            indices, _, _ = make_batch(device, length)
            found, wanted = ours(indices), theirs(indices)
            torch.testing.assert_close(found, wanted)
            torch.autograd.backward([found, wanted], [torch.randint_like(wanted, -2, 3)] * 2)
            optimizer.step()
            optimizer.zero_grad()
    assert count_replays(calls) == 2 * (len(lengths) - FIRST_REPLAY)
    torch.testing.assert_close(table, theirs.weight)


def test_a_tape_may_sort_with_torch_and_in_a_stage_of_its_own(kernel_runner):
    device = kernel_runner.device
    with planned_as_large(), mock.patch.object(forward, "MOST_IN_ONE_STREAM", 0), hw.options(backend="portable"):
        bags = check_same_bits(device, [make_batch(device, count) for count in COUNTS])
    assert [len(step.tapes) for step in bags._ledger.steps.values()] == [4]


@pytest.mark.gpu
@KINDS
@pytest.mark.parametrize("backend", ["nvidia", "portable"])
@pytest.mark.parametrize("most", [2**16, 3 * 2**16, TWO_STREAMS])
def test_large_batches_share_a_tape(most, backend, weighted, settings):
    batches = [make_batch("cuda", most - fewer, 4096, weighted) for fewer in (5, 7, 900, 0, 2000, 1)]
    with hw.options(backend=backend):
        check_same_bits("cuda", batches, **settings)


def test_a_replay_reports_a_bad_index_and_trains_nothing(kernel_runner):
    bags = warmed_up(kernel_runner.device)
    indices, offsets, _ = make_batch(kernel_runner.device, 20)
    before = bags.weights.clone()
    indices[19] = ROWS

    def step():
        bags(indices, offsets).sum().backward()
        bags.check_bounds()

    with runs_on("triton") as calls, pytest.raises(IndexError, match="feature 1"):
        step()
    assert count_replays(calls)
    assert torch.equal(bags.weights, before)


def test_a_call_that_differs_from_the_recorded_one_is_not_replayed(kernel_runner):
    device = kernel_runner.device
    bags = make_bags(device)
    indices, offsets, weights = batch = make_batch(device, 20, weighted=True)
    train(bags, [batch] * FIRST_REPLAY)
    others = [
        (indices.int(), offsets, weights),
        (indices.repeat_interleave(2)[::2], offsets, weights),
        (indices, offsets, (-weights)._neg_view()),
        (indices, offsets, weights.clone().requires_grad_()),
    ]
    with runs_on("triton") as calls:
        wanted = bags(*batch)
        for other in others:
            assert torch.equal(bags(*other), wanted)
        with torch.no_grad():
            assert not bags(*batch).requires_grad
        with pytest.raises(ValueError, match="19 values for 20 indices"):
            bags(indices, offsets, weights[:19])
        with pytest.raises(TypeError, match="offsets must be a tensor"):
            bags(indices, None, weights)
        assert not bags.requires_grad_(False)(*batch).requires_grad
    assert count_replays(calls) == 1


def test_a_recording_that_runs_out_of_memory_is_given_up(kernel_runner):
    bags, batch = make_bags(kernel_runner.device), make_batch(kernel_runner.device, 20)
    with mock.patch.object(steps, "Recorder", side_effect=torch.OutOfMemoryError) as tries, runs_on("triton") as calls:
        train(bags, [batch] * (FIRST_REPLAY + 1))
    assert (tries.call_count, count_replays(calls), bags.steps) == (1, 0, FIRST_REPLAY + 1)


def test_two_replays_in_one_pass_make_one_update(kernel_runner):
    device, found = kernel_runner.device, []
    for updates in (10**9, steps.UPDATES_BEFORE_RECORDING):
        with mock.patch.object(steps, "UPDATES_BEFORE_RECORDING", updates), runs_on("triton") as calls:
            bags = warmed_up(device)
            sum(bags(*make_batch(device, count)).square().sum() for count in (15, 33)).backward()
        found.append(bags.weights)
    assert count_replays(calls) == 2
    assert bags.steps == FIRST_REPLAY + 1
    assert torch.equal(*found)


def test_a_replay_keeps_neither_its_batch_nor_its_output_alive(kernel_runner):
    bags = warmed_up(kernel_runner.device)
    indices, offsets, _ = make_batch(kernel_runner.device, 20)
    gc.disable()
    try:
        with runs_on("triton") as calls:
            out = bags(indices, offsets)
        loss, references = out.sum(), [weakref.ref(indices), weakref.ref(out)]
        del indices, out
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
    loss.backward()
    assert count_replays(calls) == 1
    assert bags.steps == FIRST_REPLAY + 1


@pytest.mark.gpu
@pytest.mark.parametrize("has_backward", [False, True])
def test_nothing_overtakes_a_sort_that_is_held_up(has_backward):
    """Neither the update, nor the next owner of its memory, nor the loader that refills the indices."""
    found = []
    for is_held_up in (False, True):
        bags = warmed_up("cuda", TWO_STREAMS, 4096)
        indices, offsets, _ = make_batch("cuda", TWO_STREAMS, 4096)
        for stream in steps.streams._second.values() if is_held_up else ():
            with stream:
                torch.cuda._sleep(10**8)
        with runs_on("triton") as calls:
            out = bags(indices, offsets)
        assert count_replays(calls) == 1
        assert "second stream" in str(calls[0].config)
        indices.zero_()
        if has_backward:
            out.sum().backward()
        del out
        others = [torch.zeros(2**size, dtype=torch.uint8, device="cuda") for size in (27, 26, 26, 25, 25, 24, 24)]
        torch.cuda.synchronize()
        assert not any(other.any() for other in others)
        found.append(bags.weights)
    assert torch.equal(*found)


@pytest.mark.gpu
@pytest.mark.parametrize("warm_ups", [1, FIRST_REPLAY + 1])
def test_graphs_of_each_pass_apart_hold_the_sort(warm_ups):
    bags, twin, batch = make_bags("cuda"), make_bags("cuda"), make_batch("cuda", TWO_STREAMS, 4096)
    stream, graphs = torch.cuda.Stream(), [torch.cuda.CUDAGraph() for _ in range(2)]
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train(bags, [batch] * warm_ups)
    with runs_on("triton"):
        with torch.cuda.graph(graphs[0], stream=stream):
            out = bags(*batch)
        with torch.cuda.graph(graphs[1], graphs[0].pool(), stream):
            out.backward(out.detach().sin())
    for graph in 2 * graphs:
        graph.replay()
    train(twin, [batch] * (warm_ups + 2))
    assert torch.equal(bags.weights, twin.weights)
