"""One head through halfwide and through its baselines: the work of `halfwide demo`."""

import functools
from pathlib import Path

import torch
from torch import Tensor

import halfwide as hw
from halfwide.bench import timing
from halfwide.bench.gemm import peers
from halfwide.bench.progress import Track, untracked
from halfwide.bench.reports import OURS, Report
from halfwide.testing import judging
from halfwide.tiling.operands import HALF_TYPES

DECODE_BATCH = 16
SAVED_HEAD_VERSION = 1

TEXT = (
    "The harbour town woke early. Before the sun had cleared the headland, the boats were already back, and the "
    "quay was loud with gulls and the scrape of crates. A girl counted the catch for her uncle, writing each number "
    "in a notebook that had once been red. She liked the work, because the sums had to come out exactly: a crate "
    "that was rounded away in the morning was missed by someone at night. When the market closed she walked up the "
    "hill to the school, where the teacher was explaining why a computer cannot write down one tenth. It keeps only "
    "so many digits, he said, and throws the rest away. Most of the time nobody notices. But add up a million small "
    "errors, or compare two numbers that are nearly the same, and the digits you threw away decide the answer. The "
    "girl thought about the crates, and about the notebook, and asked whether the computer could keep the small "
    "numbers short and only the total long. The teacher put down his chalk. That, he said, is what the good ones do."
)


def random_head() -> tuple[Tensor, Tensor]:
    """Hidden states and a weight of SmolLM2-135M's shape, with logits of a trained model's size."""
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(rows, 576, generator=generator) for rows in (208, 49152))
    return hidden.bfloat16(), (weight / 5).bfloat16()


def model_head(name: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """The hidden states that reach a checkpoint's head on `TEXT`, and that head's weight."""
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
    except ImportError as error:
        raise ValueError("--model needs transformers: pip install transformers") from error
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids.to(device)
    head = model.get_output_embeddings()
    seen: list[Tensor] = []
    head.register_forward_pre_hook(lambda module, inputs: seen.extend(inputs))
    with torch.no_grad():
        model(tokens)
    return seen[0].squeeze(0), head.weight.detach()


def _saved_matrix(path: Path, name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor) or value.layout is not torch.strided or value.is_meta or value.is_nested:
        raise ValueError(f"{path} is malformed: its {name} must be a dense tensor with values")
    if value.dim() != 2 or not value.numel():
        raise ValueError(f"{path} is malformed: its {name} must be a matrix with values, got {tuple(value.shape)}")
    if value.dtype not in HALF_TYPES:
        raise ValueError(f"{path} is malformed: its {name} must be float16 or bfloat16, got {value.dtype}")
    if not value.isfinite().all():
        raise ValueError(f"{path} is malformed: its {name} holds an infinity or NaN")
    return value.detach()


def save_head(path: Path, hidden: Tensor, weight: Tensor) -> None:
    torch.save({"version": SAVED_HEAD_VERSION, "hidden": hidden.cpu(), "weight": weight.cpu()}, path)


def load_head(path: Path) -> tuple[Tensor, Tensor]:
    """The hidden states and the weight that `save_head` wrote. Any other file raises a `ValueError`."""
    foreign = ValueError(f"{path} is not a file that `halfwide demo --save` wrote")
    with path.open("rb") as file:
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # unpickling damaged bytes can raise anything
            raise foreign from error
    if not isinstance(saved, dict) or not {"version", "hidden", "weight"} <= saved.keys():
        raise foreign
    if not isinstance(saved["version"], int) or saved["version"] != SAVED_HEAD_VERSION:
        raise ValueError(f"{path} has format version {saved['version']!r}; this halfwide reads {SAVED_HEAD_VERSION}")
    hidden, weight = (_saved_matrix(path, name, saved[name]) for name in ("hidden", "weight"))
    if (hidden.shape[1], hidden.dtype) != (weight.shape[1], weight.dtype):
        found = " and ".join(f"{tuple(tensor.shape)} {tensor.dtype}" for tensor in (hidden, weight))
        raise ValueError(f"{path} is malformed: its hidden and weight must agree in features and dtype, got {found}")
    return hidden, weight


def _sampled_errors(hidden: Tensor, weight: Tensor, exact: Tensor) -> dict[str, float]:
    """The largest error in the log-probs of sampled tokens, as a trainer would score them."""
    targets = torch.multinomial(exact.exp().cpu(), 1, generator=torch.Generator().manual_seed(0)).to(hidden.device)
    found = {
        peers.NARROW: (hidden @ weight.t()).double().log_softmax(1).gather(1, targets),
        "halfwide.logprobs": hw.logprobs(hidden, weight, targets[:, 0])[:, None],
    }
    return {name: float((values - exact.gather(1, targets)).abs().max()) for name, values in found.items()}


def compare(hidden: Tensor, weight: Tensor, track: Track = untracked) -> Report:
    """Each variant's log-prob error against float64 and its time, in batches of decode size. Ours is the last."""
    exact = judging.exact_matmul(hidden, weight.t()).log_softmax(1)
    batches = hidden.split(DECODE_BATCH)
    variants = peers.available(hidden.device, hidden.dtype) | {OURS: hw.logits}
    rows = {}
    for name, head in track(variants.items(), "Comparing"):
        with hw.trace() as calls:
            # The softmax is in float64, so that the error shown is the logits' own.
            logprobs = torch.cat([head(batch, weight) for batch in batches]).double().log_softmax(1)
        rows[name] = {
            "way": name,
            "max_logprob_error": float((logprobs - exact).abs().max()),
            "greedy_tokens_changed": int((logprobs.argmax(1) != exact.argmax(1)).sum()),
            "route": calls[0].route if calls else None,
            "why": calls[0].why if calls else None,
        }
    runs = {name: functools.partial(head, batches[0], weight) for name, head in variants.items()}
    times = timing.device_microseconds(runs, hidden.device)
    return {
        "tokens": len(hidden),
        "shape": list(weight.shape),
        "ways": [row | {"microseconds": times[name]} for name, row in rows.items()],
        "max_sampled_logprob_error": _sampled_errors(hidden, weight, exact),
    }
