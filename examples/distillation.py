"""Top-k distillation: a student's head learns a teacher's 16 likeliest tokens, and neither's logits are kept.

Run it with `python examples/distillation.py`. The two models are stand-ins, so it takes seconds on a CPU. In a real
run, `teacher_hidden` and `student_hidden` are each model's last hidden states.
"""

import torch
from torch import Tensor

import halfwide as hw

VOCABULARY, TEACHER_WIDTH, STUDENT_WIDTH = 2000, 32, 64
TOKENS, TOP, STEPS = 256, 16, 60


def distillation_loss(teacher: Tensor, student: Tensor) -> Tensor:
    """The KL divergence from the teacher, given both models' log-probs at its top ids: [tokens, k].

    All other ids count as one class. Without it, the student could put any mass that it liked on them.
    """
    teacher_rest, student_rest = ((1 - own.exp().sum(-1)).clamp(min=1e-6) for own in (teacher, student))
    at_ids = (teacher.exp() * (teacher - student)).sum(-1)
    return (at_ids + teacher_rest * (teacher_rest / student_rest).log()).mean()


def train(device: str) -> list[float]:
    """The loss at each step."""
    torch.manual_seed(0)
    teacher_weight = torch.randn(VOCABULARY, TEACHER_WIDTH, device=device).mul(0.7).bfloat16()
    student_body = torch.nn.Linear(TEACHER_WIDTH, STUDENT_WIDTH, device=device)
    student_head = hw.nn.LMHead(STUDENT_WIDTH, VOCABULARY, device=device)
    optimizer = torch.optim.Adam([*student_body.parameters(), *student_head.parameters()], lr=0.02)
    losses = []
    for _ in range(STEPS):
        teacher_hidden = torch.randn(TOKENS, TEACHER_WIDTH, device=device).bfloat16()
        with torch.no_grad():
            teacher, ids = hw.top_logprobs(teacher_hidden, teacher_weight, TOP)
        with torch.autocast(device, torch.bfloat16):
            student_hidden = student_body(teacher_hidden)
            student = student_head.logprobs_at(student_hidden, ids)
        loss = distillation_loss(teacher, student)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    history = train("cuda" if torch.cuda.is_available() else "cpu")
    for step in (*range(0, STEPS, 10), STEPS - 1):
        print(f"step {step:2}  KL {history[step]:.3f}")
