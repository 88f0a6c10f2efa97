"""One immutable record per device: what the planner may assume of it."""

import functools
import re
from dataclasses import dataclass, replace

import torch

KIB = 1024


@dataclass(frozen=True)
class Hardware:
    vendor: str  # "nvidia", "amd", or the torch device type of anything else
    arch: str  # "sm_90", "gfx942", "cpu"
    family: str  # architectures that share matrix instructions, and so tiles
    wave_size: int
    compute_units: int  # as torch counts them: on RDNA, pairs of compute units
    shared_memory: int  # bytes that one workgroup may use
    name: str

    @property
    def is_gpu(self) -> bool:
        return self.vendor in ("nvidia", "amd")

    @property
    def has_wgmma(self) -> bool:
        """Warpgroup matrix instructions, fed by TMA. Blackwell dropped them."""
        return self.family == "hopper"

    @property
    def is_h200(self) -> bool:
        """An H100 with 1.4 times the memory bandwidth, which only its name tells apart. A GH200 counts too."""
        return self.has_wgmma and "H200" in self.name

    @property
    def has_pdl(self) -> bool:
        """Programmatic dependent launch."""
        return self.vendor == "nvidia" and int(self.arch.removeprefix("sm_")) >= 90

    @property
    def has_bf16_blas(self) -> bool:
        return self.family != "turing"

    @property
    def has_tf32(self) -> bool:
        """Whether torch's switches may lower its SGEMM."""
        return self.family not in ("rdna2", "turing")

    @property
    def xcds(self) -> int:
        """XCDs: dies with an L2 of their own. A partitioned card shows only its share of them."""
        per_die = {"gfx942": 38, "gfx950": 32}.get(self.arch)
        return max(1, self.compute_units // per_die) if per_die else 1


CPU = Hardware("cpu", "cpu", "cpu", 1, 1, 0, "CPU")

# Pattern of the architecture: family, wave size, and the compute units and shared memory of a typical card.
_KNOWN = {
    "gfx908": ("cdna", 64, 120, 64 * KIB, "Instinct MI100"),
    "gfx90a": ("cdna", 64, 104, 64 * KIB, "Instinct MI200"),
    "gfx942": ("cdna", 64, 304, 64 * KIB, "Instinct MI300"),
    "gfx950": ("cdna", 64, 256, 160 * KIB, "Instinct MI350"),
    "gfx103.": ("rdna2", 32, 40, 64 * KIB, "Radeon RX 6000"),
    "gfx11..": ("rdna3", 32, 48, 64 * KIB, "Radeon RX 7000"),
    "gfx120.": ("rdna4", 32, 32, 64 * KIB, "Radeon RX 9000"),
    "gfx125.": ("cdna5", 32, 256, 320 * KIB, "Instinct MI400"),
    "sm_75": ("turing", 32, 40, 64 * KIB, "T4"),
    "sm_8[07]": ("ampere", 32, 108, 163 * KIB, "A100"),
    "sm_8[69]": ("ampere", 32, 84, 99 * KIB, "RTX 30 and 40"),
    "sm_90": ("hopper", 32, 132, 227 * KIB, "H100"),
    "sm_1[01].": ("blackwell", 32, 148, 227 * KIB, "B200"),
    # Consumer Blackwell has Ampere's matrix instruction, not the B200's.
    "sm_12.": ("ampere", 32, 170, 99 * KIB, "RTX 50"),
}


def from_target(target: str) -> Hardware:
    """Describe a GPU by its architecture's name, such as "sm_90" or "gfx942:sramecc+:xnack-"."""
    if target == "cpu":
        return CPU
    named = re.fullmatch(r"(gfx[0-9a-f]{3,4})(?::\w+[+-])*|(sm_\d{2,3})[af]?", str(target))
    if not named:
        raise ValueError(f"target must look like 'gfx942', 'sm_90' or 'cpu', got {target!r}")
    arch = named[1] or named[2]
    vendor = "amd" if named[1] else "nvidia"
    for pattern, facts in _KNOWN.items():
        if re.fullmatch(pattern, arch):
            return Hardware(vendor, arch, *facts)
    # Before gfx10, whose names have four digits, every AMD GPU has 64 lanes. Every GPU has 48 KiB.
    wave_size = 64 if re.fullmatch("gfx...", arch) else 32
    return Hardware(vendor, arch, "unknown", wave_size, 32, 48 * KIB, "unknown GPU")


@functools.cache
def from_device(device: torch.device) -> Hardware:
    """Describe the device that a tensor is on. What it reports of itself overrides the table."""
    if device.type == "cpu":
        return CPU
    if device.type != "cuda":
        return replace(CPU, vendor=device.type, arch=device.type, family="unknown", name=device.type)
    properties = torch.cuda.get_device_properties(device)
    # ROCm reports a capability too (9.4 on gfx942), which says nothing of the architecture.
    known = from_target(properties.gcnArchName if torch.version.hip else f"sm_{properties.major}{properties.minor}")
    shared_memory = getattr(properties, "shared_memory_per_block_optin", 0) or getattr(
        properties, "shared_memory_per_block", known.shared_memory
    )
    return replace(
        known,
        wave_size=properties.warp_size,
        compute_units=properties.multi_processor_count,
        shared_memory=shared_memory,
        name=properties.name,
    )


def default_device() -> torch.device:
    """The current GPU, or the CPU where there is none."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def to_plan_for(device: torch.device, target: str | None) -> Hardware:
    """The hardware that a call on `device` is planned for. Meta tensors stand for the default device."""
    actual = from_device(default_device() if device.type == "meta" else device)
    if target is None:
        return actual
    named = from_target(target)
    return actual if named.arch == actual.arch else named
