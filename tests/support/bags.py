"""What the tests of embedding bags share."""

import warnings
from unittest import mock

import torch

import halfwide as hw
from halfwide.testing.embedding import cases
from halfwide.testing.embedding.verdicts import judge_step, train
from halfwide.testing.judging import bits
from tests.support.checks import runs_on

PLAIN_SGD = hw.optim.SGD(lr=1)


def check_bag_case(case, device, route, seed=0):
    """Train against float64, and see that each op that the case needs ran, on `route`."""
    with runs_on(route) as calls:
        verdict = cases.verify(case, device, seed)
    assert verdict.fault is None, verdict.fault
    if case.bags and case.length and any(rows for rows, _ in case.tables):
        ops = {"embedding_forward", "embedding_update", *["embedding_sample_grad"] * case.weighted}
        ops |= {"embedding_prefetch", "embedding_flush"} if case.cache else set()
        assert {call.op for call in calls} == ops
    return calls


def planned_as_large():
    """A context in which any batch gets the plan of two million lookups: another sort, and longer sorted blocks."""
    return mock.patch("halfwide.embedding.calls._ceiling", return_value=2**21)


def planned_for_large_tables():
    """A context in which any host table gets the plan of a large one: early writes, and grids launched in parts."""
    return mock.patch.multiple("halfwide.embedding.configs.common", TRANSLATED_BYTES=0, DIRECT_PROGRAMS=2)


def _state_after_a_step(case, device, route):
    """The weights, and then each moment."""
    bags = cases.make_bags(case, device)
    with hw.options(route=route), runs_on(route) as calls, warnings.catch_warnings():
        warnings.simplefilter("ignore" if case.faulty else "error", hw.BoundsWarning)
        verdict = judge_step(bags, case.model, cases.make_passes(case, device))
    assert verdict.fault is None, f"{case} on {route}: {verdict.fault}"
    assert {call.op for call in calls} >= {"embedding_forward", "embedding_update"}
    families = bags.table_weights(), *zip(*bags.table_states(), strict=True)
    return [torch.cat([table.flatten() for table in family]) for family in families]


def check_routes_agree(case, device):
    """One step on each route, from the same start: both are within FP32's error of float64, and round alike."""
    by_route = [_state_after_a_step(case, device, route) for route in ("triton", "torch")]
    for tuned, generic in zip(*by_route, strict=True):
        if tuned.dtype != torch.float32:
            # They draw the same noise, so they part only where FP32's last bits decide. Other noise would part a third.
            assert (bits(tuned) != bits(generic)).float().mean() < 0.01, case


def counting_bags(device, optimizer=PLAIN_SGD, **arguments):
    """One table of 5 x 4, whose row i is filled with i + 1."""
    bags = hw.nn.EmbeddingBags([(5, 4)], optimizer, device=device, **arguments)
    bags.table_weights()[0].copy_(torch.arange(1.0, 6.0)[:, None])
    return bags


def look_up(bags, indices, offsets, per_sample_weights=None):
    """A forward pass from lists."""
    indices, offsets = (
        torch.tensor(part, dtype=torch.int64, device=bags.weights.device) for part in (indices, offsets)
    )
    return bags(indices, offsets, per_sample_weights)


def train_on_ones(bags, *lookups):
    """A forward pass from lists, and a backward pass with a gradient of ones."""
    output = look_up(bags, *lookups)
    output.sum().backward()
    return output


def column(matrix):
    """The one column that all of a matrix's columns equal."""
    assert torch.equal(matrix, matrix[:, :1].expand_as(matrix))
    return matrix[:, 0].tolist()


def rows(bags):
    return column(bags.table_weights()[0])


def train_steps(bags, case, steps):
    """Train on some of a case's steps, and return the last output."""
    return [train(bags, cases.make_passes(case, bags.weights.device, step)) for step in steps][-1][-1]


def state_bits(bags):
    return {name: bits(tensor).cpu().clone() for name, tensor in bags.state_dict().items() if torch.is_tensor(tensor)}


def changed(before, after):
    """The names of the tensors that differ between two results of `state_bits`."""
    assert before.keys() == after.keys()
    return {name for name in before if not torch.equal(before[name], after[name])}


def check_ragged_bags(device, route, training, width=128, longest=130):
    """Small integers, so that every order of summing gives the same bits. One index is bad, and one is skipped."""
    lengths = torch.tensor([1, 0, longest, 2, 3, 0, 1, 2, 0, 77])
    table = torch.randint(-8, 9, (50, width)).float()
    indices, weights = torch.randint(50, (longest + 86,)), torch.randint(1, 4, (longest + 86,)).float()
    indices[5], indices[200] = 50, -1
    bags = hw.nn.EmbeddingBags([(50, width)], pooling="mean", dtype=torch.float16, bounds="warn", device=device)
    bags.table_weights()[0].copy_(table)
    offsets = torch.cat([lengths[:1] * 0, lengths.cumsum(0)])
    with runs_on(route) as calls, torch.set_grad_enabled(training), warnings.catch_warnings():
        warnings.simplefilter("ignore", hw.BoundsWarning)
        out = bags(indices.to(device), offsets.to(device), weights.to(device))
    found = table[indices % 50] * (weights * (indices >= 0))[:, None]
    wanted = torch.stack([bag.sum(0) / max(len(bag), 1) for bag in found.split(lengths.tolist())])
    assert torch.equal(out.detach().cpu(), wanted)
    assert int(bags.faults) == 1
    return calls


def ones_table(device, optimizer=None, **arguments):
    """One table of 5 x 4 ones, under SGD at 0.5 unless told otherwise."""
    bags = hw.nn.EmbeddingBags([(5, 4)], optimizer or hw.optim.SGD(0.5), device=device, **arguments)
    bags.table_weights()[0].fill_(1)
    return bags


def one_lookup(device, row=1):
    return torch.tensor([row], device=device), torch.tensor([0, 1], device=device)
