"""`halfwide bench curves`: short training runs beside an FP32 reference, from the same start on the same batches.

They use SGD, since Adam would hide a gradient of the wrong size. All is drawn on the CPU, and so is the same anywhere.
"""

import copy
import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import halfwide as hw
from halfwide._compat import tree_map
from halfwide.bench.grouped import rehearsal
from halfwide.bench.models import dlrm, mixed, qwen, rows
from halfwide.bench.progress import Track, untracked
from halfwide.bench.reports import OURS, Limits, Report, Row
from halfwide.integrations.transformers import use_experts, use_fused_loss
from halfwide.testing import judging

NARROW, REFERENCE = "BF16", "FP32"
STEPS = 40

_CPU = torch.device("cpu")
# "curve" is the largest gap from the reference's loss, as a share of how far that loss fell. "weights" is the worst
# weight's distance from the reference's, as a share of how far the reference's moved.
_BOUNDS = {"curve": 0.02, "weights": 0.1}
_SMOOTHED_STEPS = 5


class Learner(NamedTuple):
    step: Callable[[Any], Tensor]
    weights: Sequence[Tensor]  # FP32


def fall(losses: list[float]) -> float:
    """From the first loss to the mean of the last few."""
    return losses[0] - statistics.fmean(losses[-_SMOOTHED_STEPS:])


def _compare(workload: str, description: str, learners: dict[str, Learner], batches: Sequence[Any]) -> Row:
    start = [weight.detach().double() for weight in learners[REFERENCE].weights]
    variants: dict[str, Row] = {}
    moves = {}
    for name, (step, weights) in learners.items():
        with hw.trace() as calls:
            variants[name] = {"losses": torch.stack([*map(step, batches)]).tolist(), "routes": rows.routes_of(calls)}
        moves[name] = [weight.detach() - first for weight, first in zip(weights, start, strict=True)]
    reference = variants[REFERENCE]["losses"]
    for name, variant in variants.items():
        gap = float((torch.tensor(variant["losses"]) - torch.tensor(reference)).abs().max())
        worst = judging.worst(map(judging.relative_error, moves[name], moves[REFERENCE]))
        variant["errors"] = {"curve": gap / max(fall(reference), 1e-9), "weights": worst}
    return rows.make(workload, f"{description}, for {STEPS} steps of SGD.", variants, _BOUNDS)


def _sentences(vocabulary: int, *shape: int) -> Tensor:
    """Each word is followed by one of two others, and the words are a quarter of the vocabulary."""
    words = vocabulary // 4
    followers, tokens = torch.randint(words, (words, 2)), [torch.randint(words, shape[:-1])]
    for _ in range(shape[-1] - 1):
        tokens.append(followers[tokens[-1], torch.randint(2, shape[:-1])])
    return 4 * torch.stack(tokens, -1)


def _language_learner(model: Any) -> Learner:
    """At twice this rate some runs turn chaotic, and then any rounding takes them far from the reference."""
    masters = mixed.make_masters(model)
    return Learner(functools.partial(mixed.step, model, torch.optim.SGD(masters, lr=0.04)), masters)


def _language(workload: str, device: torch.device, shrunk: bool, skipped: list[str]) -> Iterator[Row]:
    has_experts = workload == "Mixture of experts"
    stock = qwen.build(qwen.QWEN3_MOE if has_experts else qwen.QWEN3_8B, shrunk=True, device=_CPU).to(device)
    ours = use_fused_loss(hw.nn.convert(copy.deepcopy(stock)))
    models = {OURS: ours, NARROW: stock, REFERENCE: copy.deepcopy(stock).float()}
    if has_experts:
        use_experts(ours, fuse_wgrad_accumulation=True)
        models[REFERENCE].set_experts_implementation("eager")
        if rehearsal.is_fatal(device):  # transformers calls it by default
            stock.set_experts_implementation("eager")
    batches = _sentences(stock.config.vocab_size, STEPS, 1 + has_experts, 4, 16).to(device)
    description = f"{qwen.describe('Qwen3' + '-MoE' * has_experts, stock, shrunk=False)}, learning a Markov chain"
    yield _compare(workload, description, {name: _language_learner(own) for name, own in models.items()}, [*batches])


def _dlrm(device: torch.device, shrunk: bool, skipped: list[str]) -> Iterator[Row]:
    """A sample's label is the sign of the sum of hidden scores, one for each row that it looks up."""
    torch.manual_seed(0)
    counts, width = [32] * 4, 16
    scores = [torch.randn(count) for count in counts]
    batches = []
    for _ in range(STEPS):
        batch = dlrm.make_batch(counts, 1024, _CPU, skew=0)  # a hot row would make SGD chaotic at any useful rate
        total = torch.stack([own[bags].sum(1) for own, bags in zip(scores, batch.bags, strict=True)]).sum(0)
        batches.append(tree_map(lambda own: own.to(device), batch._replace(labels=(total > total.median()).float())))
    dense = dlrm.Dense(len(counts), width)
    given = [(count, width) for count in counts], 25.0, device  # shapes, learning rate, device
    with torch.random.fork_rng([]):  # tables on a CPU draw from its generator, and those on a GPU don't
        variants = {OURS: dlrm.our_tables(*given)} | {name: dlrm.torch_tables(*given) for name in (NARROW, REFERENCE)}
    dlrm.initialise(list(variants.values()), _CPU)
    learners = {}
    for name, tables in variants.items():
        own = copy.deepcopy(dense).to(device)
        step = dlrm.stepper(tables, own, 0.02, autocast=name != REFERENCE)
        learners[name] = Learner(step, [*tables.weights, *own.parameters()])
    yield _compare("DLRM", f"DLRM with {len(counts)} tables of width {width}, learning rows' scores", learners, batches)


WORKLOADS: dict[str, rows.Workload] = {
    **{name: functools.partial(_language, name) for name in ("Language model", "Mixture of experts")},
    "DLRM": _dlrm,
}


def run(device: torch.device, small: bool, limits: Limits, skipped: list[str], track: Track = untracked) -> Report:
    """The report's "curves" section. Its runs are small on any device."""
    return rows.section(WORKLOADS, device, small, skipped, track)
