"""Every pair of things that trainers do meets in some loop. Each loop matches float64, or is refused unwritten."""

import functools
import itertools
import random

import pytest
import torch

from tests.loops.training import Loop, check_loop
from tests.support.ranks import run_on_two

CHOICES = {
    "tables": ("fused", "accumulate", "TableOptimizer", "parameter"),
    "cached": (False, True),
    "autocast": (None, torch.bfloat16, torch.float16),
    "scaler": (False, True),
    "microbatches": (1, 2),
    "checkpoint": (None, "reentrant", "plain", "selective"),
    "shared": (False, True),
    "partial": (False, True),
    "main_grad": (False, True),
    "restart": (None, "copy", "resume"),
}

# Compiling takes seconds, so these are chosen by hand.
COMPILED = [
    Loop("fused", autocast=torch.bfloat16, microbatches=2, shared=True, partial=True, main_grad=True, compiled=True),
    Loop("TableOptimizer", autocast=torch.float16, scaler=True, checkpoint="selective", shared=True, compiled=True),
]
ON_TWO_RANKS = [
    *(Loop(tables, ranks=ranks) for tables in ("fused", "TableOptimizer") for ranks in ("DDP", "FSDP2")),
    Loop("accumulate", cached=True, ranks="DDP"),
    Loop("fused", compiled=True, ranks="DDP"),
    Loop("parameter", False, torch.float16, True, 2, "plain", shared=True, restart="resume", ranks="DDP"),
    Loop("parameter", False, torch.bfloat16, False, 2, "reentrant", shared=True, restart="resume", ranks="FSDP2"),
]


def is_possible(loop):
    """torch allows one whole pass through these two checkpoints, and a host table is no parameter."""
    is_one_pass = loop.checkpoint in ("reentrant", "selective")
    return not (loop.partial and is_one_pass) and not (loop.cached and loop.tables == "parameter")


def covering_loops():
    """Seeded draws, kept while they bring a new pair. A refused loop runs too little to count for its other pairs."""
    chance, seen, loops = random.Random(0), set(), []

    def new_pairs(loop):
        names = ("tables", "scaler") if loop.refusal else CHOICES
        return set(itertools.combinations([(name, getattr(loop, name)) for name in names], 2)) - seen

    drawn = [Loop(**{name: chance.choice(own) for name, own in CHOICES.items()}) for _ in range(400)]
    possible = list(filter(is_possible, drawn))
    while new_pairs(best := max(possible, key=lambda loop: len(new_pairs(loop)))):
        seen |= new_pairs(best)
        loops.append(best)
    return loops


@pytest.mark.usefixtures("stock_torch")
@pytest.mark.parametrize("loop", covering_loops() + COMPILED, ids=str)
def test_on_one_rank(loop, device):
    check_loop(loop, device)


def on_the_cpu(loop, folder):
    check_loop(loop, "cpu")


@pytest.mark.stress
def test_on_two_ranks(tmp_path):
    scenarios = {f"loop-{number}": functools.partial(on_the_cpu, loop) for number, loop in enumerate(ON_TWO_RANKS)}
    check = run_on_two(tuple, scenarios, tmp_path)
    for name in scenarios:
        check(name)
