"""How far a sampler's log-probs are from a trainer's, with BF16 logits and with halfwide's.

The sampler decodes a token at a time with a KV cache. The trainer scores the same tokens in one pass. The gap is
measured twice: for the head alone, given the same hidden states in both batch shapes, and for the whole model.

It needs halfwide's `plot` and `transformers` extras, and downloads a 270 MB model.
"""

import functools
import inspect
import json
from pathlib import Path
from typing import Annotated

import torch
import typer
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import halfwide as hw

QUESTIONS = [
    "Tell me a story about a lighthouse keeper.",
    "Explain why the sky is blue.",
    "Write a Python function that merges two sorted lists.",
    "A train covers 180 km in 2.5 hours. Work out its speed, step by step.",
    "Give me a recipe for lentil soup.",
    "What led to the fall of the Roman Empire?",
    "Write a letter to a friend who has moved abroad.",
    "How does a vaccine work?",
]
MEASURES = {
    "head": "Gap, the head alone",
    "model": "Gap, the whole model",
    "error": "The trainer's head against float64",
}


def pick(logits, tokens):
    return logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def bf16_logits(hidden, weight, tokens):
    return pick((hidden @ weight.T).float(), tokens)


def fp32_logits(hidden, weight, tokens):
    return pick(hw.logits(hidden, weight, batch_invariant=True), tokens)


def float64(hidden, weight, tokens):
    """In pieces, to bound the memory."""
    weight = weight.double()
    pieces = zip(hidden.split(1), tokens.split(1), strict=True)
    return torch.cat([pick(states.double() @ weight.T, chosen) for states, chosen in pieces])


invariant = functools.partial(hw.logprobs, batch_invariant=True)

# The sampler's head and the trainer's. A sampler that needs whole logits, as vLLM does, has the third pair.
HEADS = {
    "BF16 logits": (bf16_logits, bf16_logits),
    "hw.logprobs": (hw.logprobs, hw.logprobs),
    "hw.logits, then hw.logprobs": (fp32_logits, invariant),
    "hw.logprobs, batch_invariant": (invariant, invariant),
}
FLOOR = "float64 head"  # what is left of the gap is the layers' own


def make_prompts(tokenizer, count, device):
    chats = [[{"role": "user", "content": QUESTIONS[index % len(QUESTIONS)]}] for index in range(count)]
    tokenizer.padding_side = "left"
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    return batch["input_ids"].to(device), batch["attention_mask"].to(device)


def run_layers(model, tokens, mask, **keywords):
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
    return model.base_model(input_ids=tokens, attention_mask=mask, position_ids=positions, **keywords)


def sample(model, prompts, mask, steps):
    """The tokens that were drawn, and the hidden state that each was drawn from. Every head scores this one rollout."""
    # transformers renamed this argument, and an older one would ignore the new name.
    name = "cache" if "cache" in inspect.signature(model.base_model.forward).parameters else "past_key_values"
    cache = {name: DynamicCache(config=model.config)}
    tokens, states = [prompts], []
    for _ in steps:
        hidden = run_layers(model, tokens[-1], mask, use_cache=True, **cache).last_hidden_state[:, -1]
        tokens.append(hw.logits(hidden, model.lm_head.weight).softmax(-1).multinomial(1))
        states.append(hidden)
        mask = torch.cat([mask, torch.ones_like(tokens[-1])], 1)
    return torch.cat(tokens[1:], 1), torch.stack(states, 1)


def score(model, prompts, mask, tokens):
    """The trainer's hidden states for the same tokens."""
    fed = tokens[:, :-1]
    output = run_layers(
        model, torch.cat([prompts, fed], 1), torch.cat([mask, torch.ones_like(fed)], 1), use_cache=False
    )
    return output.last_hidden_state[:, -tokens.shape[1] :].contiguous()


