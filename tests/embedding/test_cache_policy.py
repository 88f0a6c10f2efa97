"""Which rows the cache keeps, writes and counts, against a model of the manual."""

import gc
import random

import pytest
import torch

import halfwide as hw
from tests.embedding.conftest import interpreting_only, not_interpreted
from tests.support.bags import look_up, train_on_ones
from tests.support.cache_model import LONGEST_HOLD, MOST_COUNTED, lines_of
from tests.support.cache_policy import check_policy

BLOCK = 32  # the ways of a CPU's cache, and of an NVIDIA GPU's
GUESTS = 8  # of those, the ones that LFU gives to any row


def cached(device, width=8, **cache):
    """One table. Its cache is of one set of 32 ways unless it is told otherwise."""
    with hw.options(target="sm_90"):
        cache = hw.Cache(**{"sets": 1} | cache)
        return hw.nn.EmbeddingBags([(2000, width)], hw.optim.SGD(lr=1), locations="cached", cache=cache, device=device)


def block(number):
    """A batch that fills a set."""
    return list(range(number * BLOCK, (number + 1) * BLOCK)), [0, BLOCK]


def prefetch(bags, *lookups):
    bags.prefetch(*(torch.as_tensor(part, device=bags.steps.device) for part in lookups))


def evaluate(bags, *lookups):
    with torch.no_grad():
        return look_up(bags, *lookups)


def kept(bags):
    return sorted(key for lines in lines_of(bags) for key in lines)


@interpreting_only(2, "algorithm,shape", [("lru", (3, 32)), ("lfu", (2, 64)), ("lru", (2, 64)), ("lfu", (3, 32))])
def test_lines_and_statistics_follow_the_model(algorithm, shape, bag_runner):
    target = "gfx942" if shape[1] == 64 else "gfx1100"
    cache, moves = hw.Cache(algorithm=algorithm, sets=shape[0]), 6 if bag_runner.target else 300
    assert check_policy(bag_runner.device, bag_runner.route, cache, moves, built_for=target).cache_shape == shape


def test_a_set_takes_the_best_of_many_times_more_rivals_than_ways(bag_device):
    bags, rows = cached(bag_device, algorithm="lfu"), random.Random(0).sample(range(2000), 300)
    evaluate(bags, rows + rows[:20], [0, 320])
    assert kept(bags) == sorted(rows[:20] + sorted(rows[20:])[-12:])
    assert bags.cache_statistics() == (1, 320, 300, 300, 268, 268, 1, 0, (300,))


def test_lfu_gives_rare_rows_a_line_and_keeps_the_common_ones(bag_device):
    bags = cached(bag_device, algorithm="lfu")
    evaluate(bags, block(0)[0] * 3, [0, 3 * BLOCK])
    for first in (100, 200):
        evaluate(bags, range(first, first + GUESTS), [0, GUESTS])
        assert kept(bags) == [*range(GUESTS, BLOCK), *range(first, first + GUESTS)]
    assert bags.cache_statistics().unplaced_lookups == 0


@interpreting_only(1, "end", ["backward", "dropped graph"])
def test_lines_are_held_until_their_batch_ends(end, bag_device):
    bags = cached(bag_device)
    prefetch(bags, *block(0))
    output = look_up(bags, *block(0))
    evaluate(bags, *block(1))
    assert kept(bags) == block(0)[0]
    if end == "backward":
        output.sum().backward()
    else:
        del output
    evaluate(bags, *block(2))
    assert kept(bags) == block(2)[0]


def test_a_hold_ends_by_itself(device):
    bags = cached(device)
    output = look_up(bags, *block(0))
    for number in range(1, LONGEST_HOLD + 1):
        evaluate(bags, *block(number))
    assert kept(bags) == block(0)[0]
    evaluate(bags, *block(1))
    assert kept(bags) == block(1)[0]
    assert output.requires_grad


