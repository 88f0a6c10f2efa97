"""`halfwide bench models`: steps of whole models."""

from typing import Any

import torch

from halfwide.bench.embedding.measure import find_fbgemm
from halfwide.bench.models import decode, dlrm, moe, policy, rows

WORKLOADS: dict[str, rows.Workload] = {
    "Decode": decode.measure,
    "Policy gradient": policy.measure,
    "Mixture of experts": moe.measure,
    "DLRM": dlrm.measure,
}


def run(device: torch.device, small: bool, limits: dict[str, float], skipped: list[str]) -> dict[str, Any]:
    """The report's "models" section. Workloads that can't run here are added to `skipped`."""
    return {"fbgemm": find_fbgemm(device)[1]} | rows.section(WORKLOADS, device, small, skipped, torch_only="DLRM")


def print_report(models: dict[str, Any]) -> None:
    rows.print_rows(models["rows"])
