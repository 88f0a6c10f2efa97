"""Whatever is called, and in whatever order, a module with host tables gives the bits of one without."""

import contextlib
from dataclasses import replace

import pytest
import torch

import halfwide as hw
from halfwide.testing.embedding import cases
from halfwide.testing.embedding.cases import BagCase
from tests.embedding.conftest import interpreting_only
from tests.support.bags import planned_for_large_tables
from tests.support.cache_machine import (
    MOVES,
    ManyStreams,
    Player,
    assert_same_sights,
    check_early_writes,
    check_pressed,
    check_script,
    make_script,
    script_of,
)
from tests.support.checks import runs_on

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
MIXED = "cached", "device", "host", "cached"
ONE_WIDTH, MANY_WIDTHS = ((90, 8), (9, 8), (12, 8), (70, 8)), ((90, 200), (9, 24), (12, 16), (70, 6))

PLAIN = BagCase(ONE_WIDTH, "rowwise_adagrad", 4, 6, dtype=FP16, locations=MIXED, bounds="warn")
CASES = {
    "widths": replace(PLAIN, tables=MANY_WIDTHS, optimizer="adam", weighted=True, pooling="mean", algorithm="lfu"),
    "plain": PLAIN,
    "fatal": replace(PLAIN, bounds="fatal", index_dtype=torch.int32, sets=2, length=12),
    "accumulating": replace(PLAIN, accumulate=True, algorithm="lfu", sets=3, length=20),
    "shared": BagCase(
        ((0, 8), (150, 8), (0, 8), (9, 8)), "lars", 4, 6, features=(1, 0, 3, 1, 2), pooling="none", locations="cached"
    ),
    "variable": BagCase(
        ((90, 8), (60, 520)),
        "rowwise_lamb",
        length=4,
        features=(1, 0, 1),
        batch_sizes=((1, 2), (0, 3), (4, 0)),
        dtype=BF16,
        out_dtype=BF16,
        repeats=(150, 9),
        locations="cached",
    ),
}


@interpreting_only(1, "name", CASES)
def test_a_random_script(name, bag_runner):
    seeds, length = (1, 12) if bag_runner.target else (2, 100)
    for seed in range(seeds):
        script = script_of("train prefetch train") + make_script(f"{name} {seed}", length)
        check_pressed(check_script(CASES[name], script, bag_runner.device, bag_runner.route))


def test_a_random_script_with_the_plan_of_large_tables(kernel_runner):
    script = script_of("train prefetch train") + make_script(0, 8 if kernel_runner.target else 300)
    with planned_for_large_tables(), hw.options(route="triton"):
        check_pressed(check_script(PLAIN, script, kernel_runner.device, "triton"))


def test_old_dirty_lines_of_large_tables_are_written_early(kernel_runner):
    with planned_for_large_tables():
        check_early_writes(BagCase(((90, 8),), locations="cached"), kernel_runner.device)


@pytest.mark.parametrize("locations", ["host", ("host", "device", "device", "host")], ids=str)
def test_host_tables_without_a_cache(locations):
    check_script(replace(CASES["widths"], locations=locations), make_script(0, 80), "cpu", "torch")


@pytest.mark.parametrize("optimizer", cases.OPTIMIZERS)
def test_every_optimizer_on_64_ways(optimizer):
    case = BagCase(MANY_WIDTHS, optimizer, 4, 14, dtype=BF16, max_gradient=1.5, locations=MIXED)
    with hw.options(target="gfx942", route="torch"):
        check_pressed(check_script(case, make_script(optimizer, 50), "cpu", "torch"))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2], ids=str)
def test_fp8_tables(dtype, device):
    with hw.options(route="torch"):
        check_pressed(check_script(replace(PLAIN, dtype=dtype), make_script(str(dtype), 50), device, "torch"))


@pytest.mark.parametrize("between", [name for name in MOVES if name not in ("forward", "backward")])
def test_anything_can_come_between_a_forward_and_its_backward(between, device):
    """Four times over, since a move has several forms."""
    script = script_of(f"train prefetch forward prefetch {between} backward train " * 4)
    check_script(PLAIN, script, device, "triton" if device == "cuda" else "torch")


def test_a_backward_long_after_its_lines_were_given_up(device):
    script = script_of("forward forward " + "evaluate " * 20 + "backward train backward")
    check_pressed(check_script(PLAIN, script, device, "triton" if device == "cuda" else "torch"))


@pytest.mark.parametrize("op", ["prefetch", "update"])
def test_the_routes_can_share_a_cache(op, kernel_runner):
    script, case = script_of("train prefetch forward prefetch backward flush train"), replace(PLAIN, weighted=True)
    with hw.options(avoid={f"embedding_{op}": "triton"}), hw.trace() as calls:
        modules = (cases.make_bags(own, kernel_runner.device) for own in (case, case.on_device))
        assert_same_sights(script, *(Player(bags, case).play(script) for bags in modules))
    assert {call.op for call in calls if call.route == "torch"} == {f"embedding_{op}"}


@interpreting_only(1, "dtype,cache_dtype,algorithm", [(FP16, FP32, "lru"), (FP32, BF16, "lfu"), (BF16, FP16, "lru")])
def test_flushing_or_looking_changes_no_later_number(dtype, cache_dtype, algorithm, bag_runner):
    case = replace(PLAIN, dtype=dtype, cache_dtype=cache_dtype, algorithm=algorithm)
    looks = dict.fromkeys(("flush", "read", "save"), 3)
    work = {name: MOVES[name] for name in ("prefetch", "train", "forward", "backward", "evaluate")}
    script = script_of("train read train") + make_script(algorithm, 6 if bag_runner.target else 150, work | looks)
    blind = [move for move in script if move.name not in looks]
    with runs_on(bag_runner.route):
        looking, unseen = (Player(cases.make_bags(case, bag_runner.device), case).play(s) for s in (script, blind))
    kept = [seen for move, seen in zip(script, looking, strict=False) if move.name not in looks]
    assert_same_sights(blind, [*kept, looking[-1]], unseen)


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["triton", "torch"])
@pytest.mark.parametrize("name", ["plain", "widths", "accumulating"])
def test_callers_on_many_streams(name, route):
    # The moves that wait for the device are left out of the first script, so that the host runs far ahead.
    unhindered = {name: MOVES[name] for name in ("prefetch", "train", "forward", "backward", "evaluate", "flush")}
    with hw.options(route=route):
        for seed, moves in enumerate([unhindered | {"read": 1, "write": 1, "write_to_old_view": 1}, MOVES]):
            check_pressed(check_script(CASES[name], make_script(seed, 300, moves), "cuda", route, ManyStreams(seed)))


@pytest.mark.gpu
@pytest.mark.parametrize(("algorithm", "large"), [("lru", False), ("lru", True), ("lfu", False)])
def test_batches_that_fill_the_gpu(algorithm, large):
    """Only here do many programs claim rows and lines at once."""
    tables = (400_000, 128), (50, 128), (9000, 128), (30_000, 128)
    case = replace(PLAIN, tables=tables, bags=3000, length=12, sets=1200, algorithm=algorithm)
    moves = {name: MOVES[name] for name in ("prefetch", "train", "forward", "backward", "evaluate", "flush")}
    with planned_for_large_tables() if large else contextlib.nullcontext():
        check_pressed(check_script(case, make_script(0, 100, moves), "cuda", "triton", ManyStreams(0)))
