"""A cache whose type is not its tables'."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

import halfwide as hw
from halfwide.testing.embedding.cases import BagCase
from halfwide.testing.judging import bits
from tests.embedding.conftest import interpreting_only, not_interpreted
from tests.support.bags import check_bag_case

FP32, FP16, BF16 = TYPES = torch.float32, torch.float16, torch.bfloat16
MIXES = list(itertools.permutations(TYPES, 2))
ROWS, WIDTH = 32, 500


def mixed_case(dtype, cache_dtype, out_dtype):
    """Some rows find no line, and row 0 is hot enough for the second kernel of the update."""
    types = {"dtype": dtype, "cache_dtype": cache_dtype, "out_dtype": out_dtype}
    tables, locations = ((90, 36), (5, 36)), ("cached", "device")
    return BagCase(tables, "rowwise_adagrad", 3, 18, weighted=True, repeats=(40,), locations=locations, **types)


@pytest.mark.parametrize("out_dtype", TYPES, ids=str)
@pytest.mark.parametrize(("dtype", "cache_dtype"), MIXES, ids=str)
def test_every_mix_is_within_its_bound(dtype, cache_dtype, out_dtype):
    check_bag_case(mixed_case(dtype, cache_dtype, out_dtype), "cpu", "torch")


@pytest.mark.parametrize(("dtype", "cache_dtype"), MIXES, ids=str)
def test_every_mix_stays_on_the_kernels(dtype, cache_dtype, kernel_runner):
    """Each is a set of kernels to compile, so the gradient takes only the third type. Nothing forces the route."""
    (out_dtype,) = set(TYPES) - {dtype, cache_dtype}
    case = replace(mixed_case(dtype, cache_dtype, out_dtype), steps=1 if kernel_runner.target else 2)
    check_bag_case(case, kernel_runner.device, "triton")


@pytest.mark.parametrize("cache_dtype", TYPES, ids=str)
def test_fp8_tables_behind_a_wider_cache(cache_dtype):
    check_bag_case(mixed_case(torch.float8_e4m3fn, cache_dtype, FP32), "cpu", "torch")


def make_bags(device, dtype, cache_dtype=None, rows=ROWS, **arguments):
    """With `cache_dtype`, its cache is one set, which the first 32 rows fill."""
    if cache_dtype:
        arguments |= {"locations": "cached", "cache": hw.Cache(dtype=cache_dtype, sets=1)}
    arguments = {"pooling": "none", "seed": 1, "dtype": dtype, "device": device} | arguments
    with hw.options(target="sm_90"):
        return hw.nn.EmbeddingBags([(rows, WIDTH)], hw.optim.SGD(lr=1), **arguments)


def read(bags, start=0, count=ROWS):
    device = bags.steps.device
    return bags(torch.arange(start, start + count, device=device), torch.tensor([0, count], device=device))


def add(bags, values, count=ROWS):
    output = read(bags, count=count)
    output.backward(-torch.as_tensor(values, device=output.device).expand_as(output))


def assert_share(events, chance):
    assert abs(events.double().mean() - chance) <= 5 * math.sqrt(chance * (1 - chance) / events.numel())


@interpreting_only(1, "dtype,cache_dtype", [(FP16, BF16), (FP32, FP16), (FP16, FP32)])
def test_a_row_is_rounded_to_the_type_of_where_it_lies(dtype, cache_dtype, bag_device):
    """The first 8 rows find no line. Each kind must give the bits of a plain table of its type, noise included."""
    bags = make_bags(bag_device, dtype, cache_dtype, rows=40)
    twins = [make_bags(bag_device, own, rows=40) for own in (dtype, cache_dtype)]
    for twin in twins:
        twin.table_weights()[0].copy_(bags.table_weights()[0])
    change = torch.randn(40, WIDTH)
    for module in (bags, *twins):
        add(module, change, 40)
    assert torch.equal(read(bags, count=40), torch.cat([read(twins[0], 0, 8), read(twins[1], 8)]))


@not_interpreted
def test_an_fp32_cache_keeps_updates_that_the_table_would_lose(bag_device):
    """Each is a quarter of FP16's last place. Saving in between must not cost them either."""
    modules = [make_bags(bag_device, FP16, own, stochastic_rounding=False) for own in (FP32, None)]
    for bags, wanted in zip(modules, (1 + 2**-10, 1), strict=True):
        bags.table_weights()[0].fill_(1)
        for _ in range(3):
            add(bags, 2.0**-12)
            bags.state_dict()
        assert bags.table_weights()[0].unique().tolist() == [wanted]


@interpreting_only(1, "dtype,cache_dtype", [(FP16, FP32), (BF16, FP16)])
def test_writing_back_is_unbiased_and_the_same_by_flush_or_eviction(dtype, cache_dtype, bag_device):
    def coins(seed, evicts):
        bags, gap = make_bags(bag_device, dtype, cache_dtype, rows=2 * ROWS, seed=seed), torch.finfo(dtype).eps
        bags.table_weights()[0].fill_(1)
        add(bags, gap / 4)
        if evicts:
            read(bags, ROWS)
            assert bags.cache_statistics().written_rows == ROWS
        stored = bags.table_weights()[0][:ROWS].float()
        assert stored.unique().tolist() == [1, 1 + gap]
        return stored > 1

    flushed = coins(1, evicts=False)
    assert_share(flushed, 0.25)
    assert torch.equal(flushed, coins(1, evicts=True))
    for other in (coins(2, evicts=False), flushed.roll(1, 0), flushed.roll(1, 1), flushed.roll(8, 1)):
        assert_share(flushed & other, 0.25**2)


@not_interpreted
def test_small_updates_add_up_over_many_evictions(bag_device):
    """Noise that followed only an element's place and value would leave it stuck at its first rounding down."""
    bags, step = make_bags(bag_device, FP16, FP32, rows=2 * ROWS), 2.0**-13
    bags.table_weights()[0].fill_(1)
    for _ in range(64):
        add(bags, step)
        read(bags, ROWS)
    moved = (bags.table_weights()[0][:ROWS].double() - 1) / step
    assert abs(moved.mean() - 64) < 1
    assert moved.std() < 1.2 * 8 * math.sqrt(64 * 1 / 8 * 7 / 8)  # of 64 coins that each move it by 8 steps


def test_evaluating_through_a_narrower_cache_leaves_the_table_alone(bag_device):
    bags = make_bags(bag_device, FP32, FP16, rows=2 * ROWS)
    before = bags.table_weights()[0].clone()
    with torch.no_grad():
        for start in (0, ROWS, 0):
            assert torch.equal(read(bags, start), before[start : start + ROWS].half().float())
    assert torch.equal(bits(bags.table_weights()[0]), bits(before))


@interpreting_only(1, "dtype,cache_dtype", [(FP16, FP32), (FP32, FP16)])
def test_a_write_through_a_view_reaches_a_line_of_another_type(dtype, cache_dtype, bag_device):
    bags = make_bags(bag_device, dtype, cache_dtype)
    add(bags, torch.randn(ROWS, WIDTH))
    wanted = read(bags).detach()
    wanted[3], wanted[5, -1] = 7, 0.5
    (table,) = bags.table_weights()
    table[3], table[5, -1] = 7, 0.5
    found = read(bags)
    assert found[5, -1] == 0.5
    torch.testing.assert_close(found[5], wanted[5], rtol=2**-10, atol=2**-24)  # it may be reread whole
    assert torch.equal(found[torch.arange(ROWS) != 5], wanted[torch.arange(ROWS) != 5])
