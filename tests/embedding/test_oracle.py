"""The oracle's bounds are tight enough to catch small faults, planted here in the torch route."""

from dataclasses import replace

import pytest
import torch

import halfwide as hw
from halfwide.embedding.bounds import Faults
from halfwide.embedding.host import reference as cache_reference
from halfwide.embedding.reference import bags as reference
from halfwide.testing.embedding import cases
from halfwide.testing.embedding.cases import OPTIMIZERS, BagCase

PAIR = (20, 36), (7, 36)


def fault_with(monkeypatch, case, plant):
    """`plant` stands in for the update. It is given the real one, which takes the state, the gradient and the rule."""
    stock = reference.update

    def update(layout, state, metadata, gradient, rule):
        plant(lambda state, gradient, rule: stock(layout, state, metadata, gradient, rule), state, gradient, rule)

    monkeypatch.setattr(reference, "update", update)
    return cases.verify(case, "cpu").fault


def loses_a_lookup(update, state, gradient, rule):
    lookups = gradient.lookups
    fewer = lookups._replace(sorted_keys=lookups.sorted_keys[1:], order=lookups.order[1:])
    update(state, gradient._replace(lookups=fewer), rule)


def narrows_the_gradient(update, state, gradient, rule):
    update(state, gradient._replace(values=gradient.values.half().float()), rule)


def rounds_stochastically(update, state, gradient, rule):
    update(state, gradient, rule._replace(stochastic=True))


def moves_an_unread_row(update, state, gradient, rule):
    update(state, gradient, rule)
    state.weights.view(torch.int32)[-1] += 1


def writes_nan(update, state, gradient, rule):
    update(state, gradient, rule)
    state.first_moment[gradient.lookups.sorted_keys[0]] = torch.nan


def scales_the_caller_s_gradient(update, state, gradient, rule):
    update(state, gradient, rule)
    gradient.values.mul_(2)


def counts_two_steps(update, state, gradient, rule):
    update(state, gradient, rule)
    state.steps.add_(1)


@pytest.mark.parametrize(
    ("plant", "case", "finding"),
    [
        (loses_a_lookup, BagCase(PAIR, repeats=(100_000,)), "table 0, the weight [0,"),
        (loses_a_lookup, BagCase(PAIR, None), "table 0, the gradient"),
        (narrows_the_gradient, BagCase(PAIR), "the weight"),
        (rounds_stochastically, BagCase(PAIR, dtype=torch.float16, stochastic_rounding=False), "the weight"),
        (moves_an_unread_row, BagCase(((5000, 4),)), "rows that no bag reads, such as [4999]"),
        (writes_nan, BagCase(PAIR, "rowwise_adagrad"), "is nan"),
        (scales_the_caller_s_gradient, BagCase(PAIR), "the caller's tensors"),
        (counts_two_steps, BagCase(PAIR), "steps went from 0 to 2"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_fault_is_found(plant, case, finding, monkeypatch):
    assert finding in fault_with(monkeypatch, case, plant)


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        (name, setting)
        for name, optimizer in OPTIMIZERS.items()
        for setting, value in vars(optimizer).items()
        if isinstance(value, float) and value
    ],
)
def test_each_hyperparameter_shows_when_it_is_one_percent_off(name, setting, monkeypatch):
    right, stock = OPTIMIZERS[name], hw.nn.EmbeddingBags.forward
    wrong = replace(right, **{setting: 1.01 * getattr(right, setting)})

    def forward(bags, *args, **kwargs):
        bags.optimizer = wrong
        bags.set_learning_rate(wrong.lr)
        output = stock(bags, *args, **kwargs)
        bags.optimizer = right
        bags.set_learning_rate(right.lr)
        return output

    monkeypatch.setattr(hw.nn.EmbeddingBags, "forward", forward)
    assert "where float64 gives" in cases.verify(BagCase(PAIR, name, steps=1, resumed=True), "cpu").fault


def test_a_wrong_output_sample_gradient_and_fault_count_are_found(monkeypatch):
    case = BagCase(PAIR, weighted=True, faulty=True)
    forward, sample_grad = reference.forward, reference.sample_grad

    def scaled(*args):
        result = forward(*args)
        return result._replace(out=result.out * (1 + 2**-16))

    for name, plant, finding in [
        ("forward", scaled, "the output of bag"),
        ("forward", lambda *args: forward(*args[:4], Faults(), *args[5:]), "it counted 0 faults"),
        ("sample_grad", lambda *args: sample_grad(*args).bfloat16().float(), "the gradient of per-sample weight"),
        ("sample_grad", lambda *args: sample_grad(*args) + 1e-30, "a skipped lookup's weight"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(reference, name, plant)
            patch.setattr("halfwide.dispatch.plans.cache", {})
            assert finding in cases.verify(case, "cpu").fault


def test_an_update_that_an_eviction_loses_is_found(monkeypatch):
    prefetch = cache_reference.prefetch

    def forgetful(problem, inputs, *args):
        inputs.host.cache.dirty.zero_()
        prefetch(problem, inputs, *args)

    monkeypatch.setattr(cache_reference, "prefetch", forgetful)
    case = next(case for case in cases.CASES if case.cache and not case.cache_dtype)
    assert "with prefetching" in cases.verify(case, "cpu").fault
