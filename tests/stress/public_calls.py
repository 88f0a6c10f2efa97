"""A sound call of every public function, constructor and method, for `test_bad_input` to spoil."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

import halfwide as hw
from tests.support.checks import rand


class PublicCall(NamedTuple):
    function: Callable
    arguments: dict
    outputs: tuple = ()  # the arguments that it writes to
    unchecked: tuple = ()  # arguments that may be anything, besides the flags


def _gemms(new):
    x, weight, bias = new(4, 8), new(6, 8), new(6).float()
    mm = {"a": x, "b": new(8, 6), "bias": bias, "out": new(4, 6).float()}
    layer = hw.nn.Linear(8, 6, device=x.device, dtype=x.dtype)
    return {
        "mm": PublicCall(hw.mm, mm, ("out",)),
        "linear": PublicCall(hw.linear, {"x": x, "weight": weight, "bias": bias}),
        "nn.Linear": PublicCall(hw.nn.Linear, {"in_features": 8, "out_features": 6}),
        "nn.Linear.forward": PublicCall(layer.forward, {"input": x}),
        "nn.convert": PublicCall(hw.nn.convert, {"model": torch.nn.Linear(8, 6)}),
    }


def _head(new):
    hidden = new(4, 8)
    tokens = {"hidden": hidden, "targets": torch.arange(4, device=hidden.device)}
    logits = {"hidden": hidden, "weight": new(6, 8).requires_grad_(), "bias": new(6).float()}
    loss = tokens | logits | {"temperature": new(4).float().exp(), "main_grad": new(6, 8).float()}
    head = hw.nn.LMHead(8, 6, device=hidden.device, dtype=hidden.dtype)
    ids = torch.stack([tokens["targets"], tokens["targets"] + 1], 1)

    def adapted(**parts):
        return hw.logprobs(weight=logits["weight"], lora=hw.LoRA(**parts), **tokens)

    functools.update_wrapper(adapted, hw.LoRA, updated=())
    losses = "token_statistics", "logprobs", "cross_entropy"
    return {name: PublicCall(getattr(hw, name), loss, ("main_grad",)) for name in losses} | {
        "logits": PublicCall(hw.logits, logits),
        "logprobs_at": PublicCall(hw.logprobs_at, logits | {"ids": ids, "support": ids.clone()}),
        "top_logprobs": PublicCall(hw.top_logprobs, logits | {"k": 2}),
        "sample": PublicCall(
            hw.sample, logits | {"seed": 0, "top_k": ids[:, 0] + 1, "top_p": new(4).float().sigmoid()}
        ),
        "LoRA": PublicCall(adapted, {"a": new(2, 8), "b": new(6, 2), "input": new(4, 8)}),
        "nn.LMHead": PublicCall(hw.nn.LMHead, {"in_features": 8, "out_features": 6}),
        "nn.LMHead.forward": PublicCall(head.forward, {"input": hidden}),
        "nn.LMHead.logprobs": PublicCall(head.logprobs, tokens),
        "nn.LMHead.cross_entropy": PublicCall(head.cross_entropy, tokens),
        "nn.LMHead.logprobs_at": PublicCall(head.logprobs_at, {"hidden": hidden, "ids": ids}),
        "nn.LMHead.top_logprobs": PublicCall(head.top_logprobs, {"hidden": hidden, "k": 2}),
        "nn.LMHead.sample": PublicCall(head.sample, {"hidden": hidden, "seed": 0}),
    }


def _experts(new):
    x = new(4, 8)
    sizes = torch.tensor([1, 3], device=x.device)
    mm = {"x": x, "weight": new(2, 6, 8), "sizes": sizes, "bias": new(2, 6), "out": new(4, 6)}
    wgrad = {"grad_output": new(4, 6), "x": x, "sizes": sizes, "out": new(2, 6, 8).float()}
    shape = {"num_gemms": 2, "in_features": 8, "out_features": 6, "device": x.device}
    forward = {"inp": x, "m_splits": sizes, "out": new(4, 6), "dgrad_out": new(4, 8)}
    layer, wide_layer = (hw.nn.GroupedLinear(**shape, params_dtype=dtype) for dtype in (x.dtype, torch.float32))
    wide = {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in forward.items()}
    hooks = "register_wgrad_accumulation_and_reduce_hooks"
    return {
        "grouped_mm": PublicCall(hw.grouped_mm, mm, ("out",)),
        "grouped_wgrad": PublicCall(hw.grouped_wgrad, wgrad, ("out",)),
        "nn.GroupedLinear": PublicCall(hw.nn.GroupedLinear, shape, unchecked=("name", "ub_name", "rng_tracker_name")),
        "nn.GroupedLinear.forward": PublicCall(layer.forward, forward, ("out", "dgrad_out")),
        "nn.GroupedLinear.forward in FP32": PublicCall(wide_layer.forward, wide, ("out", "dgrad_out")),
        "nn.GroupedLinear.parameter_attributes": PublicCall(layer.parameter_attributes, {"kind": "weight"}),
        "nn.GroupedLinear.set_tensor_parallel_group": PublicCall(layer.set_tensor_parallel_group, {"tp_group": None}),
        f"nn.GroupedLinear.{hooks}": PublicCall(getattr(layer, hooks), {"hook": print}),
        "nn.GroupedLinear.set_extra_state": PublicCall(layer.set_extra_state, {"state": None}, unchecked=("state",)),
    }


def _expert_layers(new):
    x = new(4, 8)
    shared = {
        "x": x,
        "gate_up": new(2, 12, 8),
        "down": new(2, 8, 6),
        "gate_up_bias": new(2, 12),
        "down_bias": new(2, 8),
    }
    routed = {"ids": torch.ones(4, 2, dtype=torch.int64, device=x.device), "weights": new(4, 2)}
    in_order = {"sizes": torch.tensor([1, 3], device=x.device), "weights": new(4)}
    return {
        "moe": PublicCall(hw.moe, shared | routed),
        "grouped_mlp": PublicCall(hw.grouped_mlp, shared | in_order),
        "Activation": PublicCall(hw.Activation, {"name": "clamped_swiglu"}),
    }


def _embeddings(new):
    weights, tables = new(6).float(), [(9, 4), (7, 8)]
    device = weights.device
    batch = {"indices": torch.arange(6, device=device), "offsets": torch.tensor([0, 1, 3, 4, 6], device=device)}
    bags = hw.nn.EmbeddingBags(tables, hw.optim.Adam(), locations=["device", "cached"], device=device)
    stepped = hw.nn.EmbeddingBags(tables, hw.optim.Adam(), device=device)
    optimizer = hw.optim.TableOptimizer(stepped)
    return {f"optim.{name}": PublicCall(getattr(hw.optim, name), {}) for name in hw.optim.__all__} | {
        "optim.TableOptimizer": PublicCall(
            hw.optim.TableOptimizer, {"model": hw.nn.EmbeddingBags(tables, hw.optim.SGD(), device=device)}
        ),
        "optim.TableOptimizer.step": PublicCall(optimizer.step, {}),
        "optim.TableOptimizer.load_state_dict": PublicCall(
            optimizer.load_state_dict, {"state_dict": optimizer.state_dict()}
        ),
        "Cache": PublicCall(hw.Cache, {}),
        "nn.EmbeddingBags": PublicCall(hw.nn.EmbeddingBags, {"tables": tables}),
        "nn.EmbeddingBags.forward": PublicCall(bags.forward, batch | {"per_sample_weights": weights}),
        "nn.EmbeddingBags.prefetch": PublicCall(bags.prefetch, batch),
        "nn.EmbeddingBags.set_learning_rate": PublicCall(bags.set_learning_rate, {"learning_rate": weights[0].exp()}),
    }


def _drop_ins(new):
    weights, sizes = new(6).float(), {"num_embeddings": 9, "embedding_dim": 4}
    indices, offsets = torch.arange(6, device=weights.device), torch.tensor([0, 1, 3], device=weights.device)
    rows = hw.nn.Embedding(**sizes, device=weights.device)
    bags = hw.nn.EmbeddingBag(**sizes, mode="sum", device=weights.device, optimizer=hw.optim.Adam())
    return {
        "nn.Embedding": PublicCall(hw.nn.Embedding, sizes),
        "nn.Embedding.forward": PublicCall(rows.forward, {"input": indices}),
        "nn.EmbeddingBag": PublicCall(hw.nn.EmbeddingBag, sizes),
        "nn.EmbeddingBag.forward": PublicCall(
            bags.forward, {"input": indices, "offsets": offsets, "per_sample_weights": weights}
        ),
    }


def _routing(new, folder):
    @functools.wraps(hw.options)
    def enter_options(**settings):
        with hw.options(**settings):
            pass

    @functools.wraps(hw.explain)
    def explain(function):
        return hw.explain(function, new(4, 8), new(8, 6))

    return {
        "options": PublicCall(enter_options, {}),
        "explain": PublicCall(explain, {"function": hw.mm}),
        "save_trace": PublicCall(hw.save_trace, {"calls": [], "path": Path(folder, "trace.json")}),
    }


def public_calls(device, folder):
    """By their names under `hw`. Nothing has been called yet."""
    new = functools.partial(rand, device=device)
    return (
        _gemms(new)
        | _head(new)
        | _experts(new)
        | _expert_layers(new)
        | _embeddings(new)
        | _drop_ins(new)
        | _routing(new, folder)
    )
