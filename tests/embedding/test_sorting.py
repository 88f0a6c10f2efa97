"""Our two sorts against torch's stable one."""

import pytest
import torch

pytest.importorskip("triton")

import halfwide as hw
from halfwide import hardware
from halfwide.dispatch.buffers import make_allocator
from halfwide.embedding import layout
from halfwide.embedding.launch.common import Binder
from halfwide.embedding.launch.sorting import make_sort
from halfwide.embedding.problem import Problem
from tests.support.stand_in import stand_in_gpu


def check(kind, device, rows, count):
    device = torch.device(device)
    card = hardware.from_device(device) if device.type == "cuda" else hardware.from_target("sm_90")
    if kind == "radix" and card.vendor != "nvidia":
        pytest.skip("the radix sort is for NVIDIA GPUs")
    problem = Problem(layout.make([(rows, 1)], None, "sum", torch.float32), torch.float32, 2**16, card, device)
    is_nvidia = device.type == "cuda" and card.vendor == "nvidia"
    sort = make_sort(Binder(problem, "nvidia" if is_nvidia else "portable"), kind)
    skewed = (torch.rand(count, dtype=torch.float64) ** 4 * (rows + 1)).int()  # `rows` itself is the key of no row
    for keys in (skewed, skewed.sort(descending=True).values, torch.full_like(skewed, rows)):
        sorted_keys, order = sort(keys.to(device), make_allocator(device))
        wanted = keys.sort(stable=True)
        assert torch.equal(sorted_keys.cpu(), wanted.values)
        assert torch.equal(order.cpu(), wanted.indices)


@pytest.mark.interpreter
@pytest.mark.parametrize(("rows", "count"), [(5, 1), (2**31 - 1, 1025)])
def test_the_merge_sort_in_the_interpreter(rows, count):
    check("merge", "cpu", rows, count)


@pytest.mark.interpreter
@pytest.mark.parametrize("tiles", [1, 4, 9])
def test_the_radix_sort_s_scan_carries_its_totals_from_trip_to_trip(tiles):
    from halfwide.embedding.kernels.radix import DIGITS, scan_counts

    counts = torch.randint(4096, (tiles + 1, DIGITS.value), dtype=torch.int32)  # the last row starts as garbage
    wanted = counts.cumsum(0) - counts
    scan_counts[(2,)](counts, tiles, TILES=4, COLUMNS=DIGITS.value // 2, USE_PDL=False)
    assert torch.equal(counts.long(), wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["merge", "radix"])
def test_small_sorts(kind):
    for rows in (0, 511, 512, 2**18, 2**27, 2**31 - 1):  # each side of a further pass
        for count in (0, 1, 511, 513, 4096, 4097, 2**16):
            check(kind, "cuda", rows, count)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [511 * 4096, 512 * 4096, 5_000_001])
def test_a_radix_sort_whose_tiles_take_several_scans(count):
    check("radix", "cuda", 32_000_000, count)


@pytest.mark.compiler
@pytest.mark.parametrize(("target", "use_pdl"), [("sm_80", False), ("sm_90", True)])
def test_the_radix_sort_compiles_and_uses_pdl_from_hopper_on(target, use_pdl):
    bags = hw.nn.EmbeddingBags([(1000, 1)], bounds="ignore")
    with stand_in_gpu(target) as gpu, hw.trace() as calls:
        bags(torch.zeros(2**17, dtype=torch.int64), torch.tensor([0, 2**17]))
    assert (calls[0].route, calls[0].config.sort) == ("triton", "radix")
    scatters = [launch for launch in gpu.launches if launch.name == "scatter_digits"]
    assert ["griddepcontrol.wait" in launch.assembly for launch in scatters] == [use_pdl, use_pdl]
