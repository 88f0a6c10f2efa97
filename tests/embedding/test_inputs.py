"""Input in every form that is allowed, and errors for the rest."""

import pytest
import torch

import halfwide as hw
from halfwide.testing.embedding import cases
from halfwide.testing.embedding.cases import BagCase
from halfwide.testing.embedding.verdicts import judge_step
from tests.support.bags import changed, counting_bags, planned_as_large, state_bits
from tests.support.huge_bags import check_huge_tables, huge_case


def strided(tensor):
    return torch.stack([tensor, torch.full_like(tensor, 99)], dim=-1)[..., 0]


def shifted(tensor):
    """Contiguous, but one element past an aligned address."""
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def expanded(tensor):
    return tensor[:1].expand_as(tensor)


FORMS = {
    "strided": (strided, strided, strided, strided),
    "shifted": (shifted, shifted, shifted, shifted),
    "expanded": (expanded, torch.clone, expanded, expanded),
    "int32 indices": (torch.Tensor.int, torch.clone, torch.clone, torch.clone),
    "int32 offsets": (torch.clone, torch.Tensor.int, torch.clone, torch.clone),
    "BF16 weights": (torch.clone, torch.clone, torch.Tensor.bfloat16, torch.clone),
}


@pytest.mark.parametrize("form", FORMS)
def test_another_form_of_input_after_the_usual_one(form, bag_device):
    """The usual call comes first, so that a plan or a kernel that is wrongly reused shows."""
    case = BagCase(((20, 36), (20, 36)), weighted=True)
    bags, ((batch, gradient),) = cases.make_bags(case, bag_device), cases.make_passes(case, bag_device)
    assert judge_step(bags, case.model, [(batch, gradient)]).fault is None
    tensors = zip(FORMS[form], (*batch[:3], gradient), strict=True)
    indices, offsets, weights, gradient = (reform(tensor.detach()) for reform, tensor in tensors)
    batch = batch._replace(indices=indices, offsets=offsets, per_sample_weights=weights.requires_grad_())
    assert judge_step(bags, case.model, [(batch, gradient)]).fault is None


def test_sizes_change_from_call_to_call(bag_device):
    """Triton specialises on integers that are 1 or a multiple of 16, so those come first."""
    bags = cases.make_bags(BagCase(((20, 36),), "rowwise_adagrad"), bag_device)
    for count, length in [(1, 1), (16, 1), (3, 1), (0, 0), (16, 3), (1, 5), (5, 0), (7, 9), (2, 1)]:
        case = BagCase(((20, 36),), bags=count, length=length)
        assert judge_step(bags, case.model, cases.make_passes(case, bag_device)).fault is None, case


@pytest.mark.parametrize(("width", "optimizer"), [(160, "adagrad"), (1, "rowwise_adagrad")], ids=["elements", "rows"])
def test_storage_past_2_to_the_31(width, optimizer, bag_runner):
    if bag_runner.device == "cuda" and torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("it needs 20 GiB of free GPU memory")
    check_huge_tables(huge_case(width, optimizer, torch.float16), bag_runner.device, bag_runner.route)


