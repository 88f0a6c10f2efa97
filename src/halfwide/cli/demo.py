"""`halfwide demo`: one head through halfwide and through the usual ways."""

import functools
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

import halfwide as hw
from halfwide import hardware
from halfwide.bench import timing
from halfwide.bench.gemm import peers
from halfwide.cli import output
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


def _random_head() -> tuple[Tensor, Tensor]:
    """SmolLM2-135M's shape, with logits of a trained model's size."""
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(rows, 576, generator=generator) for rows in (208, 49152))
    return hidden.bfloat16(), (weight / 5).bfloat16()


def _model_head(name: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """A checkpoint's head, and the hidden states that reach it on `TEXT`."""
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
    except ImportError as error:
        raise ValueError("--model needs transformers: pip install transformers") from error
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids.to(device)
    head, seen = model.get_output_embeddings(), []
    head.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    with torch.no_grad():
        model(tokens)
    return seen[0][0], head.weight.detach()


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


def _saved_head(path: Path) -> tuple[Tensor, Tensor]:
    with path.open("rb") as file:
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # unpickling damaged bytes can raise anything
            raise ValueError(f"{path} is not a file that `halfwide demo --save` wrote") from error
    if not isinstance(saved, dict) or not {"version", "hidden", "weight"} <= saved.keys():
        raise ValueError(f"{path} is not a file that `halfwide demo --save` wrote")
    if not isinstance(saved["version"], int) or saved["version"] != SAVED_HEAD_VERSION:
        raise ValueError(f"{path} has format version {saved['version']!r}; this halfwide reads {SAVED_HEAD_VERSION}")
    hidden, weight = (_saved_matrix(path, name, saved[name]) for name in ("hidden", "weight"))
    if (hidden.shape[1], hidden.dtype) != (weight.shape[1], weight.dtype):
        found = " and ".join(f"{tuple(tensor.shape)} {tensor.dtype}" for tensor in (hidden, weight))
        raise ValueError(f"{path} is malformed: its hidden and weight must agree in features and dtype, got {found}")
    return hidden, weight


def compare(hidden: Tensor, weight: Tensor) -> list[dict[str, Any]]:
    """Each way's log-prob error against float64 and its time, in batches of decode size."""
    exact = judging.product(hidden, weight.t()).log_softmax(1)
    batches = hidden.split(DECODE_BATCH)
    ways = peers.available(hidden.device, hidden.dtype) | {"halfwide": hw.logits}
    rows = []
    for name in output.progress(list(ways), "Comparing"):
        with hw.trace() as calls:
            # The softmax is in float64, so that the error shown is the logits' own.
            logprobs = torch.cat([ways[name](batch, weight) for batch in batches]).double().log_softmax(1)
        rows.append(
            {
                "way": name,
                "max_logprob_error": float((logprobs - exact).abs().max()),
                "greedy_tokens_changed": int((logprobs.argmax(1) != exact.argmax(1)).sum()),
                "route": calls[0].route if calls else None,
                "why": calls[0].why if calls else None,
            }
        )
    rivals = {name: functools.partial(way, batches[0], weight) for name, way in ways.items()}
    times = timing.device_microseconds(rivals, hidden.device)
    return [row | {"microseconds": times[str(row["way"])]} for row in rows]


def compare_sampled(hidden: Tensor, weight: Tensor) -> dict[str, float]:
    """The largest error in the log-probs of sampled tokens, as a trainer would score them."""
    exact = judging.product(hidden, weight.t()).log_softmax(1)
    targets = torch.multinomial(exact.exp().cpu(), 1, generator=torch.Generator().manual_seed(0)).to(hidden.device)
    found = {
        "16-bit logits": (hidden @ weight.t()).double().log_softmax(1).gather(1, targets),
        "halfwide.logprobs": hw.logprobs(hidden, weight, targets[:, 0])[:, None],
    }
    return {name: float((values - exact.gather(1, targets)).abs().max()) for name, values in found.items()}


def demo(
    model: Annotated[str | None, typer.Option(help="A transformers checkpoint, by hub name or folder.")] = None,
    save: Annotated[Path | None, typer.Option(help="Also write the head and its inputs to this new file.")] = None,
    load: Annotated[Path | None, typer.Option(help="Use a head from --save, as on an offline machine.")] = None,
    as_json: output.AsJson = False,
) -> None:
    """Show a head's error, time and route beside the usual ways. Needs no download and no GPU."""
    device = hardware.default_device()
    with output.plain_errors():
        if model and load:
            raise ValueError("give --model or --load, not both")
        if save and (save.exists() or not save.parent.is_dir()):
            raise ValueError(f"--save needs a new file in a folder that exists, got {save}")
        hidden, weight = _model_head(model, device) if model else _saved_head(load) if load else _random_head()
        if save:
            torch.save({"version": SAVED_HEAD_VERSION, "hidden": hidden.cpu(), "weight": weight.cpu()}, save)
        hidden, weight = hidden.to(device), weight.to(device)
        rows, sampled = compare(hidden, weight), compare_sampled(hidden, weight)
    report = output.environment() | {
        "head": str(model or load or "random weights"),
        "tokens": len(hidden),
        "shape": list(weight.shape),
        "ways": rows,
        "max_sampled_logprob_error": sampled,
    }
    if as_json:
        output.print_json(report)
        return
    output.console.print(output.describe_environment(report) + "\n")
    output.print_table(
        f"A {weight.shape[0]} x {weight.shape[1]} head ({report['head']})",
        ["", "largest log-prob error", "greedy tokens changed", f"time for {DECODE_BATCH} tokens"],
        [
            (
                row["way"],
                f"{row['max_logprob_error']:.1e}",
                f"{row['greedy_tokens_changed']} of {len(hidden)}",
                output.microseconds(row["microseconds"]),
            )
            for row in rows
        ],
    )
    errors = "; ".join(f"{name}, {error:.1e}" for name, error in sampled.items())
    output.console.print(f"Largest error in the log-probs of sampled tokens: {errors}.")
    output.console.print(f"halfwide took the {rows[-1]['route']} route: {rows[-1]['why']}.")
