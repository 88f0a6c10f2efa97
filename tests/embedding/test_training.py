"""Training over several steps: autograd, reruns, accumulation, and saving and resuming."""

import copy
import io
import pickle
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import halfwide as hw
from halfwide.testing.embedding import cases
from halfwide.testing.embedding.cases import OPTIMIZERS, BagCase
from halfwide.testing.embedding.verdicts import judge_step, train
from halfwide.testing.judging import bits
from tests.support.bags import changed, column, counting_bags, look_up, rows, state_bits, train_on_ones, train_steps

PAIR = (20, 36), (7, 36)


@pytest.mark.filterwarnings("ignore:Input #0 requires gradient and is not a double")
@pytest.mark.parametrize("pooling", ["sum", "mean"])
def test_gradcheck_of_per_sample_weights(pooling, bag_device):
    """Small whole numbers in bags of 2, 0 and 4 make FP32 exact, and the output is linear, so any step will do."""
    bags = hw.nn.EmbeddingBags([(5, 2)], hw.optim.SGD(lr=0), pooling=pooling, device=bag_device)
    bags.weights.copy_(torch.arange(-3.0, 7.0))
    weights = torch.tensor([1.0, -2, 3, 0, 5, 2], device=bag_device, requires_grad=True)

    def output(weights):
        return look_up(bags, [4, 1, 1, -1, 0, 1], [0, 2, 2, 6], weights)

    # GPUs may divide by a length to within two places.
    assert torch.autograd.gradcheck(output, weights, eps=1, atol=0, rtol=2**-19 * (pooling == "mean"))


def test_a_gradient_that_nobody_wants_is_not_computed(bag_device):
    bags = counting_bags(bag_device)
    with hw.trace() as calls:
        train_on_ones(bags, [1, 2], [0, 2], torch.tensor([2.0, 3.0], device=bag_device))
    assert [call.op for call in calls] == ["embedding_forward", "embedding_update"]
    assert rows(bags) == [1, 0, 0, 4, 5]


def test_a_forward_pass_alone_changes_nothing(bag_device):
    bags = counting_bags(bag_device, hw.optim.Adam())
    before = state_bits(bags)
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad):
        with mode():
            assert column(look_up(bags, [1, 2], [0, 2])) == [5]
    assert not changed(before, state_bits(bags))
    train_on_ones(bags, [1, 2], [0, 2])  # nothing that inference mode made is in the way
    assert bags.steps == 1


def test_two_forward_passes_make_one_update_at_the_later_one_s_rate(bag_device):
    bags = counting_bags(bag_device)
    first = look_up(bags, [1], [0, 1])
    bags.set_learning_rate(torch.tensor(0.25))
    second = look_up(bags, [3], [0, 1])
    bags.set_learning_rate(100)
    (first + second).sum().backward()
    assert (rows(bags), bags.steps) == ([1, 1.75, 3, 3.75, 5], 1)


def test_a_replaced_optimizer_takes_effect(bag_device):
    case = BagCase(PAIR, "adam")
    bags = cases.make_bags(case, bag_device)
    train_steps(bags, case, [0])
    bags.optimizer = replace(bags.optimizer, beta1=0.5, eps=0.3, weight_decay=0.4)
    assert judge_step(bags, case.model, cases.make_passes(case, bag_device)).fault is None


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "sgd"])
def test_a_zero_row_with_a_zero_gradient_and_no_eps_stays_zero(name, bag_device):
    optimizer = OPTIMIZERS[name] if name == "lars" else replace(OPTIMIZERS[name], eps=0)
    case = BagCase(PAIR, optimizer)
    bags = cases.make_bags(case, bag_device)
    bags.weights.zero_()
    train(bags, [(batch, gradient.zero_()) for batch, gradient in cases.make_passes(case, bag_device)])
    assert not any(tensor.any() for tensor in (bags.weights, *bags.table_states()[0]))


