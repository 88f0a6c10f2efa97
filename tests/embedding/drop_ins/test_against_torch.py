"""Outputs, gradients and updates of the drop-ins, beside torch's own modules in float64."""

import copy
import random

import pytest
import torch
from torch import nn

import halfwide as hw
from halfwide.testing.judging import bits
from tests.embedding.conftest import interpreting_only, not_interpreted
from tests.support.bags import changed, state_bits
from tests.support.checks import runs_on

ROWS, WIDTH = 7, 6
SGD = hw.optim.SGD(0.5)
KINDS = ["rows", "sum", "mean", "max"]


def build(library, kind, table, **settings):
    if kind == "rows":
        return library.Embedding.from_pretrained(table, freeze=False, **settings)
    return library.EmbeddingBag.from_pretrained(table, freeze=False, mode=kind, **settings)


def integers(*shape, most=4):
    """Small ones make ties under `max`, and sums that are exact in any order."""
    return torch.randint(-most, most + 1, shape).double()


def draw_inputs(draw, kind, has_last):
    """Indices and offsets, in one of the forms that torch takes."""
    dtype = draw.choice([torch.int32, torch.int64])
    if kind == "rows":
        return [torch.randint(ROWS, draw.choice([(), (0,), (9,), (2, 0), (3, 4), (2, 1, 5)]), dtype=dtype)]
    if draw.random() < 0.3:
        return [torch.randint(ROWS, (4, 3), dtype=dtype).t()]
    lengths = torch.tensor([0] + [draw.choice([0, 1, 2, 5]) for _ in range(draw.randint(1, 5))])
    offsets = lengths.cumsum(0).to(draw.choice([torch.int32, torch.int64]))
    return [torch.randint(ROWS, (int(lengths.sum()),), dtype=dtype), offsets if has_last else offsets[:-1]]


def check_one_case(seed, kind, is_fused, device):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    settings = {"padding_idx": draw.choice([None, 0, -2]), "max_norm": draw.choice([None, None, 5.0])}
    settings |= {"norm_type": draw.choice([1.0, 2.0, torch.inf])}
    settings |= {} if kind == "rows" else {"include_last_offset": draw.random() < 0.5}
    by_frequency = kind != "max" and draw.random() < 0.3
    is_sparse = kind != "max" and draw.random() < 0.3 and (is_fused or settings["padding_idx"] is None)
    dtype = torch.float32 if settings["max_norm"] or is_fused else draw.choice([torch.float32, torch.bfloat16])
    table = integers(ROWS, WIDTH)
    theirs = build(nn, kind, table.clone(), **settings)
    settings |= {"scale_grad_by_freq": by_frequency, "sparse": is_sparse, "optimizer": SGD if is_fused else None}
    ours = build(hw.nn, kind, table.to(device, dtype), **settings)

    inputs = draw_inputs(draw, kind, settings.get("include_last_offset"))
    their_weights, our_weights = {}, {}
    if kind == "sum" and draw.random() < 0.5:
        scales = integers(*inputs[0].shape, most=2)
        our_weights = {"per_sample_weights": scales.to(device, dtype).requires_grad_()}
        their_weights = {"per_sample_weights": scales.requires_grad_()}
    wanted, found = theirs(*inputs, **their_weights), ours(*(own.to(device) for own in inputs), **our_weights)
    upstream = integers(*wanted.shape)
    wanted.backward(upstream)
    found.backward(upstream.to(found))

    # On a CPU, torch's own EmbeddingBag divides some rows by the count of another.
    counts = inputs[0].flatten().bincount(minlength=ROWS).clamp(min=1)[:, None] if by_frequency else 1
    gradient = theirs.weight.grad / counts
    pairs = {"output": (found, wanted), "weight": (ours.weight, theirs.weight - is_fused * SGD.lr * gradient)}
    pairs |= {name: (own.grad, their_weights[name].grad) for name, own in our_weights.items()}
    if not is_fused:
        assert ours.weight.grad.is_sparse == is_sparse
        pairs["gradient"] = ours.weight.grad.to_dense(), gradient
    is_exact = not (kind == "mean" or by_frequency or settings["max_norm"])
    torch.testing.assert_close(
        {name: own.cpu() for name, (own, _) in pairs.items()},
        {name: exact.to(dtype) for name, (_, exact) in pairs.items()},
        msg=lambda message: f"seed {seed}, {settings}: {message}",
        **({"rtol": 0, "atol": 0} if is_exact else {}),
    )


