"""The cached launch against Triton's own."""

import contextlib
import weakref

import pytest
import torch

pytest.importorskip("triton")

from triton import knobs

import halfwide as hw
from halfwide import _compat, hardware
from halfwide.dispatch import buffers, descriptors, plans
from halfwide.dispatch.launcher import make_launcher
from halfwide.gemm.kernels import portable, sm90
from halfwide.kernels import probe
from tests.support.checks import rand
from tests.support.stand_in import stand_in_gpu

pytestmark = pytest.mark.compiler


def same_launch(first, second):
    def plain(arguments):
        return [(value.shape, value.dtype) if isinstance(value, torch.Tensor) else value for value in arguments]

    return (first.binary, first.grid, plain(first.arguments)) == (second.binary, second.grid, plain(second.arguments))


@pytest.mark.parametrize("target", ["gfx942", "sm_80"])
def test_a_cached_launch_is_the_one_that_triton_would_make(target):
    x, weight = rand(4, 64), rand(32, 64)
    huge = torch.empty(2**30 + 64, dtype=torch.bfloat16)
    calls = {
        "plain": lambda: hw.linear(x, weight),
        "float16": lambda: hw.linear(x.half(), weight.half()),
        "misaligned": lambda: hw.linear(rand(257)[1:].view(4, 64), weight),
        "storage over 2 GiB": lambda: hw.linear(x, huge[:2048].view(32, 64)),
        "stride not a multiple of 16": lambda: hw.linear(rand(4, 65)[:, :64], weight),
        "stride past 32 bits": lambda: hw.linear(huge.as_strided((2, 64), (2**30, 1)), weight),
        "bias": lambda: hw.linear(x, weight, rand(32)),
        "softcap": lambda: hw.logits(x, weight, softcap=1),
    }
    with stand_in_gpu(target) as gpu:
        for call in [*calls.values(), *calls.values()]:
            call()
        cached = gpu.launches[len(calls) :]
        for (name, call), launch in zip(calls.items(), cached, strict=True):
            plans.cache.clear()
            call()
            assert same_launch(launch, gpu.launches[-1]), name
    assert len({launch.binary for launch in cached}) == len(calls) - (target == "sm_80")  # only AMD minds 2 GiB


def test_a_cached_launch_skips_tritons_dispatch_unless_a_profiler_listens(monkeypatch):
    x, slow_launches = rand(4, 64), []
    monkeypatch.setattr(portable.matmul, "pre_run_hooks", [lambda *args, **kwargs: slow_launches.append(1)])
    with stand_in_gpu("sm_80") as gpu:
        for _ in range(3):
            hw.linear(x, x)
        assert (len(gpu.launches), len(slow_launches)) == (3, 1)
        monkeypatch.setattr(knobs.runtime.launch_enter_hook, "calls", [print])
        hw.linear(x, x)
        assert len(slow_launches) == 2


@pytest.mark.parametrize("hook", ["jit_cache_hook", "jit_post_compile_hook"])
def test_a_kernel_with_records_for_constants_compiles_under_a_hook(hook, monkeypatch):
    """vLLM sets one, to warn of late compiles."""
    from halfwide.head.kernels.portable import logit_tiles

    seen = []
    logit_tiles.device_caches.clear()
    monkeypatch.setattr(knobs.runtime, hook, lambda compile, **_: seen.append(compile["specialization_data"]))
    with stand_in_gpu("sm_80"):
        hw.logprobs(rand(4, 64), rand(9, 64), torch.arange(4))
    assert any("Flags(backward=False" in data for data in seen)


def test_batch_sizes_and_scalars_compile_nothing_new():
    weight = rand(32, 64)
    with stand_in_gpu("gfx1100") as gpu:
        for rows, scale in [(1, 1), (2, 1.0), (7, 16), (16, 0.3)]:
            hw.logits(rand(rows, 64), weight, scale=scale)
    assert len({launch.binary for launch in gpu.launches}) == 1


def test_each_launch_takes_the_stream_that_is_current():
    x = rand(4, 64)
    with stand_in_gpu("sm_80") as gpu:
        for gpu.stream in (0, 7, 9):
            hw.linear(x, x)
    assert [launch.stream for launch in gpu.launches] == [0, 7, 9]


def test_a_launch_goes_to_its_tensors_device(monkeypatch):
    current, launched_on = [0], []

    @contextlib.contextmanager
    def switch(index):
        current.append(index)
        yield
        current.pop()

    monkeypatch.setattr(_compat, "current_gpu", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "device", switch)
    fixed = {"M": 2, "N": 2, "splits": 2, "out_row_stride": 2, "out_column_stride": 1, "bias_stride": 1}
    with stand_in_gpu("sm_80") as gpu:
        gpu.launches = type("Spy", (), {"append": lambda self, launch: launched_on.append(current[-1])})()
        constants = {"BLOCK": 128, "USE_PDL": False}
        launch = make_launcher(portable.reduce_splits, torch.device("cuda", 1), fixed | constants, {})
        for _ in range(2):
            launch(1, torch.ones(8), torch.ones(4), None, 1.0, None, 1.0, None)
    assert (launched_on, current) == ([1, 1], [0])