def measure(weight, tokens, sampled, scored, track):
    """Each token's absolute difference in log-prob, by measure and by head."""
    exact = float64(scored, weight, tokens)
    differences = {name: {} for name in MEASURES}
    for name, (sampler, trainer) in HEADS.items():
        steps = track(range(tokens.shape[1]), description=name)
        stepwise = torch.stack([sampler(sampled[:, i].contiguous(), weight, tokens[:, i]) for i in steps], 1).double()
        at_once = trainer(scored, weight, tokens).double()
        differences["head"][name] = stepwise - trainer(sampled, weight, tokens)
        differences["model"][name] = stepwise - at_once
        differences["error"][name] = at_once - exact
    differences["model"][FLOOR] = float64(sampled, weight, tokens) - exact
    return {key: {name: d.abs().flatten().cpu() for name, d in heads.items()} for key, heads in differences.items()}


def summarise(gaps):
    figures = {"mean": gaps.mean(), "max": gaps.max(), "equal": (gaps == 0).double().mean()}
    return {name: float(f"{value:.3g}") for name, value in figures.items()}


def plot(gaps, title, path):
    figure = Figure(figsize=(12, 4.8), layout="constrained")
    styles = dict(zip([*HEADS, FLOOR], ["C3-", "C1-", "C2--", "C0-", "k:"], strict=True))
    for axes, (key, heads) in zip(figure.subplots(1, len(gaps), sharey=True), gaps.items(), strict=True):
        sizes = torch.logspace(-4 if key == "model" else -8, 0, 400, dtype=torch.float64)
        for name, values in heads.items():
            label = f"{name}: " + (f"mean {values.mean():.2g}" if values.any() else "exactly 0")
            axes.plot(sizes, 100 * (values > sizes[:, None]).double().mean(1), styles[name], label=label)
        axes.set(title=MEASURES[key], xscale="log", xlabel="absolute difference in log-prob", ylim=(-2, 102))
        axes.legend(fontsize=9, frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.2))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("% of tokens that differ by more")
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=85)


def show(console, figures):
    for key, heads in figures.items():
        table = Table("head", "mean", "max", "equal bits", title=MEASURES[key], box=None)
        for name, found in heads.items():
            table.add_row(name, f"{found['mean']:.2g}", f"{found['max']:.2g}", f"{found['equal']:.1%}")
        console.print(table, "")


app = typer.Typer(add_completion=False, rich_markup_mode=None)


@app.command(help=__doc__)
@torch.no_grad()
def main(
    checkpoint: Annotated[str, typer.Option(help="SmolLM2's name or folder.")] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    sequences: Annotated[int, typer.Option(min=1, help="How many are sampled together.")] = 8,
    length: Annotated[int, typer.Option(min=1, help="New tokens in each, whether or not its answer ends sooner.")] = 48,
    device: Annotated[str | None, typer.Option(help="cpu or cuda.", show_default="a GPU if there is one")] = None,
    seed: Annotated[int, typer.Option(help="For the sampling.")] = 0,
    out: Annotated[Path, typer.Option(help="Write OUT.png and OUT.json.")] = Path("halfwide-gap"),
):
    if not out.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {out.parent}", param_hint="--out")
    place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    console = Console()
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16).to(place)
    prompts, mask = make_prompts(AutoTokenizer.from_pretrained(checkpoint), sequences, place)

    torch.manual_seed(seed)
    with Progress(console=Console(stderr=True)) as progress:
        tokens, sampled = sample(model, prompts, mask, progress.track(range(length), description="Sampler"))
        for _ in progress.track(range(1), description="Trainer"):
            scored = score(model, prompts, mask, tokens)
        gaps = measure(model.lm_head.weight, tokens, sampled, scored, progress.track)

    hardware = torch.cuda.get_device_name(place) if place.type == "cuda" else place.type.upper()
    figures = {key: {name: summarise(values) for name, values in heads.items()} for key, heads in gaps.items()}
    run = {"checkpoint": checkpoint, "device": hardware, "torch": torch.__version__, "halfwide": hw.__version__}
    report = {"version": 1, **run, "sequences": sequences, "length": length, "seed": seed, "figures": figures}
    Path(f"{out}.json").write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    title = f"{Path(checkpoint).name} in BF16, {sequences} x {length} tokens, {hardware}, torch {torch.__version__}"
    plot(gaps, title, f"{out}.png")
    show(console, figures)
    console.print(f"Wrote {out}.png and {out}.json")


if __name__ == "__main__":
    app()
