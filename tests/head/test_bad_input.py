"""Each mistake gets an error that names it, before anything runs or is written."""

import math

import pytest
import torch

import halfwide as hw
from tests.support.checks import rand

TOKENS, VOCABULARY, FEATURES = 4, 10, 8


def targets(*values, dtype=torch.int64):
    return torch.tensor([0] * (TOKENS - len(values)) + list(values), dtype=dtype)


def lora(a=(2, FEATURES), b=(VOCABULARY, 2), scaling=1.0, input=None):
    return hw.LoRA(torch.ones(a), torch.ones(b), scaling, input)


MISTAKES = [
    ({"hidden": [[1.0]]}, TypeError, "hidden"),
    ({"hidden": torch.ones(TOKENS, FEATURES)}, TypeError, "hidden must be float16 or bfloat16"),
    ({"hidden": rand(TOKENS, FEATURES, dtype=torch.float16)}, TypeError, "same dtype"),
    ({"hidden": rand(TOKENS, 9)}, ValueError, "9 features"),
    ({"hidden": rand()}, ValueError, "hidden"),
    ({"weight": rand(FEATURES)}, ValueError, "weight"),
    ({"weight": rand(0, FEATURES), "main_grad": None}, ValueError, "vocabulary"),
    ({"weight": rand(VOCABULARY, FEATURES, device="meta")}, ValueError, "weight is on meta"),
    ({"targets": [0] * TOKENS}, TypeError, "targets"),
    ({"targets": targets(dtype=torch.float32)}, TypeError, "targets must be int64 or int32"),
    ({"targets": targets(dtype=torch.bool)}, TypeError, "targets"),
    ({"targets": targets()[:, None]}, ValueError, r"targets must have shape \(4,\)"),
    ({"targets": targets().to("meta")}, ValueError, "targets is on meta"),
    ({"targets": targets(VOCABULARY)}, ValueError, "targets .* got 10 for token 3"),
    ({"targets": targets(-1, dtype=torch.int32)}, ValueError, "got -1"),
    ({"targets": targets(2**32 + 1)}, ValueError, "got 4294967297"),
    ({"targets": targets(2**32 - 100)}, ValueError, "got 4294967196"),  # its low half is ignore_index
    ({"targets": targets(-100), "ignore_index": -1}, ValueError, "got -100"),
    ({"targets": targets(7), "vocab_size": 7}, ValueError, r"\[0, 7\)"),
    ({"bias": torch.ones(VOCABULARY - 1)}, ValueError, "bias"),
    ({"bias": torch.ones(VOCABULARY, dtype=torch.float64)}, TypeError, "bias"),
    *(({"temperature": value}, ValueError, "temperature") for value in (0, -1.0, math.inf, math.nan)),
    *(
        ({"temperature": torch.tensor([1, 1, 1, v])}, ValueError, "temperature .* token 3")
        for v in (0.0, -1.0, math.inf)
    ),
    ({"temperature": torch.tensor(math.nan)}, ValueError, "temperature"),
    ({"temperature": torch.ones(TOKENS + 1)}, ValueError, "temperature must have shape"),
    ({"temperature": torch.ones(TOKENS, dtype=torch.int64)}, TypeError, "temperature"),
    ({"temperature": torch.ones(TOKENS, requires_grad=True)}, ValueError, "temperature gets no gradient"),
    ({"temperature": "hot"}, TypeError, "temperature"),
    *(({"softcap": value}, ValueError, "softcap") for value in (0.0, -3.0, math.inf)),
    ({"scale": None}, TypeError, "scale"),
    ({"ignore_index": 0.5}, TypeError, "ignore_index"),
    *(({"vocab_size": value}, ValueError, "vocab_size") for value in (0, -1, VOCABULARY + 1)),
    ({"vocab_size": 7.0}, TypeError, "vocab_size"),
    ({"shard_sizes": [VOCABULARY]}, ValueError, "needs a group"),
    ({"lora": torch.ones(2, 2)}, TypeError, "lora"),
    ({"lora": lora(a=(2, 9))}, ValueError, r"lora\.a"),
    ({"lora": lora(a=(0, FEATURES), b=(VOCABULARY, 0))}, ValueError, "rank"),
    ({"lora": lora(b=(2, VOCABULARY))}, ValueError, r"lora\.b"),
    ({"lora": lora(scaling="2")}, TypeError, r"lora\.scaling"),
    ({"lora": lora(input=rand(TOKENS, 9))}, ValueError, r"lora\.input"),
    ({"main_grad": rand(VOCABULARY, FEATURES)}, TypeError, "main_grad must be float32"),
    ({"main_grad": torch.ones(FEATURES, VOCABULARY)}, ValueError, "main_grad must have"),
    ({"main_grad": torch.ones(FEATURES).expand(VOCABULARY, -1)}, ValueError, "overlap"),
    ({"main_grad": "yes"}, TypeError, "main_grad"),
    ({"weight": rand(VOCABULARY, FEATURES)}, ValueError, "weight does not require"),
]
OWN_MISTAKES = [
    (hw.cross_entropy, {"reduction": "batchmean"}, ValueError, "reduction"),
    *((hw.cross_entropy, {"label_smoothing": v}, ValueError, "label_smoothing") for v in (-0.1, 1.5, math.nan)),
    *((hw.cross_entropy, {"z_loss": value}, ValueError, "z_loss") for value in (-1e-4, math.inf, math.nan)),
    *((hw.token_statistics, {"outputs": value}, ValueError, "outputs") for value in ("entropy", ["variance"])),
]


def sound_arguments():
    hidden, weight = rand(TOKENS, FEATURES), rand(VOCABULARY, FEATURES).requires_grad_()
    return {"hidden": hidden, "weight": weight, "targets": targets(), "main_grad": torch.full(weight.shape, 7.0)}


@pytest.mark.parametrize(
    ("function", "mistake", "error", "message"), [*((hw.logprobs, *row) for row in MISTAKES), *OWN_MISTAKES]
)
def test_a_mistake(function, mistake, error, message):
    arguments = sound_arguments()
    function(**arguments)  # a cached plan must not let the mistake through
    with hw.trace() as calls, pytest.raises(error, match=message):
        function(**arguments | mistake)
    assert not calls
    assert (arguments["main_grad"] == 7).all()


@pytest.mark.parametrize(
    ("buffer", "error"), [(None, RuntimeError), (rand(VOCABULARY, FEATURES), TypeError), (torch.ones(3), ValueError)]
)
def test_a_main_grad_that_is_fetched_at_backward_is_checked_there(buffer, error):
    arguments = sound_arguments() | {"main_grad": True}
    if buffer is not None:
        arguments["weight"].main_grad, arguments["weight"].overwrite_main_grad = buffer, True
    loss = hw.cross_entropy(**arguments)
    with pytest.raises(error, match="main_grad"):
        loss.backward()
    assert buffer is None or buffer.all()