def test_a_batch_that_raises_holds_nothing():
    bags = hw.nn.EmbeddingBags([(99, 8)], locations="cached", cache=hw.Cache(sets=1), bounds="fatal")
    with pytest.raises(IndexError):
        look_up(bags, [*block(0)[0], 99], [0, BLOCK + 1])
    gc.collect()
    evaluate(bags, *block(1))
    assert kept(bags) == block(1)[0]


@not_interpreted
def test_a_second_prefetch_is_launched_behind_the_first_one_s_forward(bag_device):
    bags = cached(bag_device, sets=4)
    with hw.trace() as calls:
        for number in range(2):
            prefetch(bags, *block(number))
        for number in range(3):
            train_on_ones(bags, *block(number))
    order = "prefetch forward prefetch update forward update prefetch forward update"
    assert [call.op.removeprefix("embedding_") for call in calls] == order.split()
    assert bags.cache_statistics().batches == 3


def test_a_loader_may_refill_its_buffers_once_prefetch_returns(device):
    bags, offsets = cached(device, sets=4), torch.tensor([0, BLOCK], device=device)
    indices = torch.arange(BLOCK, device=device)
    for _ in range(2):
        bags.prefetch(indices, offsets)
        indices += BLOCK
    rows = bags.cached_rows()
    assert sorted(rows[rows >= 0].tolist()) == list(range(2 * BLOCK))


def test_a_stray_prefetch_does_not_put_the_pipeline_out_of_step(device):
    bags, offsets = cached(device), torch.tensor([0, BLOCK], device=device)
    stray, *batches = torch.arange(3 * BLOCK, device=device).split(BLOCK)
    bags.prefetch(stray, offsets)
    for indices in batches:
        bags.prefetch(indices, offsets)
        bags(indices, offsets).sum().backward()
    assert kept(bags) == block(2)[0]


@pytest.mark.parametrize("evicted", [2, BLOCK])
def test_wide_dirty_rows_are_written_whether_or_not_they_can_be_staged(evicted, bag_device):
    """The staging buffer follows the lookups. Of rows of 1 KiB it holds 2 here."""
    bags = cached(bag_device, width=256)
    (table,) = bags.table_weights()
    wanted = table.clone()
    train_on_ones(bags, range(evicted), [0, evicted])
    wanted[:evicted] -= 1
    assert torch.equal(evaluate(bags, range(BLOCK, 2 * BLOCK), range(BLOCK + 1)), wanted[BLOCK : 2 * BLOCK])
    assert torch.equal(table, wanted)


def test_a_hundred_batches_may_wait():
    bags = cached("cpu")
    for _ in range(100):
        prefetch(bags, *block(0))
    with pytest.raises(RuntimeError, match="100"):
        prefetch(bags, *block(0))
    evaluate(bags, *block(0))
    prefetch(bags, *block(0))
    bags.reset_cache_states()
    for _ in range(100):
        prefetch(bags, *block(0))


def test_only_dirty_lines_are_written(bag_device):
    """A mark that is slipped into the table behind the cache's back survives only where no line is written over it."""
    bags = cached(bag_device)
    (table,) = bags.table_weights()
    for leave in (bags.flush, lambda: evaluate(bags, *block(1))):
        evaluate(bags, *block(0))
        train_on_ones(bags, [3, 4], [0, 2])
        bags.cache_statistics(reset=True)
        table.fill_(99)
        leave()
        assert bags.cache_statistics().written_rows == 2
        assert (table != 99).any(1).nonzero()[:, 0].tolist() == [3, 4]


def test_a_second_flush_writes_nothing_and_the_lines_stay(bag_device):
    bags = cached(bag_device)
    train_on_ones(bags, *block(0))
    bags.flush()
    bags.flush()
    bags.table_weights()
    evaluate(bags, *block(0))
    statistics = bags.cache_statistics()
    assert (statistics.written_rows, statistics.missed_rows, statistics.hit_rate) == (BLOCK, BLOCK, 0.5)


