"""An unsharded reference whose head is float64. Its layers stay BF16, so that its hidden states have our bits."""

import functools

import torch
import torch.nn.functional as F


def _in_float64(layer, x):
    return x.double() @ layer.weight.double().T + (0 if layer.bias is None else layer.bias.double())


def exact_head(model):
    for layer in model.get_output_embeddings().modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = functools.partial(_in_float64, layer)
    return model


def exact_loss(model, batches):
    """Each batch's loss. The model is left with the gradients of their mean."""
    exact_head(model).zero_grad()
    losses = []
    for inputs in batches:
        logits = model(input_ids=inputs["input_ids"]).logits
        losses.append(F.cross_entropy(logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten()))
    torch.stack(losses).mean().backward()
    return [loss.detach() for loss in losses]


def tasks_of(calls):
    """What each forward pass of the head's ops computed."""
    return [call.problem.task for call in calls if call.op == "logprobs" and not call.problem.backward]


def last_norm(model):
    return next(module for name, module in model.named_modules() if name.endswith(("model.norm", "final_layernorm")))


def with_values(model, hidden):
    """A block in which these hidden states reach the model's head, and their gradient goes to its own layers."""
    return last_norm(model).register_forward_hook(lambda module, args, own: own - own.detach() + hidden)
