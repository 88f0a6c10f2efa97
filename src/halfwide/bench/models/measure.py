"""`halfwide bench models`: steps of whole models."""

import torch

from halfwide.bench.embedding.measure import find_fbgemm
from halfwide.bench.models import decode, dlrm, moe, policy, rows
from halfwide.bench.progress import Track, untracked
from halfwide.bench.reports import Limits, Report

WORKLOADS: dict[str, rows.Workload] = {
    "Decode": decode.measure,
    "Policy gradient": policy.measure,
    "Mixture of experts": moe.measure,
    "DLRM": dlrm.measure,
}


def run(device: torch.device, small: bool, limits: Limits, skipped: list[str], track: Track = untracked) -> Report:
    """The report's "models" section. Workloads that can't run here are added to `skipped`."""
    return {"fbgemm": find_fbgemm(device).version} | rows.section(WORKLOADS, device, small, skipped, track)
