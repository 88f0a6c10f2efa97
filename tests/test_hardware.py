from types import SimpleNamespace

import pytest
import torch

from halfwide import hardware


@pytest.mark.parametrize(
    ("target", "family", "wave_size", "shared_kib"),
    [
        ("gfx908", "cdna", 64, 64),
        ("gfx90a", "cdna", 64, 64),
        ("gfx942:sramecc+:xnack-", "cdna", 64, 64),
        ("gfx950", "cdna", 64, 160),
        ("gfx1032", "rdna2", 32, 64),
        ("gfx1151", "rdna3", 32, 64),
        ("gfx1200", "rdna4", 32, 64),
        ("gfx1250", "cdna5", 32, 320),
        ("sm_75", "turing", 32, 64),
        ("sm_80", "ampere", 32, 163),
        ("sm_89", "ampere", 32, 99),
        ("sm_90a", "hopper", 32, 227),
        ("sm_103", "blackwell", 32, 227),
        ("sm_120", "ampere", 32, 99),
        ("gfx906", "unknown", 64, 48),
        ("gfx1010", "unknown", 32, 48),
        ("sm_150", "unknown", 32, 48),
    ],
)
def test_targets(target, family, wave_size, shared_kib):
    card = hardware.from_target(target)
    assert (card.family, card.wave_size, card.shared_memory) == (family, wave_size, shared_kib * 1024)


def test_each_devices_own_properties_win(monkeypatch):
    common = {"major": 9, "minor": 4, "shared_memory_per_block": 65536}
    cards = [
        SimpleNamespace(gcnArchName="gfx942:sramecc+", warp_size=64, multi_processor_count=38, name="MI300X", **common),
        SimpleNamespace(gcnArchName="gfx1101", warp_size=32, multi_processor_count=30, name="RX 7800", **common),
    ]
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: cards[device.index])
    first, second = (hardware.from_device.__wrapped__(torch.device("cuda", index)) for index in range(2))
    assert first == hardware.Hardware("amd", "gfx942", "cdna", 64, 38, 65536, "MI300X")
    assert second == hardware.Hardware("amd", "gfx1101", "rdna3", 32, 30, 65536, "RX 7800")