@pytest.mark.gpu
def test_a_large_batch_s_sort_sees_the_high_bits_of_a_row_s_number():
    with planned_as_large():
        check_huge_tables(huge_case(2, "sgd", torch.float16), "cuda", "triton")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"tables": []}, ValueError, "tables is empty"),
        ({"tables": [(5, 4), (-1, 4)]}, ValueError, r"tables\[1\].*\(-1, 4\)"),
        ({"tables": [(5, 0)]}, ValueError, "width from 1 to 4096"),
        ({"tables": [(5, 4097)]}, ValueError, "4097"),
        ({"tables": [(5.0, 4)]}, TypeError, "integers"),
        ({"features": [0, 2]}, ValueError, "features names table 2"),
        ({"features": [1, 1]}, ValueError, "lacks table 0"),
        ({"pooling": "max"}, ValueError, "pooling.*'max'"),
        ({"pooling": "none"}, ValueError, "one width"),
        ({"dtype": torch.float64}, TypeError, "dtype.*float64"),
        ({"out_dtype": torch.float8_e4m3fn}, TypeError, "out_dtype.*float8"),
        ({"bounds": "none"}, ValueError, "bounds.*'none'"),
        ({"max_gradient": -1}, ValueError, "max_gradient.*-1"),
        ({"seed": 0.5}, TypeError, "seed.*0.5"),
        ({"optimizer": torch.optim.SGD}, TypeError, "optimizer must be"),
        ({"sparse": True}, ValueError, "sparse needs optimizer=None"),
        ({"optimizer": None, "sparse": True}, ValueError, "one width"),
        ({"optimizer": None, "accumulate": True}, ValueError, "accumulate needs"),
        ({"optimizer": None, "dtype": torch.float8_e5m2}, TypeError, "need a fused optimizer"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        hw.nn.EmbeddingBags(**{"tables": [(5, 4), (5, 8)]} | arguments)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda bags: hw.optim.SGD(lr=-1), ValueError, "lr.*-1"),
        (lambda bags: hw.optim.Adagrad(eps=float("nan")), ValueError, "eps.*nan"),
        (lambda bags: hw.optim.Adam(beta2=1), ValueError, "beta2.*below 1"),
        (lambda bags: hw.optim.LARS(eta="0.1"), TypeError, "eta must be a number"),
        (lambda bags: bags.set_learning_rate(float("inf")), ValueError, "learning_rate.*inf"),
        (lambda bags: setattr(bags, "optimizer", hw.optim.Adam()), ValueError, "can't become Adam"),
        (lambda bags: bags.step(), RuntimeError, "accumulate=True"),
    ],
)
def test_bad_settings(change, error, message):
    with pytest.raises(error, match=message):
        change(counting_bags("cpu"))


INDICES, OFFSETS = torch.tensor([0, 1, 2]), torch.tensor([0, 1, 3])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"indices": [0, 1, 2]}, TypeError, "indices must be a tensor"),
        ({"indices": INDICES.float()}, TypeError, "indices.*float32"),
        ({"indices": INDICES[None]}, ValueError, r"indices.*\(1, 3\)"),
        ({"indices": INDICES.to("meta")}, ValueError, "indices is on meta"),
        ({"indices": INDICES[:1].expand(2**31)}, ValueError, "at most"),
        ({"offsets": OFFSETS.short()}, TypeError, "offsets.*int16"),
        ({"offsets": OFFSETS[:0]}, ValueError, "offsets must have"),
        ({"offsets": OFFSETS[:2]}, ValueError, "offsets must have"),
        ({"per_sample_weights": torch.ones(2)}, ValueError, "2 values for 3 indices"),
        ({"per_sample_weights": INDICES}, TypeError, "per_sample_weights.*int64"),
        ({"batch_sizes": [1, 1]}, TypeError, "a list for each feature"),
        ({"batch_sizes": [[2]]}, ValueError, "must hold 2 lists"),
        ({"batch_sizes": [[1, 0], [1]]}, ValueError, "each rank"),
        ({"batch_sizes": [[3], [-1]]}, ValueError, "not negative"),
        ({"batch_sizes": [[1], [2]]}, ValueError, "add up to 3 bags"),
        ({"unique_rows": -1}, ValueError, "unique_rows"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(arguments, error, message):
    bags, good = counting_bags("cpu", features=[0, 0]), {"indices": INDICES, "offsets": OFFSETS}
    bags(**good)  # with a plan in the cache
    before = state_bits(bags)
    with hw.trace() as calls, pytest.raises(error, match=message):
        bags(**good | arguments)
    assert not calls
    assert not changed(before, state_bits(bags))


def test_sample_weights_need_pooling():
    with pytest.raises(ValueError, match="per_sample_weights need"):
        counting_bags("cpu", pooling="none")(INDICES, OFFSETS, torch.ones(3))


def test_weights_that_were_swapped_for_fewer_are_refused():
    bags = counting_bags("cpu")
    bags(INDICES, OFFSETS)
    bags.weights = bags.weights[:8]
    with pytest.raises(ValueError, match="need 20 contiguous elements"):
        bags(INDICES, OFFSETS)
