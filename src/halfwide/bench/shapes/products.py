"""Other models' heads and routers, at odd counts of tokens."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch

import halfwide as hw
from halfwide.bench.gemm import measure, peers
from halfwide.bench.shapes.entry import Entry
from halfwide.testing import judging
from halfwide.testing.gemm import cases
from halfwide.testing.gemm.cases import Case

_WEIGHTS = {
    "Llama 3 8B head": (128256, 4096),
    "Qwen3-0.6B head": (151936, 1024),
    "DeepSeek-V3 head": (129280, 7168),
    "gpt-oss head": (201088, 2880),
    "Mistral 7B head": (32768, 4096),
    "Phi-3 head": (32064, 3072),
    "Llama 3 70B head, an eighth": (16032, 8192),
    "Llama 3 8B head, a quarter": (32064, 4096),
    "Whisper head": (51865, 1280),
    "BERT head": (30522, 768),
    "DeepSeek-V3 router": (256, 7168),
}
_TOKENS = 3, 23, 57, 99, 333, 2047

SHAPES = {f"{name}, {tokens} tokens": Case(tokens, *shape) for name, shape in _WEIGHTS.items() for tokens in _TOKENS}


def shrunk(case: Case) -> Case:
    return replace(case, m=min(case.m, 65), n=case.n // 64 + 1, k=case.k // 32)


def entries(name: str, case: Case, device: torch.device) -> Iterator[Entry]:
    operands, rows = cases.make(case, device), cases.spread_rows(case.m, device)
    x, weight = operands.a, operands.b.t()
    with hw.trace() as calls:
        result = hw.logits(x, weight)
    error = judging.relative_error(result[rows], cases.exact(case, operands._replace(a=x[rows])))
    right = bool(result.sum().isfinite()) and error <= cases.tolerance(case, calls[0].route)
    available = peers.available(device, case.dtype)
    peer = peers.VENDOR if peers.VENDOR in available else peers.CAST
    others = {peer: functools.partial(available[peer], x, weight)}
    yield Entry(name, functools.partial(hw.logits, x, weight), others, right, *measure.work(case))
