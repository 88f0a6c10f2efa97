"""What only a real GPU can show of the grouped ops."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import halfwide as hw
from halfwide.grouped.ops import COMPILES_LISTS
from halfwide.testing.grouped.cases import ALIGNED, ODD, OPS, UNEVEN, add_wgrad, forward
from halfwide.testing.grouped.operands import make, run
from halfwide.testing.judging import bits, relative_error
from tests.support.checks import moved, no_waiting, rand, runs_on
from tests.support.experts import check_operands

pytestmark = pytest.mark.gpu

EACH_OP = pytest.mark.parametrize("op", [forward, add_wgrad], ids=OPS)
EACH_KERNEL = pytest.mark.parametrize("widths", [ALIGNED, ODD], ids=["aligned", "odd"])
EACH_STORAGE = pytest.mark.parametrize("storage", ["stacked", "reversed"])
BUSY = 1, 3000, 0, 64, 517, 1290, 63, 4097


class Step:
    """A layer's forward pass, its input's gradient, and its weight's gradient added into FP32."""

    def __init__(self, widths, storage, tokens=300):
        self.x, self.upstream = (rand(tokens, width, device="cuda") for width in reversed(widths))
        self.weight = make(forward(UNEVEN, *widths, storage=storage), "cuda").matrices
        self.main_grad = make(add_wgrad(UNEVEN, *widths, storage=storage), "cuda").matrices

    def __call__(self, sizes):
        result = hw.grouped_mm(self.x, self.weight, sizes)
        grad = hw.grouped_mm(self.upstream, self.weight, sizes, transposed=True)
        hw.grouped_wgrad(self.upstream, self.x, sizes, out=self.main_grad)
        return result, grad

    def from_ones(self, action):
        for member in self.main_grad:
            member.fill_(1)
        return [tensor.clone() for tensor in (*action(), *self.main_grad)]


def assert_same(got, want):
    assert all(torch.equal(a, b) for a, b in zip(got, want, strict=True))


