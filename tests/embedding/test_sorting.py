"""Our two sorts against torch's stable one."""

import itertools

import pytest
import torch

pytest.importorskip("triton")

import halfwide as hw
from halfwide import hardware
from halfwide.dispatch.buffers import make_allocator
from halfwide.embedding import layout
from halfwide.embedding.batch import measure, variable_batch
from halfwide.embedding.configs.sorting import radix_sizes, tables_in_a_partition
from halfwide.embedding.launch.common import Binder
from halfwide.embedding.launch.sorting import Unsorted, make_sort
from halfwide.embedding.problem import Problem
from tests.support.emulated_ptx import emulated_ptx
from tests.support.stand_in import stand_in_gpu

# Each is the rows of the tables, the table of each feature, and the lookups of each feature.
PARTITIONED = {
    "two passes": ((1_000_000, 3, 0, 70_000), (0, 1, 2, 3, 3), (4097, 0, 5, 700, 4500)),
    "wide digits": ((9, 4_000_000), (0, 1), (30, 600)),
    "one pass": ((511, 20), (0, 1), (300, 200)),
    "three passes, features out of order": ((2**24, 50), (1, 0, 1), (100, 300, 7)),
}


def problem_of(device, rows, features=None):
    card = hardware.from_device(device) if device.type == "cuda" else hardware.from_target("sm_90")
    shape = layout.make([(count, 1) for count in rows], features, "sum", torch.float32)
    return Problem(shape, torch.float32, 2**16, card, device)


def skewed_keys(shape, counts):
    """A few lookups of each feature read no row, and so do some before the first bag and after the last."""
    parts = [torch.full((3,), shape.no_key)]
    for table, count in zip(shape.features, counts, strict=True):
        rows, _ = shape.tables[table]
        keys = shape.first_keys[table] + rows - 1 - (torch.rand(count, dtype=torch.float64) ** 4 * rows).long()
        parts.append(keys.masked_fill((torch.rand(count) < 0.05) | (rows == 0), shape.no_key))
    return torch.cat([*parts, parts[0]]).int()


def check(kind, device, rows, features, counts, carries=False, varies=False):
    device = torch.device(device)
    problem = problem_of(device, rows, features)
    if kind == "radix" and problem.hardware.vendor != "nvidia":
        pytest.skip("the radix sort is for NVIDIA GPUs")
    is_nvidia = device.type == "cuda" and problem.hardware.vendor == "nvidia"
    sort = make_sort(Binder(problem, "nvidia" if is_nvidia else "portable"), kind)
    skewed = skewed_keys(problem.layout, counts)
    bags = [2 + varies * (feature % 3) for feature in range(len(counts))]  # all but the first of each are empty
    lengths = [length for count, size in zip(counts, bags, strict=True) for length in [count] + [0] * (size - 1)]
    offsets = torch.tensor(list(itertools.accumulate(lengths, initial=3)), dtype=torch.int32, device=device)
    sizes = [size for total in bags for size in (1, total - 1)] if varies else None
    batch = measure(problem.layout, len(skewed), len(offsets), sizes)
    falling = torch.cat([part.sort(descending=True).values for part in skewed.split([3, *counts, 3])])
    for keys in (skewed, falling, torch.full_like(skewed, problem.layout.no_key)):
        values = torch.randperm(len(keys), dtype=torch.int32)
        carried = values.to(device, copy=True) if carries else None
        beside = variable_batch(problem.layout, batch, device), layout.metadata(problem.layout, device), carried
        sorting = sort(Unsorted(keys.to(device), batch, offsets, *beside), make_allocator(device))
        sorting.run()
        wanted = keys.sort(stable=True)
        assert torch.equal(sorting.keys.cpu(), wanted.values)
        if sorting.order is None:
            assert torch.equal(carried.cpu(), values[wanted.indices])
        else:
            assert torch.equal(sorting.order.cpu(), wanted.indices)
        assert (sorting.order is None) == (carries and kind == "radix" and radix_sizes(problem).passes > 1)


@pytest.mark.interpreter
@pytest.mark.parametrize(("rows", "count"), [(5, 1), (2**31 - 1, 1025)])
def test_the_merge_sort_in_the_interpreter(rows, count):
    check("merge", "cpu", [rows], None, [count])


@pytest.mark.interpreter
@pytest.mark.parametrize(("case", "carries", "varies"), [*zip(PARTITIONED, (1, 0, 1, 1), (0, 1, 0, 0), strict=True)])
def test_the_radix_sort_with_its_ptx_emulated(case, carries, varies, monkeypatch):
    monkeypatch.setattr("halfwide.embedding.launch.sorting.SCANNED_DIGITS", 512)
    monkeypatch.setattr("halfwide.embedding.launch.sorting.SCANNED_TILES", 4)  # so that totals go from trip to trip
    with emulated_ptx():
        check("radix", "cpu", *PARTITIONED[case], carries, varies)


@pytest.mark.parametrize(
    ("rows", "features", "tables_each", "passes"),
    [
        ([1_000_000] * 32, None, 1, 2),
        ([2047 * 2048, 5], None, 1, 2),
        ([2047 * 2048 + 1, 5], None, 1, 3),
        ([1_000_000] * 32, range(31, -1, -1), 32, 3),
        ([1000] * 1000, None, 8, 2),
        ([2**31 - 1], None, 1, 3),
    ],
)
def test_the_radix_sort_passes_over_the_bits_of_one_partition(rows, features, tables_each, passes):
    problem = problem_of(torch.device("cpu"), rows, features)
    assert (tables_in_a_partition(problem), radix_sizes(problem).passes) == (tables_each, passes)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["merge", "radix"])
@pytest.mark.parametrize("rows", [0, 511, 512, 1023 * 1024, 2**20, 2047 * 2048, 2**27, 2**31 - 1])
def test_small_sorts(kind, rows):
    for count in (0, 1, 505, 507, 4090, 4091, 8187, 2**16 - 6):
        check(kind, "cuda", [rows], None, [count])


@pytest.mark.gpu
@pytest.mark.parametrize("case", PARTITIONED)
def test_a_radix_sort_of_several_partitions(case):
    rows, features, counts = PARTITIONED[case]
    for scale, carries, varies in (1, True, False), (1, False, True), (601, True, False):  # the last takes two scans
        check("radix", "cuda", rows, features, [scale * count for count in counts], carries, varies)


@pytest.mark.gpu
def test_a_radix_sort_of_more_tables_than_partitions():
    check("radix", "cuda", [100 * table for table in range(700)], None, [table % 300 for table in range(700)])


@pytest.mark.compiler
@pytest.mark.parametrize(("target", "use_pdl"), [("sm_80", False), ("sm_90", True)])
def test_the_radix_sort_compiles_and_uses_pdl_from_hopper_on(target, use_pdl):
    bags = hw.nn.EmbeddingBags([(3000, 1)], bounds="ignore")
    with stand_in_gpu(target) as gpu, hw.trace() as calls:
        bags(torch.zeros(2**17, dtype=torch.int64), torch.tensor([0, 2**17]))
    assert (calls[0].route, calls[0].config.sort) == ("triton", "radix")
    scatters = [launch for launch in gpu.launches if launch.name == "scatter_digits"]
    assert ["griddepcontrol.wait" in launch.assembly for launch in scatters] == [use_pdl, use_pdl]
