"""The shapes that speed is measured on, from models that people run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from halfwide.testing.gemm.cases import Case

# (tokens, out features, in features): a prompt's projections, then a square GEMM.
GEMMS = ((8192, 10240, 2560), (8192, 2560, 6144), (8192, 320, 10240), (8192, 8192, 8192))
# (vocabulary, hidden): Qwen3-8B, Gemma 3 4B, and GPT-2 with its odd vocabulary.
HEADS = ((151936, 4096), (262208, 2560), (50257, 768))

_LONGEST_K = 2048, 2048, 131072
_DECODE_TOKENS = (1, 2, 4, 8, 16, 32, 48, 64)
_ALL_TOKENS = (1, 16, 64, 128, 256, 384, 512, 1024, 2048, 4096)


@dataclass(frozen=True)
class Suite:
    title: str
    cases: tuple[Case, ...]
    route: str | None = None  # forced; otherwise each case takes its default
    cast: bool = False  # also time the FP32 cast, which is too slow to run on every shape


SUITES = {
    "heads": Suite("Heads at decode size", tuple(Case(m, *head) for head in HEADS for m in _DECODE_TOKENS), cast=True),
    "gemms": Suite("Large GEMMs", tuple(Case(*shape) for shape in GEMMS), cast=True),
    "invariant-heads": Suite(
        "batch_invariant, heads", tuple(Case(m, *head, batch_invariant=True) for head in HEADS for m in _ALL_TOKENS)
    ),
    "invariant-gemms": Suite(
        "batch_invariant, projections",
        tuple(Case(m, n, k, batch_invariant=True) for _, n, k in GEMMS for m in _ALL_TOKENS),
    ),
    "precise": Suite(
        "precise",
        tuple(Case(*shape, precise=True) for shape in (*GEMMS, (16, *HEADS[0]), (2048, 2048, 32768), _LONGEST_K)),
        cast=True,
    ),
    "widen": Suite("widen, forced", tuple(Case(*shape) for shape in (*GEMMS, _LONGEST_K)), route="widen", cast=True),
}


def shrunk(suite: Suite) -> Suite:
    cases = (replace(case, m=min(case.m, 64), n=case.n // 16, k=case.k // 16) for case in suite.cases)
    return replace(suite, cases=tuple(dict.fromkeys(cases)))


def select(names: list[str] | None, small: bool, device: torch.device, also: Sequence[str] = ()) -> dict[str, Suite]:
    """The named suites, or all. An unknown name raises a `ValueError`, which lists `also` among the known ones."""
    if unknown := [name for name in names or () if name not in SUITES]:
        known = ", ".join([*SUITES, *also])
        raise ValueError(f"no suite is named {unknown[0]!r}; the suites are {known}")
    return {name: shrunk(SUITES[name]) if small or device.type != "cuda" else SUITES[name] for name in names or SUITES}
