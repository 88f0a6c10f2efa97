"""Shapes far from those of the other benchmarks, by op."""

from dataclasses import replace

import torch

from halfwide.bench.embedding.workloads import Workload as Bags
from halfwide.bench.grouped.workloads import Workload as Experts
from halfwide.testing.gemm.cases import Case

# Other models' heads and routers as (out features, in features), at odd counts of tokens.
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
GEMMS = {f"{name}, {tokens} tokens": Case(tokens, *shape) for name, shape in _WEIGHTS.items() for tokens in _TOKENS}

# Tokens, vocabulary, hidden.
LOSSES = {
    "Llama 3 8B, 7 tokens": (7, 128256, 4096),
    "Llama 3 8B, 99 tokens": (99, 128256, 4096),
    "Llama 3 8B, 601 tokens": (601, 128256, 4096),
    "Llama 3 70B, 1999 tokens": (1999, 128256, 8192),
    "Qwen3-0.6B, 4099 tokens": (4099, 151936, 1024),
    "gpt-oss, 1501 tokens": (1501, 201088, 2880),
    "Mistral 7B, 2047 tokens": (2047, 32768, 4096),
    "GPT-2, 8191 tokens": (8191, 50257, 768),
    "SmolLM2-135M, 16001 tokens": (16001, 49152, 576),
}

# Tiny experts, very many or very few, and very uneven loads: experts, tokens, input features, output features.
EXPERTS = {
    "64 tiny experts": Experts(64, 4096, 256, 128),
    "256 small experts": Experts(256, 16384, 512, 256),
    "granite 3b up": Experts(40, 16384, 1536, 1024),
    "olmoe down, 96 rows each": Experts(64, 6144, 1024, 2048),
    "qwen3-next down": Experts(512, 40960, 512, 2048),
    "qwen3-30b up, 16 rows each": Experts(128, 2048, 2048, 1536),
    "qwen3-30b up, very uneven": Experts(128, 32768, 2048, 1536, spread=3),
    "qwen3-235b up, one hot expert": Experts(16, 16384, 4096, 3072, spread=6),
    "deepseek-v2-lite down": Experts(64, 24576, 1408, 2048),
    "llama 4 scout down": Experts(2, 2000, 8192, 5120),
    "4 narrow experts, many rows": Experts(4, 131072, 512, 512),
}

# Narrow, wide and tiny tables, and long and ragged bags.
BAGS = {
    "width 4": Bags((4,) * 32, rows=1_000_000, batch=4096, bag=20, dtype=torch.float32),
    "width 16": Bags((16,) * 32, rows=1_000_000, batch=4096, bag=20),
    "width 16, one-hot": Bags((16,) * 26, rows=2_000_000, batch=32768, bag=1, dtype=torch.float32),
    "width 100": Bags((100,) * 16, rows=500_000, batch=4096, bag=20),
    "width 512": Bags((512,) * 8, rows=500_000, batch=4096, bag=20),
    "width 640, ragged": Bags((640,) * 8, rows=200_000, batch=16384, bag=20, ragged=True),
    "width 1024": Bags((1024,) * 4, rows=200_000, batch=2048, bag=20, dtype=torch.float32),
    "width 2048": Bags((2048,) * 2, rows=200_000, batch=2048, bag=10),
    "bags of 100": Bags((64,) * 8, rows=1_000_000, batch=1024, bag=100),
    "width 320, bags of 100": Bags((320,) * 8, rows=500_000, batch=2048, bag=100),
    "width 640, bags of 100": Bags((640,) * 8, rows=200_000, batch=1024, bag=100),
    "32768 bags of 200": Bags((128,) * 8, rows=1_000_000, batch=4096, bag=200),
    "four widths, few ragged bags": Bags((32, 96, 160, 320) * 2, rows=500_000, batch=1024, bag=19, ragged=True),
    "bags of 500, ragged": Bags((128,) * 8, rows=1_000_000, batch=1024, bag=500, ragged=True),
    "64 bags of 5000": Bags((128,) * 2, rows=1_000_000, batch=32, bag=5000),
    "300 tables": Bags((64,) * 300, rows=50_000, batch=1000, bag=5),
    "a table of one row": Bags((128,), rows=1, batch=16384, bag=64, skew=0.0, dtype=torch.float32),
    "tables of 20 rows": Bags((128,) * 16, rows=20, batch=16384, bag=3, skew=0.0, dtype=torch.float32),
}


def shrunk_gemm(case: Case) -> Case:
    return replace(case, m=min(case.m, 65), n=case.n // 64 + 1, k=case.k // 32)


def shrunk_bags(workload: Bags) -> Bags:
    small = replace(workload, widths=workload.widths[:2], bag=min(workload.bag, 130))
    return replace(small, rows=min(workload.rows, 200), batch=min(workload.batch, 8))