def test_parts_of_one_tensor_are_aligned_and_apart():
    kinds = ((129,), torch.float32), ((0,), torch.int32), ((64,), torch.int64), ((), torch.int32)
    new = buffers.in_one_tensor(buffers.make_allocator(torch.device("cpu")), 4 * 129 + 8 * 64 + 4, 3)
    parts = [new(shape, (1,) * len(shape), dtype) for shape, dtype in kinds]
    assert [part - parts[0].whole.data_ptr() for part in parts] == [0, 1024, 1024, 1536]
    assert [(part.as_tensor().shape, part.as_tensor().dtype) for part in parts] == list(kinds)
    assert all(part.as_tensor().data_ptr() == part for part in parts if part.numel())


def test_what_does_not_fit_in_one_tensor_gets_its_own():
    new = buffers.in_one_tensor(buffers.make_allocator(torch.device("cpu")), 512, 1)
    made = [new((count,), (1,), torch.float32) for count in (128, 129, 128, 1)]
    assert list(map(type, made)) == [buffers.Part, torch.Tensor] * 2
    assert made[0].whole.nbytes == 1024


def test_a_part_compiles_as_a_tensor_and_is_then_launched_as_its_address():
    cpu = torch.device("cpu")
    new = buffers.in_one_tensor(buffers.make_allocator(cpu), 40, 2)
    parts = [new((8,), (1,), torch.float32), new((4,), (1,), torch.float16)]
    fixed = {"M": 2, "N": 2, "splits": 2, "out_row_stride": 2, "out_column_stride": 1, "bias_stride": 1}
    with stand_in_gpu("sm_80") as gpu:
        launch = make_launcher(portable.reduce_splits, cpu, fixed | {"BLOCK": 128, "USE_PDL": False}, {})
        for _ in range(2):
            launch(1, *parts, None, 1.0, None, 1.0, None)
    first, second = gpu.launches
    assert first.types[:2] == ("*fp32", "*fp16")
    assert [tensor.data_ptr() for tensor in first.arguments[:2]] == [*second.arguments[:2]] == parts


def test_no_plan_leaks_between_targets():
    x = rand(4, 64)
    for target, instruction in [("gfx90a", "v_mfma"), ("gfx1100", "v_wmma")] * 2:
        with stand_in_gpu(target) as gpu:
            hw.linear(x, x)
        assert instruction in gpu.launches[0].assembly
    with hw.options(target="gfx90a", route="triton"), pytest.raises(hw.RouteError, match="need tensors on"):
        hw.linear(x, x)


def test_descriptors_are_encoded_once_for_each_address(monkeypatch):
    """Only a real GPU launches this way, so the encoding is held to this Triton's own functions here."""
    x, weight, launched, encoded = rand(128, 64), rand(32, 64), [], []
    stock_run = sm90.matmul.run
    monkeypatch.setattr(sm90.matmul, "run", lambda *args, **kw: launched.append((args, stock_run(*args, **kw))))
    with stand_in_gpu("sm_90") as gpu:
        hw.linear(x, weight)
        ((arguments, binary),) = launched
        for name in ("fill_tma_descriptor", "fill_tma_descriptor_tiled"):
            setattr(gpu.utils, name, lambda address, *layout: encoded.append(address) or "map")
        gpu.launcher_cls = lambda source, metadata: (list(source.signature.values()), metadata.tensordesc_meta)
        describers = [descriptors.Describer(descriptor.block_shape) for descriptor in arguments[:2]]
        types, layouts = _compat.direct_launch(binary, encoded=True).run
        encode = descriptors.make_encoder(binary, describers)
        for _ in range(2):
            assert encode((x, weight, None)) == ["map", 128, 64, 64, 1, "map", 32, 64, 64, 1, None]
    assert encoded == [x.data_ptr(), weight.data_ptr()]
    assert (len(types), types.count("nvTmaDesc"), layouts) == (len(arguments) + 8, 2, None)


def test_a_plan_keeps_no_tensor_alive():
    x = rand(128, 64)
    alive = weakref.ref(x)
    with stand_in_gpu("sm_90") as gpu, hw.trace() as calls:
        hw.linear(x, x)
        gpu.launches.clear()
    del x
    assert calls[0].config.backend == "sm90"
    assert alive() is None


@pytest.mark.parametrize(("given", "fuses"), [({}, True), ({"enable_fp_fusion": False}, False)])
def test_fp_fusion_never_follows_tritons_default(given, fuses, monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", str(int(not fuses)))
    compiled = []
    monkeypatch.setattr(knobs.compilation, "listener", lambda metadata, **rest: compiled.append(metadata))
    with stand_in_gpu("sm_80") as gpu:
        make_launcher(probe._store_one, torch.device("cpu"), {}, given | {"num_warps": 1})(1, torch.zeros(1))
    assert len(gpu.launches) == 1
    assert [metadata["enable_fp_fusion"] for metadata in compiled] == [fuses]


def test_the_probe_does_not_leave_fp_fusion_to_tritons_default(monkeypatch):
    """Triton 3.9 warns of that, and with warnings as errors a failed probe would refuse every kernel."""
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
    compiled = []
    monkeypatch.setattr(knobs.compilation, "listener", lambda metadata, **rest: compiled.append(metadata))
    probe.compile_for(hardware.from_target("sm_80"))
    assert [metadata["enable_fp_fusion"] for metadata in compiled] == [False]
