"""Every argument of every public call is spoiled in turn. The error must name it, and nothing may be written."""

import inspect
import math
import re

import numpy as np
import pytest
import torch

import halfwide as hw
from tests.stress.public_calls import public_calls
from tests.support.bags import changed, state_bits
from tests.support.logprobs import head_operands

NAMES = list(public_calls("cpu", ""))
# These only hold values.
RECORDS = {"Call", "CacheStatistics", "RankedSample", "Sample", "TokenStatistics", "TopLogprobs", "nn.StorageNames"}
RECORDS |= {"DEFAULT_SCRATCH", "MAX_TOP_LOGPROBS"}
ALWAYS_REFUSED = {"optim.TableOptimizer.add_param_group"}
CHECKED_BY_TORCH = {"nn.EmbeddingBags.register_buffer"}
CHECKED_BY_TORCH |= {"nn.Embedding.register_parameter", "nn.EmbeddingBag.register_parameter"}

# Values of the right kind that are wrong all the same, by argument.
WRONG = {
    "out_dtype": [torch.int32, "float32"],
    "dtype": [torch.int32],
    "params_dtype": [torch.int32],
    "device": ["gpu"],
    "in_features": [-1, 2.5],
    "out_features": [-1],
    "num_gemms": [0],
    "softcap": [0, math.nan],
    "temperature": [0, -1.0, math.inf, 1e39],
    "max_scratch": [0, 1, 2.5e9],
    "k": [0, 7, 1.5],
    "ignore_index": [0.5, 2**63],
    "vocab_size": [0, 7],
    "shard_sizes": [6, [6]],
    "outputs": ["entropy", ["variance"]],
    "reduction": ["average"],
    "label_smoothing": [1.5],
    "z_loss": [-1],
    "sizes": [[4], [3, 2], [-1, 2], [0.5, 1]],
    "m_splits": [[4], [3, 2], [-1, 2], [0.5, 1]],
    "activation": ["silu", torch.nn.SiLU],
    "limit": [0, math.nan],
    "tables": [[], [4, 4], [(4, 0)]],
    "features": [[0], [0, 1, 2]],
    "batch_sizes": [[2, 2], [[1], [1]], [[2.0], [2.0]], [["2"], ["2"]]],
    "unique_rows": [-1, 2.5],
    "seed": [0.5],
    "lr": [-1, math.nan, torch.ones(2)],
    "learning_rate": [-1],
    "calls": [["mm"]],
    "route": ["cublas"],
    "target": ["h100"],
}
# What else a message may call an argument.
SYNONYMS = {"x": "the input", "hidden": "the input", "m_splits": "sizes", "inp": "x", "input": "x|hidden"}
# A spoiling that leaves a sound call.
SOUND = {
    ("nn.EmbeddingBags.prefetch", "indices", "longer"),
    ("logprobs_at", "ids", "longer"),
    ("logprobs_at", "support", "longer"),
    ("nn.LMHead.logprobs_at", "ids", "longer"),
    ("nn.Embedding.forward", "input", "longer"),
    ("nn.Embedding.forward", "input", "with another dimension"),
    ("nn.EmbeddingBag.forward", "offsets", "longer"),
    ("sample", "temperature", "0"),
}


def public_names():
    """Functions and classes, and each method of ours that takes more than flags."""
    names = {f"{space}.{name}" for space in ("nn", "optim") for name in getattr(hw, space).__all__}
    for name in names | set(hw.__all__) - {"nn", "optim"}:
        space, _, last = name.rpartition(".")
        value = getattr(getattr(hw, space) if space else hw, last)
        if name in RECORDS or (inspect.isclass(value) and issubclass(value, Exception)):
            continue
        if parameters(value):
            yield name
        for method, function in inspect.getmembers(value, inspect.isfunction):
            is_ours = function.__module__.startswith("halfwide") and not method.startswith("_")
            if is_ours and parameters(function):
                yield f"{name}.{method}"


def parameters(function):
    """Without the flags, which go by their truth as Python's own do."""
    return [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and parameter.annotation not in (bool, bool | None)
        and name != "self"
    ]


