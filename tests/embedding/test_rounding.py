"""How an updated row is rounded to its table's type."""

import itertools
import math

import pytest
import torch

import halfwide as hw
from halfwide.testing.judging import bits

ROWS, WIDTH = 32, 500
HALF = [torch.float16, torch.bfloat16]
FP8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2]


def make_bags(dtype, device, tables=1, **arguments):
    arguments = {"pooling": "none", "seed": 1, "dtype": dtype, "device": device} | arguments
    return hw.nn.EmbeddingBags([(ROWS, WIDTH)] * tables, hw.optim.SGD(lr=1), **arguments)


def rounded(bags, values):
    """What the module stores for these FP32 values: its rows start at zero, and one step of SGD moves them there."""
    device, tables = bags.weights.device, len(bags.table_weights())
    bits(bags.weights).zero_()
    output = bags(torch.arange(ROWS, device=device).repeat(tables), torch.arange(tables * ROWS + 1, device=device))
    output.backward(-torch.as_tensor(values, device=device).expand_as(output))
    return bags.weights.float().view(-1, WIDTH).cpu()


def assert_share(events, chance):
    """Within five standard deviations. The seeds are fixed, so a result never changes from run to run."""
    assert abs(events.double().mean() - chance) <= 5 * math.sqrt(chance * (1 - chance) / events.numel())


def gaps(dtype):
    """Pairs of neighbouring values: normal, at the top of a binade, across the subnormals' end, subnormal, and zero."""
    eps, normal = torch.finfo(dtype).eps, torch.finfo(dtype).smallest_normal
    yield from [(1, 1 + eps), (-3, -3 - 2 * eps), (2 - eps, 2)]
    if dtype != torch.bfloat16:  # whose subnormals are FP32's, which a GPU may flush
        yield from [(normal - normal * eps, normal), (-2 * normal * eps, -3 * normal * eps), (0, normal * eps)]


def check_unbiased(dtype, device):
    bags = make_bags(dtype, device)
    for (inner, outer), chance in zip(gaps(dtype), itertools.cycle([0.25, 1 / 128, 0.875, 0.5]), strict=False):
        stored = rounded(bags, inner + chance * (outer - inner))
        assert set(stored.unique().tolist()) == {inner, outer}
        assert_share(stored == outer, chance)


def check_exact_values_stay(dtype, device):
    every = (
        torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype).float()
    )
    every = every[~(every.abs() < 2**-126) | (every == 0)]
    bags = make_bags(dtype, device)
    for part in every.split(ROWS * WIDTH):
        values = part[torch.arange(ROWS * WIDTH) % len(part)].view(ROWS, WIDTH)
        torch.testing.assert_close(rounded(bags, values), values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALF, ids=str)
def test_stochastic_rounding_is_unbiased(dtype, bag_device):
    check_unbiased(dtype, bag_device)


@pytest.mark.parametrize("dtype", HALF, ids=str)
def test_every_value_of_the_type_stays_as_it_is_with_nan_and_infinity(dtype, bag_device):
    check_exact_values_stay(dtype, bag_device)


@pytest.mark.parametrize("check", [check_unbiased, check_exact_values_stay])
@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_fp8_is_rounded_as_well(dtype, check, device):
    with hw.options(route="torch"):
        check(dtype, device)


@pytest.mark.parametrize("stochastic", [True, False])
@pytest.mark.parametrize("dtype", HALF, ids=str)
def test_a_nan_with_any_bits_stays_a_nan(dtype, stochastic, bag_device):
    """Noise added to the first two would carry into the sign, and truncation would make the others infinite."""
    nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001, 0x7F801000], dtype=torch.int32).view(torch.float32)
    assert rounded(make_bags(dtype, bag_device, stochastic_rounding=stochastic), nans.repeat(WIDTH // 4)).isnan().all()


@pytest.mark.parametrize("dtype", HALF, ids=str)
def test_without_it_rounding_is_to_nearest_even(dtype, bag_device):
    values = torch.randn(ROWS, WIDTH) * torch.logspace(-8, 3, ROWS)[:, None]
    values[0] = 1 + torch.arange(WIDTH) * torch.finfo(dtype).eps / 2  # ties
    stored = rounded(make_bags(dtype, bag_device, stochastic_rounding=False), values)
    assert torch.equal(stored, values.to(dtype).float())


def test_the_noise_is_fresh_for_each_row_column_table_step_and_seed(bag_device):
    def coins(bags):
        return rounded(bags, 1 + 2**-11) > 1

    bags = make_bags(torch.float16, bag_device, tables=2)
    first, second = coins(bags), coins(bags)
    next_seed, far_seed, same_seed = (coins(make_bags(torch.float16, bag_device, 2, seed=s)) for s in (2, 2**32 + 1, 1))
    assert torch.equal(first, same_seed)
    for other in (second, next_seed, far_seed):
        assert_share(first == other, 0.5)
    assert_share(second == next_seed, 0.5)
    assert_share(first[:ROWS] == first[ROWS:], 0.5)
    for down, across in [(0, 1), (0, 2), (0, 4), (0, 64), (1, 0), (2, 0), (1, 1), (1, -1)]:
        assert_share(first == first.roll((down, across), (0, 1)), 0.5)


def test_without_a_seed_it_follows_torch_s_generator():
    def seed_after(number):
        torch.manual_seed(number)
        return int(make_bags(torch.float16, "cpu", seed=None).seed)

    assert seed_after(1) == seed_after(1) != seed_after(2)
