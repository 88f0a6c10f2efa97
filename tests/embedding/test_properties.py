"""Random modules and batches against float64. The examples are the same on every run."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from halfwide.testing.embedding import cases as bag_cases
from halfwide.testing.embedding.cases import OPTIMIZERS, BagCase
from halfwide.testing.embedding.oracle import Batch
from halfwide.testing.embedding.verdicts import judge_step
from tests.support.checks import runs_on

TYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])


def seeded(runner, on_torch, on_triton):
    """A kernel's example costs a compilation, or a second in the interpreter."""
    examples = on_torch if runner.route == "torch" else on_triton
    unchecked = list(HealthCheck)
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=unchecked
    )


@st.composite
def cases(draw):
    pooling, optimizer = draw(st.sampled_from(["sum", "mean", "none"])), draw(st.sampled_from([*OPTIMIZERS, None]))
    sparse = optimizer is None and draw(st.booleans())
    widths = st.integers(1, 70) | st.sampled_from([128, 160, 513])
    widths = st.just(draw(widths)) if pooling == "none" or sparse else widths
    tables = draw(st.lists(st.tuples(st.integers(1, 40), widths), min_size=1, max_size=3))
    shared = draw(st.lists(st.integers(0, len(tables) - 1), max_size=2))
    features = draw(st.permutations([*range(len(tables)), *shared]))
    ranks = st.tuples(*[st.integers(0, 4)] * draw(st.integers(1, 3)))
    return BagCase(
        tuple(tables),
        optimizer,
        bags=draw(st.integers(1, 9)),
        length=draw(st.integers(1, 6)),
        features=tuple(features),
        batch_sizes=None if pooling == "none" else draw(st.none() | st.tuples(*[ranks] * len(features))),
        pooling=pooling,
        dtype=draw(TYPES),
        out_dtype=draw(TYPES),
        index_dtype=draw(st.sampled_from([torch.int64, torch.int32])),
        weighted=pooling != "none" and draw(st.booleans()),
        repeats=tuple(draw(st.lists(st.integers(1, 140), max_size=min(2, tables[features[0]][0] - 1)))),
        faulty=draw(st.booleans()),
        stochastic_rounding=draw(st.booleans()),
        max_gradient=draw(st.sampled_from([None, 0.5])),
        accumulate=optimizer is not None and draw(st.booleans()),
        sparse=sparse,
        steps=1,
        resumed=optimizer is not None and draw(st.booleans()),
    )


def test_any_module_is_right(bag_runner):
    @seeded(bag_runner, on_torch=200, on_triton=10)
    @given(cases(), st.integers(0, 1000))
    def check(case, seed):
        assert bag_cases.verify(case, bag_runner.device, seed).fault is None

    with runs_on(bag_runner.route):
        check()


@pytest.mark.filterwarnings("ignore::halfwide.BoundsWarning")
@pytest.mark.parametrize("pooling", ["mean", "none"])
def test_any_integers_are_a_batch(pooling, bag_runner, bag_device):
    case = BagCase(((9, 36), (0, 36), (5, 36)), pooling=pooling, bounds="warn")
    integers = st.integers(-2, 12) | st.integers(-(2**63), 2**63 - 1)

    @seeded(bag_runner, on_torch=100, on_triton=10)
    @given(st.lists(integers, min_size=11, max_size=11), st.lists(integers, min_size=7, max_size=7))
    def check(indices, offsets):
        batch = Batch(torch.tensor(indices, device=bag_device), torch.tensor(offsets, device=bag_device))
        passes = [(batch, bag_cases.make_gradient(case, batch))]
        assert judge_step(bag_cases.make_bags(case, bag_device), case.model, passes).fault is None

    check()
