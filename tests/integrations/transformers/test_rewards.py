"""`use_fp32_head` on the heads of reward models and classifiers."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoModelForTokenClassification

import halfwide as hw
from halfwide.integrations.transformers import check_fp32_head, use_fp32_head, use_fused_loss
from halfwide.testing.judging import relative_error
from tests.support.fp32_head import GRADIENT_TOLERANCE, batch, small_model


def classifier(auto=AutoModelForSequenceClassification, labels=1):
    return auto.from_config(small_model(num_labels=labels).config, dtype=torch.bfloat16).eval()


def logits_and_hidden(model):
    seen = []
    norm = next(module for name, module in model.named_modules() if name.endswith("model.norm"))
    with norm.register_forward_hook(lambda module, args, hidden: seen.append(hidden.detach().double())):
        logits = model(input_ids=batch(model.device)["input_ids"]).logits
    return logits, seen[0] if logits.ndim == 3 else seen[0][:, -1]


@pytest.mark.parametrize(
    ("auto", "labels"), [(AutoModelForSequenceClassification, 1), (AutoModelForTokenClassification, 3)]
)
def test_scores_and_their_gradient(auto, labels, device):
    model = classifier(auto, labels).to(device)
    with pytest.raises(RuntimeError, match="call use_fp32_head"):
        check_fp32_head(model)
    check_fp32_head(use_fp32_head(model))
    with hw.trace() as calls:
        logits, hidden = logits_and_hidden(model)
    exact = [operand.detach().double().requires_grad_() for operand in model.score.parameters()]
    wanted = torch.nn.functional.linear(hidden, *exact)
    assert [call.op for call in calls] == ["mm"]
    assert relative_error(logits.detach(), wanted.detach()) < 1e-6
    logits.square().sum().backward()
    wanted.square().sum().backward()
    assert relative_error(model.score.weight.grad, exact[0].grad) < GRADIENT_TOLERANCE


@pytest.mark.parametrize("head_first", [True, False])
@pytest.mark.parametrize("saved", [True, False], ids=["modules_to_save", "lora"])
def test_under_peft(saved, head_first):
    settings = {"task_type": "SEQ_CLS", "target_modules": ["q_proj"]} if saved else {"target_modules": ["score"]}
    config = LoraConfig(r=4, init_lora_weights=False, **settings)
    model = classifier()
    model = get_peft_model(use_fp32_head(model), config) if head_first else use_fp32_head(get_peft_model(model, config))
    if saved:
        weight = torch.nn.init.normal_(model.score.modules_to_save["default"].weight).double()
    else:
        a, b = (factor["default"].weight.double() for factor in (model.score.lora_A, model.score.lora_B))
        weight = model.score.base_layer.weight.double() + model.score.scaling["default"] * b @ a
    check_fp32_head(model)
    logits, hidden = logits_and_hidden(model)
    assert relative_error(logits.detach(), hidden @ weight.detach().T) < 1e-6


def test_a_linear_classifier_is_served_and_other_heads_are_refused():
    def encoder(kind):
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
        config = AutoConfig.for_model(kind, vocab_size=16, **sizes)
        return AutoModelForSequenceClassification.from_config(config, dtype=torch.bfloat16)

    check_fp32_head(use_fp32_head(encoder("bert")))
    with pytest.raises(ValueError, match="no linear layer named score or classifier"):
        use_fp32_head(encoder("roberta"))
    with pytest.raises(ValueError, match="no language-model head"):
        use_fused_loss(classifier())
