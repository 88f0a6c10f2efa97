"""Tuning `logprobs`: both passes of the suite's heads, and a trial against float64."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from halfwide.bench.head.measure import WORKLOADS, shrunk
from halfwide.bench.timing import Run
from halfwide.bench.tuning import Launch, Part, error_fault, launch_by_rule, matrix_bytes, random_matrix, spread
from halfwide.dispatch import options
from halfwide.hardware import Hardware
from halfwide.head.passes.backward import Outlet
from halfwide.head.problem import (
    DEFAULT_SCRATCH,
    FAST_TANH_MAX_CAP,
    Flags,
    Operands,
    Problem,
    Request,
    Wanted,
    describe,
)
from halfwide.head.routes import LOGPROBS
from halfwide.head.steps import Saved
from halfwide.testing import judging

_CHECKED_TOKENS = 64
_CHECKED_CLASSES = 1024  # of the weight's gradient, besides the targets
_OUTPUT_BOUND = 5e-4  # on the largest error of an output, for each 4096 features
_GRADIENT_BOUND = 2**-7  # on the relative L2 error: a gradient is rounded to 16 bits twice
_NEGLIGIBLE = 1e-6  # as a logit's gradient
_IGNORED = -100
_WANTED = Wanted(hidden=True, weight=True, bias=False, lora_xa=False, lora_b=False)


def _request(classes: int, flags: Flags | None = None) -> Request:
    """One that has these flags, or none."""
    softcap = None
    if flags and flags.capped:
        softcap = 30.0 if flags.fast_tanh else 2.0 * FAST_TANH_MAX_CAP
    return Request(
        options_key=options.encode(options.Options()),
        scale=0.75 if flags and flags.scaled else 1.0,
        softcap=softcap,
        ignore_index=_IGNORED,
        vocab_start=0,
        classes=classes,
        vocab_size=classes,
        entropy=bool(flags and flags.entropy),
        mean_logprob=bool(flags and flags.mean_logprob),
        log_collision=bool(flags and flags.log_collision),
        batch_invariant=False,
        saves_exp=bool(flags and flags.saves_exp),
        trained="hidden weight",
    )


def _operands(problem: Problem) -> Operands:
    """Logits have a trained model's spread, of about 3. In a batch, one token is ignored."""
    tokens, classes, features, device = problem.tokens, problem.weight.rows, problem.weight.columns, problem.device
    hidden = torch.randn(tokens, features, dtype=problem.weight.dtype, device=device)
    (weight,) = random_matrix(problem.weight, 3 / features**0.5, device)
    bias = torch.randn(classes, device=device) if problem.flags.biased else None
    lora_xa = lora_b = None
    if problem.rank:
        lora_xa = torch.randn(tokens, problem.rank, device=device)
        lora_b = torch.randn(classes, problem.rank, device=device) / problem.rank**0.5
    targets = torch.randint(classes, (tokens,), device=device)
    targets[1:2] = _IGNORED
    return Operands(hidden, weight, bias, lora_xa, lora_b, targets)