def spoiled_tensors(tensor):
    tensor = tensor.detach()
    return {
        "complex": tensor.to(torch.complex64),
        "bool": tensor.bool(),
        "on meta": tensor.to("meta"),
        "sparse": tensor.to_sparse(),
        "a list": [None] * 2,
        "with another dimension": torch.stack([tensor] * 3, -1),
        "longer": torch.cat([torch.atleast_1d(tensor)] * 2, -1),
    }


def overlaid(first, second):
    """Copies that start at one address. The second keeps its values."""
    memory = torch.zeros(max(first.nbytes, second.nbytes), dtype=torch.uint8)
    views = [memory[: tensor.nbytes].view(tensor.dtype).view(tensor.shape) for tensor in (first, second)]
    return views[0], views[1].copy_(second.detach()).detach().requires_grad_(second.requires_grad)


def tensors_of(arguments):
    return {name: value for name, value in arguments.items() if torch.is_tensor(value)}


def spoilings(call):
    """Each is the argument that must be named, what is wrong, and the changed arguments."""
    for name in parameters(call.function):
        for value in () if name in call.unchecked else (object(), *WRONG.get(name, ())):
            yield name, repr(value), {name: value}
    tensors = tensors_of(call.arguments)
    for name, tensor in tensors.items():
        for how, spoiled in spoiled_tensors(tensor).items():
            yield name, how, {name: spoiled}
    for name in call.outputs:
        yield name, "overlapping itself", {name: tensors[name][:1].expand_as(tensors[name])}
        for other in sorted(tensors.keys() - set(call.outputs)):
            both = dict(zip((name, other), overlaid(tensors[name], tensors[other]), strict=True))
            yield name, f"over {other}", both


def contents(call, arguments):
    module = getattr(call.function, "__self__", None)
    dense = {name: t for name, t in tensors_of(arguments).items() if not (t.is_meta or t.is_sparse)}
    copies = {name: tensor.detach().clone() for name, tensor in dense.items()}
    return copies | (state_bits(module) if isinstance(module, torch.nn.Module) else {})


def complaint(call, name, changes):
    """What is amiss in the answer to a spoiled call, if anything."""
    arguments = call.arguments | changes
    before = contents(call, arguments)
    try:
        call.function(**arguments)
    except (TypeError, ValueError) as error:
        if not re.search(rf"\b({name}|{SYNONYMS.get(name, name)})\b", str(error)):
            return f"not named in {error!r}"
    except Exception as error:
        return f"raised {error!r}"
    else:
        return "accepted"
    written = changed(before, contents(call, arguments))
    return f"wrote to {written}" if written else None


def test_the_table_holds_every_public_call():
    assert {name.split()[0] for name in NAMES} == set(public_names()) - ALWAYS_REFUSED - CHECKED_BY_TORCH


@pytest.mark.parametrize("public_name", NAMES)
def test_each_spoiled_argument_is_named_before_anything_is_written(public_name, tmp_path):
    call, complaints = public_calls("cpu", tmp_path)[public_name], []
    for _ in ("with no plan", "with the sound call's plan"):
        for name, how, changes in spoilings(call):
            if (public_name, name, how) not in SOUND and (found := complaint(call, name, changes)):
                complaints.append(f"{name}, {how}: {found}")
        call.function(**call.arguments)
    assert not complaints, "\n".join(dict.fromkeys(complaints))


@pytest.mark.gpu
def test_a_cpu_tensor_among_those_of_a_gpu_is_named(tmp_path):
    may_be_on_the_cpu = {"sizes", "m_splits", "learning_rate"}
    found = {
        (public_name, name): complaint(call, name, {name: tensor.detach().cpu()})
        for public_name, call in public_calls("cuda", tmp_path).items()
        for name, tensor in tensors_of(call.arguments).items()
        if name not in may_be_on_the_cpu
    }
    assert {spoiled: what for spoiled, what in found.items() if what} == {}


def test_numpy_integers_reach_the_kernels_as_plain_ones(head_device):
    operands = head_operands(head_device)
    operands[2].clamp_(max=199)
    plain, numpy = (hw.logprobs(*operands, vocab_size=kind(200), ignore_index=kind(-100)) for kind in (int, np.int64))
    assert torch.equal(plain, numpy)
