"""State dicts that earlier releases saved, and refusing the wrong ones before anything is lost."""

from pathlib import Path

import pytest
import torch

import halfwide as hw
from tests.support.bags import changed, state_bits, train_on_ones

SAMPLE = Path(__file__).parent.parent / "data" / "bags-v1.pt"
TABLES = [(5, 4), (3, 6)]
ADAM = hw.optim.Adam(0.25, rowwise=True)


def make(tables=TABLES, optimizer=ADAM, **arguments):
    return hw.nn.EmbeddingBags(tables, optimizer, dtype=torch.float16, **arguments)


@pytest.mark.parametrize("assign", [False, True])
def test_version_1_resumes_with_the_same_rounding(assign):
    sample, bags = torch.load(SAMPLE), make(seed=99, device="meta" if assign else "cpu")
    bags.load_state_dict(sample["saved"], assign=assign)
    assert (int(bags.steps), float(bags.learning_rate), int(bags.seed)) == (1, 0.125, 7)
    train_on_ones(bags, [0, 4, 4, 2], [0, 3, 4])
    assert torch.equal(bags.weights, sample["a step later"]["weights"])
    torch.testing.assert_close(dict(bags.state_dict()), sample["a step later"])


@pytest.mark.parametrize(
    ("bags", "edit", "message"),
    [
        (lambda: make([(2, 10), (6, 3)]), {}, r"holds tables of \[\(5, 4\), \(3, 6\)\]"),
        (lambda: make(optimizer=hw.optim.LAMB(rowwise=True)), {}, "another optimizer"),
        (make, {"format": torch.tensor([3])}, "format version 3"),
        (make, {"second_moment": torch.zeros(3)}, r"second_moment has shape \(3,\)"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(bags, edit, message):
    model = torch.nn.ModuleDict({"bags": bags()})
    before = state_bits(model)
    saved = {f"bags.{name}": value for name, value in (torch.load(SAMPLE)["saved"] | edit).items()}
    with pytest.raises(RuntimeError, match=f"nothing was loaded into bags: .*{message}"):
        model.load_state_dict(saved)
    assert not changed(before, state_bits(model))


def test_weights_alone_load_under_another_optimizer():
    saved, bags = torch.load(SAMPLE)["saved"], make(optimizer=hw.optim.SGD())
    own_format = bags.format.clone()
    bags.load_state_dict(saved, strict=False)
    assert torch.equal(bags.weights, saved["weights"])
    assert torch.equal(bags.format, own_format)