class _Trial:
    """A candidate runs the problem's pass, and the rule's choice runs the other one where that is needed."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.operands = hidden, weight, bias, lora_xa, lora_b, _ = _operands(problem)
        self.request = _request(problem.weight.rows, problem.flags)
        self.checks_gradients = problem.backward or problem.flags.saves_exp  # only they show the saved exponentials
        other_pass = replace(problem, flags=replace(problem.flags, backward=not problem.backward))
        self.other_pass = launch_by_rule(LOGPROBS, other_pass)
        checked = [token for token in spread(problem.tokens, _CHECKED_TOKENS) if token != 1]
        self.tokens = torch.tensor(checked, device=problem.device)
        self.logits = judging.exact_matmul(hidden[self.tokens], weight.t())
        if bias is not None:
            self.logits += bias
        if lora_xa is not None and lora_b is not None:
            self.logits += judging.exact_matmul(lora_xa[self.tokens], lora_b.t())

    def _temperatures(self) -> Tensor:
        """New ones each time, or a candidate could pass on what the one before it left in scratch memory."""
        return 1 + torch.rand(self.problem.tokens, device=self.problem.device) / 4

    def _forward(self, launch: Launch, temperatures: Tensor) -> tuple[Saved, list[Tensor]]:
        """What backward needs, and the differentiable outputs."""
        sums, exp, row_max, logprob, logsumexp, _, *optional = launch(self.operands, self.request, temperatures)
        return Saved(temperatures, sums, exp, row_max), [logprob, logsumexp, *optional]

    def _z(self, logits: Tensor, temperatures: Tensor) -> Tensor:
        scaled, softcap = logits * self.request.scale, self.request.softcap
        return (softcap * torch.tanh(scaled / softcap) if softcap else scaled) / temperatures[self.tokens, None]

    def _exact_outputs(self, logits: Tensor, temperatures: Tensor) -> Tensor:
        """[outputs, checked tokens]"""
        request, z = self.request, self._z(logits, temperatures)
        log_p = z.log_softmax(1)
        optional = {
            "entropy": lambda: -(log_p.exp() * log_p).sum(1),
            "mean_logprob": lambda: log_p.mean(1),
            "log_collision": lambda: (2 * log_p).logsumexp(1),
        }
        logprob = log_p.gather(1, self.operands.targets[self.tokens, None])[:, 0]
        return torch.stack([logprob, z.logsumexp(1), *(optional[name]() for name in request.optional_outputs)])

    def _gradient_fault(self, backward: Launch, saved: Saved, logits: Tensor, exact: Tensor) -> str | None:
        """Only the checked tokens get an upstream gradient, so that they alone make the weight's."""
        hidden, weight, *_, targets = self.operands
        upstream = saved.temperatures.new_zeros(len(exact), len(hidden))
        upstream[:, self.tokens] = 0.5 + torch.rand(exact.shape, device=hidden.device)
        rows = [row.clone() for row in upstream]  # each is then aligned
        grad_hidden, grad_weight, *_ = backward(self.operands, self.request, saved, rows, _WANTED, Outlet())
        if not (grad_hidden.amax().isfinite() and grad_weight.amax().isfinite()):
            return "wrong gradient: it is not finite"
        (dlogits,) = torch.autograd.grad(exact, logits, upstream[:, self.tokens].double())
        classes = torch.cat([targets.new_tensor(spread(len(weight), _CHECKED_CLASSES)), targets[self.tokens]])
        exact_hidden = judging.exact_matmul(dlogits, weight)
        sizes = dlogits[:, classes].norm(dim=0)[:, None] + _NEGLIGIBLE  # or the targets' rows would hide all others
        if self.request.saves_exp and self.request.optional_outputs:
            # These outputs' terms in p may cancel, but each carries the rounding of a kept p. So the size is p's.
            sizes += self._z(self.logits, saved.temperatures).softmax(1)[:, classes].norm(dim=0)[:, None]
        exact_weight = dlogits[:, classes].t() @ hidden[self.tokens].double() / sizes
        fault = error_fault("gradient of hidden", grad_hidden[self.tokens], exact_hidden, _GRADIENT_BOUND)
        return fault or error_fault(
            "gradient of the weight", grad_weight[classes] / sizes, exact_weight, _GRADIENT_BOUND
        )

    def fault(self, launch: Launch, route: str, is_default: bool) -> str | None:
        forward, backward = (self.other_pass, launch) if self.problem.backward else (launch, self.other_pass)
        saved, outputs = self._forward(forward, self._temperatures())
        with torch.enable_grad():
            logits = self.logits.detach().requires_grad_()
            exact = self._exact_outputs(logits, saved.temperatures)
        found = torch.stack(outputs)
        error = float((found[:, self.tokens] - exact.detach()).abs().max()) if found.isfinite().all() else torch.inf
        if error > _OUTPUT_BOUND * max(1, self.problem.weight.columns / 4096):
            return f"wrong result: an output is off by {error:.1e}"
        return self._gradient_fault(backward, saved, logits, exact) if self.checks_gradients else None

    @functools.cached_property
    def _backward_arguments(self) -> tuple[Saved, list[Tensor], Wanted, Outlet]:
        """Every token has a gradient here: a card multiplies zeros faster, since they take less power."""
        saved, outputs = self._forward(self.other_pass, self._temperatures())
        return saved, [torch.ones_like(output) for output in outputs], _WANTED, Outlet()

    def timed(self, launch: Launch) -> Run:
        arguments = self._backward_arguments if self.problem.backward else (self._temperatures(),)
        return functools.partial(launch, self.operands, self.request, *arguments)


def _bytes_needed(problem: Problem) -> int:
    tokens, classes = problem.tokens, problem.weight.rows
    operands = matrix_bytes(problem.weight) + 2 * tokens * problem.weight.columns
    lora = 4 * problem.rank * (tokens + classes)
    saved = 2 * tokens * classes * problem.flags.saves_exp
    reference = 8 * 8 * min(tokens, _CHECKED_TOKENS) * classes  # autograd holds several copies in float64
    return 2 * (operands + lora + saved) + reference + DEFAULT_SCRATCH


def _problems(small: bool, card: Hardware, device: torch.device) -> list[Problem]:
    """Forward, backward, and backward with `recompute=False`."""
    problems = []
    for shape in WORKLOADS.values():
        tokens, classes, features = shrunk(shape, most_tokens=32) if small else shape
        hidden, weight = (torch.empty(n, features, dtype=torch.bfloat16, device="meta") for n in (tokens, classes))
        operands = Operands(hidden, weight, None, None, None, hidden.new_empty(tokens, dtype=torch.int64))
        for backward, saves_exp in ((False, False), (True, False), (True, True)):
            described = describe(operands, _request(classes)._replace(saves_exp=saves_exp), backward)
            problems.append(replace(described, hardware=card, device=device))
    return problems


PART = Part(
    op=LOGPROBS,
    suites={"logprobs": _problems},
    can_tune=lambda problem: bool(problem.tokens and problem.weight.span) and not problem.batch_invariant,
    bytes_needed=_bytes_needed,
    trial=_Trial,
)