@pytest.mark.parametrize("is_fused", [False, True], ids=["ordinary", "fused"])
@pytest.mark.parametrize("kind", KINDS)
def test_any_settings_and_input_give_torchs_results(kind, is_fused, bag_runner, bag_device):
    is_interpreted = (bag_device, bag_runner.route) == ("cpu", "triton")
    for seed in range(3 if is_interpreted else 40):
        check_one_case(3 * KINDS.index(kind) + 100 * is_fused + seed, kind, is_fused, bag_device)


@not_interpreted
@pytest.mark.parametrize("kind", KINDS)
def test_only_looked_up_rows_move_and_their_bits_repeat(kind, bag_device):
    """Decay would move any row that got an update, even from a gradient of zero."""
    table = torch.randn(ROWS, WIDTH, device=bag_device).half()
    first = build(hw.nn, kind, table.clone(), padding_idx=0, optimizer=hw.optim.Adam(0.1, weight_decay=0.5))
    second = copy.deepcopy(first)
    indices = torch.randint(4, (50, 8), device=bag_device)
    for module in (first, second):
        module(indices).float().square().mean().backward()
    assert (first.weight != table).any(1).tolist() == [False, True, True, True, False, False, False]
    assert not changed(state_bits(first), state_bits(second))


@not_interpreted
def test_max_treats_special_values_as_torch_does(bag_device):
    table = torch.tensor([[1, torch.nan], [torch.nan, 2], [-torch.inf, -torch.inf], [9, 9]], device=bag_device)
    indices, offsets = (torch.tensor(own, device=bag_device) for own in ([0, 1, 1, 0, 3, 2, 3], [0, 2, 4, 6, 7]))
    ours, theirs = (build(library, "max", table.clone(), padding_idx=3) for library in (hw.nn, nn))
    found, wanted = ours(indices, offsets), theirs(indices, offsets)
    (found.sum() + wanted.sum()).backward()
    assert torch.equal(bits(found), bits(wanted))
    assert torch.equal(ours.weight.grad, theirs.weight.grad)


def test_the_weight_of_a_padding_index_may_be_nan(bag_device):
    table = integers(ROWS, WIDTH).to(bag_device, torch.float32)
    indices, weights = torch.tensor([[1, 0]], device=bag_device), torch.tensor([[2, torch.nan]], device=bag_device)
    assert torch.equal(build(hw.nn, "sum", table, padding_idx=0)(indices, None, weights), 2 * table[1:2])


@not_interpreted
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_inputs(bag_device):
    table = integers(ROWS, WIDTH).to(bag_device, torch.float32)
    parts = [torch.randint(ROWS, (length,), device=bag_device) for length in (3, 0, 2)]
    jagged = torch.nested.nested_tensor(parts, layout=torch.jagged)
    weights = torch.nested.nested_tensor_from_jagged(jagged.values().float(), jagged.offsets())
    wide = torch.nested.nested_tensor([torch.stack([own, own], 1) for own in parts], layout=torch.jagged)
    cases = [("rows", jagged), ("rows", wide), ("mean", jagged), ("sum", jagged, None, weights)]
    for kind, *inputs in cases:
        ours, theirs = (build(library, kind, table.clone(), padding_idx=1) for library in (hw.nn, nn))
        found, wanted = ours(*inputs), theirs(*inputs)
        assert found.shape == wanted.shape
        found, wanted = (own.values() if own.is_nested else own for own in (found, wanted))
        (found.sum() + wanted.sum()).backward()
        torch.testing.assert_close((found, ours.weight.grad), (wanted, theirs.weight.grad))
    strided = build(hw.nn, "rows", table)(torch.nested.nested_tensor(parts))
    assert all(torch.equal(rows, table[own]) for rows, own in zip(strided.unbind(), parts, strict=True))