@not_interpreted
def test_resetting_forgets_updates_and_keeps_the_statistics(bag_device):
    bags = cached(bag_device)
    before = bags.table_weights()[0].clone()
    train_on_ones(bags, *block(0))
    statistics = bags.cache_statistics()
    bags.reset_cache_states()
    assert kept(bags) == []
    assert torch.equal(bags.table_weights()[0], before)
    assert bags.cache_statistics(reset=True) == statistics
    assert bags.cache_statistics() == (*[0] * 8, (0,))


@not_interpreted
def test_the_counters_are_a_copy_of_the_statistics(bag_device):
    bags = cached(bag_device)
    train_on_ones(bags, [*range(40), 0, -1], [0, 42])
    counters = bags.cache_counters()
    train_on_ones(bags, *block(5))
    assert (counters.dtype, counters.device.type) == (torch.int64, bag_device)
    assert counters.tolist() == [1, 41, 40, 40, 8, 9, 1, 0, 40]


@not_interpreted
def test_a_cache_as_large_as_its_tables_never_evicts(bag_device):
    tables, places = [(101, 8), (50, 8), (123, 8)], ["cached", "host", "cached"]
    bags = hw.nn.EmbeddingBags(tables, locations=places, cache=hw.Cache(load_factor=1), device=bag_device)
    for _ in range(2):
        train_on_ones(bags, [*range(101), *range(123)], [0, 101, 101, 224])
    statistics = bags.cache_statistics()
    assert (statistics.missed_by_table, statistics.unplaced_rows, statistics.written_rows) == ((101, 0, 123), 0, 0)


@pytest.mark.parametrize("stride", [1, 8, 64, 100, 128, 4096])
def test_strided_rows_spread_over_the_sets(stride):
    """They would fill half of the lines. A plain remainder would put those of a stride of 64 all in one set."""
    bags = hw.nn.EmbeddingBags([(1024 * stride, 1)], locations="cached", cache=hw.Cache(sets=64), device="meta")
    evaluate(bags.to_empty(device="cpu"), range(0, 1024 * stride, stride), [0, 1024])
    assert bags.cache_statistics().unplaced_rows < 10


def test_counts_saturate(bag_device):
    """The last newcomers reach the limit too, and so win the tie."""
    bags = cached(bag_device, algorithm="lfu")
    bags._cache.tensors.row_counts[: 2 * BLOCK] = MOST_COUNTED - 1
    evaluate(bags, block(1)[0] * 3, [0, 3 * BLOCK])
    evaluate(bags, *block(2))
    assert kept(bags) == block(1)[0][GUESTS:] + block(2)[0][-GUESTS:]
    evaluate(bags, *block(0))
    assert kept(bags) == block(0)[0]


@interpreting_only(1, "clock", [2**30 - 3, 2**31 - 3])
def test_the_clock_may_wrap(clock, bag_device):
    bags = cached(bag_device)
    bags._cache.tensors.clock.fill_(clock)
    for start in range(96, 0, -16):
        evaluate(bags, range(start, start + 16), [0, 16])
        assert kept(bags) == list(range(start, min(start + BLOCK, 112)))


@pytest.mark.parametrize(
    ("cache", "target", "shape"),
    [
        (None, None, (7, 32)),
        (hw.Cache(), "gfx942", (4, 64)),
        (hw.Cache(load_factor=1e-9), "gfx1201", (1, 32)),
        (hw.Cache(sets=50), "gfx90a", (50, 64)),
        (hw.Cache(sets=50, max_bytes=3 * 32 * 20 * 4 + 99), None, (3, 32)),
        (hw.Cache(load_factor=1, dtype=torch.float16, max_bytes=3 * 32 * 20 * 4), None, (6, 32)),
    ],
)
def test_the_shape_counts_only_cached_tables(cache, target, shape):
    with hw.options(target=target):
        tables, places = [(600, 8), (9000, 64), (400, 20)], ["cached", "host", "cached"]
        assert hw.nn.EmbeddingBags(tables, locations=places, cache=cache, device="cpu").cache_shape == shape