def capture(function):
    """Capture also fails on any host synchronisation."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function()
    with torch.cuda.graph(graph, stream=side):
        captured = function()
    return lambda: (graph.replay(), captured)[1]


@EACH_KERNEL
@EACH_STORAGE
@pytest.mark.parametrize("listed", [False, True])
def test_nothing_waits_for_the_gpu(listed, storage, widths):
    """Not even when the sizes and the addresses are new."""
    warm, fresh = Step(widths, storage), Step(widths, storage)
    first, second = (list(s) if listed else torch.tensor(s, device="cuda") for s in (UNEVEN, UNEVEN[::-1]))
    warm(first)
    with runs_on("triton"), no_waiting():
        torch.cuda._sleep(400_000_000)
        fresh(second)
        assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_backward_pass_does_not_wait_either(dtype):
    shapes = (300, ALIGNED[1]), (len(UNEVEN), *ALIGNED), (len(UNEVEN), ALIGNED[0])
    x, weight, bias = (rand(*shape, dtype=dtype, device="cuda").requires_grad_() for shape in shapes)
    sizes = torch.tensor(UNEVEN, device="cuda")

    def step():
        result = hw.grouped_mm(x, weight, sizes, bias, out_dtype=torch.float32)
        return torch.autograd.grad(result.square().mean(), (x, weight, bias))

    with runs_on("triton"):
        replay = capture(step)
        sizes.copy_(sizes.flip(0))
        assert_same(replay(), step())


@EACH_KERNEL
@EACH_STORAGE
def test_a_graph_is_replayed_with_other_sizes(storage, widths):
    step, sizes = Step(widths, storage), torch.tensor(UNEVEN, device="cuda")
    with runs_on("triton"):
        replay = capture(lambda: step(sizes))
        for counts in (UNEVEN, (0, 300, 0, 0, 0), (0,) * 5, (1, 2, 3, 4, 5), (100, -4, 2**40, 7, 7), (60,) * 5):
            sizes.copy_(torch.tensor(counts))
            step.x.normal_()
            replayed = step.from_ones(replay)
            assert_same(replayed, step.from_ones(lambda: step(sizes)))
            groups = forward(counts, *widths, 300).groups
            assert [bool((grad != 1).any()) for grad in replayed[2:]] == [rows.start < rows.stop for rows in groups]


@pytest.mark.parametrize("route", ["triton", "blas"])
@EACH_STORAGE
def test_a_graph_keeps_its_listed_sizes_and_addresses_whatever_runs_in_between(storage, route):
    step, other = Step(ALIGNED, storage), Step(ALIGNED, storage)
    with hw.options(route=route), runs_on(route):
        replay = capture(lambda: step(list(UNEVEN)))
        wanted = step.from_ones(lambda: step(list(UNEVEN)))
        # Enough new sizes and orders of members to turn over a cache of addresses, or a pool of staging buffers.
        for turn in range(1200 if route == "triton" else 3):
            order = torch.randperm(len(UNEVEN)).tolist()
            other.weight, other.main_grad = ([both[e] for e in order] for both in (other.weight, other.main_grad))
            other([turn % 100, turn // 100, 3, 0, 1])
        assert_same(step.from_ones(replay), wanted)


@EACH_KERNEL
def test_sizes_and_addresses_may_be_new_to_a_capture(widths):
    warm, step, graph = Step(widths, "reversed"), Step(widths, "reversed"), torch.cuda.CUDAGraph()
    sizes = [7, 100, 0, 31, 90]
    with runs_on("triton"):
        warm(list(UNEVEN))
        with torch.cuda.graph(graph):
            captured = step(sizes)
        # Before any replay: what the capture would upload has not arrived yet.
        eager = step.from_ones(lambda: step(sizes))
        assert_same(step.from_ones(lambda: (graph.replay(), captured)[1]), eager)


@pytest.mark.usefixtures("stock_torch")
@EACH_STORAGE
def test_reduce_overhead(storage):
    torch.compiler.reset()
    step = Step(ALIGNED, storage)
    for tensor in [step.main_grad] if storage == "stacked" else step.main_grad:
        torch._dynamo.mark_static_address(tensor)
    compiled = torch.compile(
        lambda sizes: step(sizes), mode="reduce-overhead", fullgraph=COMPILES_LISTS or storage == "stacked"
    )
    with runs_on("triton"):
        for turn in range(5):
            sizes = torch.tensor(UNEVEN, device="cuda").roll(turn)
            torch.compiler.cudagraph_mark_step_begin()
            assert_same(step.from_ones(lambda s=sizes: compiled(s)), step.from_ones(lambda s=sizes: step(s)))


@pytest.mark.parametrize("route", ["triton", "blas", "torch"])
@EACH_STORAGE
def test_a_side_stream_keeps_its_order(storage, route):
    step, sizes = Step(ALIGNED, storage), list(UNEVEN)
    with hw.options(route=route), runs_on(route):
        wanted, fresh = step.from_ones(lambda: step(sizes)), step.x.clone()
        step.x.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)  # a launch on the wrong stream would now read the old x
            step.x.copy_(fresh)
            got = step.from_ones(lambda: step(sizes))
        torch.cuda.synchronize()
    assert_same(got, wanted)


def test_addresses_that_a_busy_stream_has_yet_to_upload_are_not_read_from_another():
    warm, step, sizes = Step(ALIGNED, "reversed"), Step(ALIGNED, "reversed"), [9, 80, 0, 33, 101]
    warm(list(UNEVEN))
    torch.cuda.synchronize()
    results = []
    with runs_on("triton"):
        for delay in (200_000_000, 0):
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(delay)
                results.append(hw.grouped_mm(step.x, step.weight, sizes))
    torch.cuda.synchronize()
    assert torch.equal(*results)


@EACH_OP
def test_a_new_threads_first_call_is_a_cached_launch(op):
    case = op(UNEVEN, *ALIGNED, storage="reversed")
    check_operands(case, make(case, "cuda"), "triton")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(check_operands, case, make(case, "cuda", 1), "triton").result()


@pytest.mark.usefixtures("stock_torch")
@EACH_STORAGE
@pytest.mark.parametrize(("route", "precise"), [("triton", False), ("triton", True), ("blas", False)])
def test_a_weight_gradient_takes_no_temporary_as_large_as_one_experts(route, precise, storage):
    case = add_wgrad(BUSY, 776, 1032, storage=storage, precise=precise, given="list" if route == "blas" else "int64")
    operands = make(case, "cuda")
    with hw.options(route=route), runs_on(route):
        run(case, operands)  # the vendor's library keeps a workspace from its first call on
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run(case, operands)
    assert torch.cuda.max_memory_allocated() - before < operands.matrices[0].nbytes // 8


@EACH_STORAGE
@EACH_KERNEL
def test_a_weight_gradient_is_one_kernel(widths, storage):
    case = add_wgrad(UNEVEN, *widths, storage=storage)
    operands = make(case, "cuda")
    run(case, operands)
    torch.cuda.synchronize()
    with runs_on("triton"), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run(case, operands)
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    # Besides it there may be one copy or fill of integers: the sizes, the addresses, and the tile counter's zero.
    kernels = [name for name in names if not (name.startswith("Memcpy") or "FillFunctor<long>" in name)]
    assert kernels == ["grouped_wgrad"], names


@EACH_OP
@EACH_STORAGE
@pytest.mark.parametrize("widths", [(776, 1032), (1001, 515)], ids=str)
def test_results_repeat_bit_for_bit(op, storage, widths):
    case = op(BUSY, *widths, storage=storage)
    operands = make(case, "cuda")
    start, results = [bits(buffer).clone() for buffer in operands.buffers], None
    with runs_on("triton"):
        for _ in range(30):
            for buffer, old in zip(operands.buffers, start, strict=True):
                bits(buffer).copy_(old)
            run(case, operands)
            results = results or [bits(buffer).clone() for buffer in operands.buffers]
            assert_same(map(bits, operands.buffers), results)


def needs_gibibytes(count):
    if torch.cuda.mem_get_info()[0] < (count + 1) * 2**30:
        pytest.skip(f"needs {count} GiB of free GPU memory")


@pytest.fixture
def _return_memory():
    """Other processes may be testing on the same GPU."""
    yield
    torch.cuda.empty_cache()


@pytest.mark.usefixtures("_return_memory")
@EACH_OP
@EACH_KERNEL
def test_experts_past_2_to_the_31_elements_and_over_4_gib_apart(op, widths):
    needs_gibibytes(9)
    case = op((70, 133), *widths)
    operands = make(case, "cuda")
    apart = moved(operands.matrices, (2**31 + 64, *operands.matrices.stride()[1:]))
    for matrices in (apart, [apart[1], apart[0]]):
        check_operands(case, operands._replace(matrices=matrices), "triton")


@pytest.mark.usefixtures("_return_memory")
@pytest.mark.parametrize("width", [4104, 4101])
def test_tokens_past_2_to_the_31_elements(width):
    needs_gibibytes(5)
    tokens, last = 2**19, slice(-150, None)
    sizes = torch.tensor([tokens - 150, 150], device="cuda")
    narrow, weight = rand(tokens, 16, device="cuda"), rand(2, width, 16, device="cuda")
    with runs_on("triton"):
        wide = hw.grouped_mm(narrow, weight, sizes)
        back = hw.grouped_mm(wide, weight, sizes, transposed=True, out_dtype=torch.float32)
        by_rows = hw.grouped_wgrad(wide, narrow, sizes, out=torch.zeros(2, width, 16, device="cuda"))
        by_columns = hw.grouped_wgrad(narrow, wide, sizes, out=torch.zeros(2, 16, width, device="cuda"))
    assert wide[last].storage_offset() > 2**31
    narrow, wide, weight = narrow[last].double(), wide[last].double(), weight[1].double()
    assert relative_error(wide, narrow @ weight.T) < 2**-8
    assert relative_error(back[last], wide @ weight) < 1e-5
    assert relative_error(by_rows[1], wide.T @ narrow) < 2e-6
    assert relative_error(by_columns[1], narrow.T @ wide) < 2e-6


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@EACH_OP
def test_two_gpus_in_one_process(op):
    case = op(UNEVEN, *ALIGNED, storage="reversed", given="list")
    for device in ("cuda:0", "cuda:1") * 2:
        check_operands(case, make(case, device), "triton")