@not_interpreted
@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_batch_may_have_no_bags_or_only_empty_ones(kind, bag_device):
    bags = hw.nn.EmbeddingBag(ROWS, WIDTH, mode=kind, padding_idx=0, device=bag_device, optimizer=SGD)
    before, nothing = bags.weight.clone(), torch.zeros(0, dtype=torch.int64, device=bag_device)
    for inputs, count in (([nothing, nothing], 0), ([nothing.view(0, 3)], 0), ([nothing.view(3, 0)], 3)):
        pooled = bags(*inputs)
        pooled.sum().backward()
        assert torch.equal(pooled, before.new_zeros(count, WIDTH))
    assert torch.equal(bags.weight, before)


@interpreting_only(
    2,
    "kind,settings",
    [("rows", {}), ("max", {"padding_idx": 1}), ("mean", {"padding_idx": 1}), ("sum", {"max_norm": 0.1})],
)
def test_a_batch_that_is_out_of_bounds_raises_and_changes_nothing(kind, settings, bag_device):
    module = build(hw.nn, kind, torch.randn(ROWS, WIDTH, device=bag_device), optimizer=SGD, **settings)
    batches = [("num_embeddings, which is 7", [2, bad, 3], [0, 3]) for bad in (-1, ROWS)]
    if kind != "rows":
        batches += [("start at 0", [2, 2, 3], bad) for bad in ([1, 3], [-1, 1], [0, 2, 1, 3], [0, 4])]
    before = state_bits(module)

    def train(*inputs):
        module(*(torch.tensor(own, device=bag_device) for own in inputs[: 1 if kind == "rows" else 2])).sum().backward()
        module.check_bounds()

    for message, indices, offsets in batches:
        for has_last in (False, True) if message == "start at 0" else (True,):
            module.include_last_offset = has_last
            with pytest.raises(IndexError, match=message):
                train(indices, offsets)
    assert changed(before, state_bits(module)) == {"faults"}


def test_the_last_offset_must_be_the_count_of_indices(routed):
    bags = hw.nn.EmbeddingBag(ROWS, WIDTH, include_last_offset=True, device=routed)

    def look_up_and_check(offsets):
        bags(torch.arange(3, device=routed), offsets)
        bags.check_bounds()

    look_up_and_check(torch.tensor([0, 3], device=routed))
    with pytest.raises(IndexError, match="with include_last_offset at their count"):
        look_up_and_check(torch.tensor([0, 2], device=routed))


@pytest.mark.parametrize("optimizer", [None, SGD])
def test_two_calls_with_max_norm_and_outputs_that_are_written_to(optimizer, routed):
    table = 3 * torch.randn(ROWS, WIDTH, dtype=torch.float64)
    theirs = build(nn, "rows", table.clone(), padding_idx=1, max_norm=1.0)
    ours = build(hw.nn, "rows", table.to(routed, torch.float32), padding_idx=1, max_norm=1.0, optimizer=optimizer)
    for module in (theirs, ours):
        first, second = (module(torch.tensor([own], device=module.weight.device)) for own in ([1, 2, 2], [3, 2, 4]))
        first *= 3
        (first * second).sum().backward()
        torch.optim.SGD(module.parameters(), SGD.lr).step()
    torch.testing.assert_close(ours.weight.cpu(), theirs.weight.float())


@pytest.mark.parametrize(
    ("table", "settings", "reason"),
    [
        (lambda: torch.randn(3, 2).double(), {}, "float64"),
        (lambda: torch.randn(3, 4097), {}, "embedding_dim is 4097"),
        (lambda: torch.randn(2, 3).t(), {}, "contiguous"),
        (lambda: torch.randn(3, 2), {"sparse": True, "padding_idx": 1}, "no entry for padding"),
    ],
)
@pytest.mark.parametrize("kind", ["rows", "mean"])
def test_what_the_ops_cannot_take_is_left_to_torch(kind, table, settings, reason):
    table, indices = table(), torch.tensor([[0, 1, 2, 2]])
    ours, theirs = (build(library, kind, table.clone(), **settings) for library in (hw.nn, nn))
    with runs_on("torch") as calls:
        found = ours(indices)
    assert reason in calls[0].refused["triton"]
    wanted = theirs(indices)
    (found.sum() + wanted.sum()).backward()
    torch.testing.assert_close((found, ours.weight.grad), (wanted, theirs.weight.grad), rtol=0, atol=0)
    with hw.options(route="triton"), pytest.raises(hw.RouteError, match=reason):
        ours(indices)