def test_adam_is_torch_s_adamw_when_every_row_is_read(bag_device):
    """This holds the oracle's formula, too, to something outside this library."""
    bags = counting_bags(bag_device, hw.optim.Adam(lr=0.1, weight_decay=0.3))
    table = bags.table_weights()[0].double().requires_grad_()
    adamw = torch.optim.AdamW([table], lr=0.1, weight_decay=0.3)
    for _ in range(4):
        gradient = torch.randn(5, 4).to(bag_device)
        look_up(bags, range(5), range(6)).backward(gradient)
        table.grad = gradient.double()
        adamw.step()
    # In FP32, 1 - 0.999 is off by up to 2^-14 of itself, and four steps move a weight by about 0.4.
    torch.testing.assert_close(bags.table_weights()[0].double(), table.detach(), rtol=0, atol=0.4 * 2**-14)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_reruns_have_the_same_bits_with_hot_rows(dtype, bag_runner, bag_device):
    """Sample weights make the sums inexact, so that their order shows."""
    interpreted = bag_runner.target is not None
    repeats = (150,) if interpreted else (200_000, 5000, 40) if bag_device == "cuda" else (5000, 300, 40)
    case = BagCase(PAIR, "rowwise_adagrad", dtype=dtype, weighted=True, repeats=repeats)
    results = []
    for threads in (1, 2) if bag_device == "cpu" else (1,) * 10:
        torch.set_num_threads(threads)
        bags, passes = cases.make_bags(case, bag_device), cases.make_passes(case, bag_device)
        (output,) = train(bags, passes)
        extras = {"output": output, "sample gradient": passes[0][0].per_sample_weights.grad}
        results.append(state_bits(bags) | {name: bits(tensor) for name, tensor in extras.items()})
    assert not any(changed(results[0], result) for result in results[1:])


def through_a_file(bags, case):
    file = io.BytesIO()
    torch.save(bags.state_dict(), file)
    file.seek(0)
    fresh = cases.make_bags(case, bags.weights.device, seed=99)
    fresh.load_state_dict(torch.load(file))
    return fresh


@pytest.mark.parametrize(
    "resume",
    [through_a_file, lambda bags, case: copy.deepcopy(bags), lambda bags, case: pickle.loads(pickle.dumps(bags))],
    ids=["state_dict", "deepcopy", "pickle"],
)
def test_resuming_equals_not_stopping(resume, bag_device):
    """Adam needs the step count, and FP16 the seed."""
    case = BagCase(PAIR, "adam", dtype=torch.float16)
    bags = cases.make_bags(case, bag_device)
    train_steps(bags, case, [0])
    bags.set_learning_rate(0.07)
    resumed = resume(bags, case)
    assert torch.equal(train_steps(bags, case, [1, 2]), train_steps(resumed, case, [1, 2]))
    assert not changed(state_bits(bags), state_bits(resumed))
    assert resumed.steps == 3


def test_accumulated_batches_may_differ_in_size_and_in_having_weights(bag_device):
    case = BagCase(PAIR, "adam", pooling="mean", max_gradient=0.5, accumulate=True)
    shapes = replace(case, bags=2), replace(case, weighted=True, repeats=(70,)), replace(case, bags=0)
    passes = [cases.make_passes(shape, bag_device)[0] for shape in shapes]
    assert judge_step(cases.make_bags(case, bag_device), case.model, passes).fault is None


def test_accumulation_keeps_its_own_copies_and_applies_them_once(bag_device):
    bags = counting_bags(bag_device, accumulate=True)
    indices, offsets = torch.tensor([1], device=bag_device), torch.tensor([0, 1], device=bag_device)
    weights, gradient = torch.ones(1, device=bag_device), torch.ones(1, 4, device=bag_device)
    for _ in range(2):  # as a loader does that refills its buffers
        bags(indices, offsets, weights).backward(gradient)
        for tensor in (indices, weights, gradient):
            tensor += 1
    for _ in range(2):
        bags.step()
        assert (rows(bags), bags.steps) == ([1, 1, -1, 4, 5], 1)


@pytest.mark.parametrize("sparse", [False, True])
def test_an_ordinary_gradient_adds_up_and_trains_with_torch_s_optimizers(sparse, bag_device):
    bags = counting_bags(bag_device, None, sparse=sparse)
    table = bags.table_weights()[0].detach().clone().requires_grad_()
    for indices in ([1, 4, 1], [4, 0, 0]):
        train_on_ones(bags, indices, [0, 3])
        F.embedding_bag(torch.tensor([indices], device=bag_device), table, mode="sum").sum().backward()
    assert bags.weights.grad.is_sparse == sparse
    assert torch.equal(bags.weights.grad.to_dense().view(5, 4), table.grad)
    torch.optim.SGD(bags.parameters(), lr=1).step()
    assert rows(bags) == [-1, 0, 3, 4, 3]


@pytest.mark.parametrize("unique_rows", [2, 3])
def test_unique_rows_bounds_a_sparse_gradient_s_entries(unique_rows, bag_device):
    bags = counting_bags(bag_device, None, sparse=True)
    indices, offsets = torch.tensor([4, 1, 4, 4, 1], device=bag_device), torch.tensor([0, 5], device=bag_device)
    bags(indices, offsets, unique_rows=unique_rows).sum().backward()
    assert bags.weights.grad._nnz() <= unique_rows
    assert column(bags.weights.grad.to_dense()) == [0, 2, 0, 0, 3]
