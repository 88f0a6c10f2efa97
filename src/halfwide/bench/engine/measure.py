"""Decoding in vLLM's engine, with the plugin's sampler and with vLLM's own. The engines are timed in turns."""

import contextlib
import importlib.util
import statistics
import tempfile
from pathlib import Path

import torch

from halfwide.bench.engine.process import MAX_REQUESTS, Engine, EngineError, Request, Setup
from halfwide.bench.models import qwen, rows
from halfwide.bench.progress import Track, measured, skip, untracked
from halfwide.bench.reports import OURS, Limits, Report, Row, installed_version

STOCK = "vLLM"
INVARIANT = f"{OURS}, invariant"
SERVED = {"VLLM_PLUGINS": "halfwide", "HALFWIDE_VLLM_SAMPLER": "1"}
SETUPS = {
    OURS: Setup(SERVED),
    INVARIANT: Setup(SERVED | {"VLLM_BATCH_INVARIANT": "1"}),
    STOCK: Setup(),
    f"{STOCK}, FP32 head": Setup(arguments={"hf_overrides": {"head_dtype": "float32"}}),
}
WORKLOADS = {f"Engine, batch {batch}": (batch, 1.0) for batch in (1, 32, MAX_REQUESTS)}  # batch and temperature
WORKLOADS[f"Engine, batch {MAX_REQUESTS}, temperature 0.7"] = MAX_REQUESTS, 0.7

_LOGIT_DEVIATION = 4.0
_PROMPT_TOKENS, _NEW_TOKENS, _WATCHED_TOKENS = 8, 64, 16
_ROUNDS = 10
_BOUNDS = {"log-probs": 2e-4, "gap to the trainer": 0.0}  # each on the largest difference


def write_model(folder: Path, small: bool, device: torch.device) -> str:
    """vLLM's dummy weights would give logits near 0, where top-p keeps nearly all. Returns a description."""
    sizes = qwen.QWEN3_1_7B | {"tie_word_embeddings": False} | ({"num_hidden_layers": 2} if small else {})
    model = qwen.build(sizes, shrunk=False, device=device)
    torch.nn.init.normal_(model.model.embed_tokens.weight)
    torch.nn.init.normal_(model.lm_head.weight, std=_LOGIT_DEVIATION / model.config.hidden_size**0.5)
    model.config.use_cache = True
    model.save_pretrained(folder)
    return qwen.describe("Qwen3-1.7B", model, shrunk=False)


def requests(batch: int, temperature: float, tokens: int) -> list[Request]:
    params = {"temperature": temperature, "top_p": 0.95, "logprobs": 1, "max_tokens": tokens}
    return [Request([row + 1] * _PROMPT_TOKENS, params) for row in range(batch)]


def watch(engine: Engine, watched: list[Request]) -> Row:
    engine.call_probe("watch_steps")
    engine.generate(watched)
    found: Row = engine.call_probe("report_steps")
    return found


def _variants(engines: dict[str, Engine], batch: int, temperature: float) -> dict[str, Row]:
    timed = requests(batch, temperature, _NEW_TOKENS)
    seconds: dict[str, list[float]] = {name: [] for name in engines}
    for engine in engines.values():
        engine.generate(timed)
    for turn in range(_ROUNDS):
        for name in list(engines)[:: -1 if turn % 2 else 1]:
            seconds[name].append(engines[name].generate(timed).seconds)
    variants = {}
    for name, engine in engines.items():
        found, median = watch(engine, requests(batch, temperature, _WATCHED_TOKENS)), statistics.median(seconds[name])
        gap = found.pop("gap_to_trainer")
        errors = {"log-probs": found.pop("error")} | ({"gap to the trainer": gap} if name == INVARIANT else {})
        variants[name] = found | {
            "microseconds": 1e6 * median / _NEW_TOKENS,
            "tokens_per_second": batch * _NEW_TOKENS / median,
            "rounds_tokens_per_second": [batch * _NEW_TOKENS / each for each in seconds[name]],
            "errors": errors,
        }
    return variants


def _measure(device: torch.device, small: bool, track: Track) -> list[Row]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = write_model(folder / "model", small, device)
        torch.cuda.empty_cache()
        engines = {
            name: stack.enter_context(contextlib.closing(Engine(folder / "model", setup, folder / f"{number}.log")))
            for number, (name, setup) in enumerate(SETUPS.items())
        }
        for engine in engines.values():
            engine.wait_until_ready()
        description = (
            f"{model}, in vLLM's engine: {_NEW_TOKENS} tokens after {_PROMPT_TOKENS}, with top-p 0.95 and one log-prob."
        )
        return [
            measured(rows.make(name, description, _variants(engines, *workload), _BOUNDS))
            for name, workload in track(WORKLOADS.items(), "Engine")
        ]


def run(device: torch.device, small: bool, limits: Limits, skipped: list[str], track: Track = untracked) -> Report:
    """The report's "engine" section. If it can't run here, it is added to `skipped`."""
    found: list[Row] = []
    if device.type != "cuda" or not importlib.util.find_spec("vllm"):
        skip("Engine", "it needs a GPU, and pip install vllm", skipped)
    else:
        try:
            found = _measure(device, small, track)
        except EngineError as error:
            skip("Engine", str(error), skipped)
    return {
        "vllm": installed_version("vllm"),
        "flashinfer": bool(importlib.util.find_spec("flashinfer")),
        "rows": found,
    }
