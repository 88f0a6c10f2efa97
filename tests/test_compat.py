"""Without any one private name of torch or Triton, halfwide imports, and each feature is right or names what it lacks.

Run as a script, this file imports torch, and then forks for each name that it reads. So it imports halfwide late.
"""

import ast
import contextlib
import functools
import json
import os
import pkgutil
import re
import subprocess
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close

SOURCE = Path(__file__).parent.parent / "src" / "halfwide"
COMPAT = ast.parse((SOURCE / "_compat.py").read_text(encoding="utf-8"))
STRINGS = {node.value for node in ast.walk(COMPAT) if isinstance(node, ast.Constant) and isinstance(node.value, str)}
PATHS = sorted(text for text in STRINGS if re.fullmatch(r"(torch|triton)(\.\w+)+", text) and text != "torch._dynamo")
# TorchRec can't be imported without ShardedTensor, and nothing else of ours uses that.
TORCH_PATHS = [path for path in PATHS if re.match(r"torch\b.*\._", path) and "._shard." not in path]
ONLY_IN_GPU_BUILDS = "torch._C._cuda_getDevice"


def last_name(path):
    return re.sub(r"\.(__get__|__and__|items)$", "", path).rpartition(".")[2]


# What is lost with each name. Without any other, everything works.
LOST = {
    "TorchDispatchMode": {"explain"},
    "_current_graph_task_id": {"two_lookups", "table_optimizer", "main_grad"},
    "_get_current_dispatch_mode_stack": {"explain"},
    "_will_engine_execute_node": {"partial_pass_with_tables"},
    "in_compiled_autograd_region": {"two_lookups", "table_optimizer"},
    "nontraceable_tensor_subclasses": {"table_optimizer"},
    "queue_callback": {"two_lookups", "table_optimizer"},
}
# torch's own Python needs these. A torch that dropped one would not, so they are back once halfwide is imported.
NEEDED_BY_TORCH = set(
    """
    DisableTorchFunctionSubclass FakeTensor TorchDispatchMode _are_functorch_transforms_active _cdata
    _current_graph_task_id _current_level _disable_dynamo _foreach_supported_types _get_cublas_allow_fp16_accumulation
    _increment_version _is_exporting_flag _is_fwd_grad_enabled _is_tracing _len_torch_dispatch_stack
    _set_fwd_grad_enabled _version get_interpreter_stack is_checkpoint_valid queue_callback tree_leaves tree_map
    tree_map_only try_get
    """.split()  # noqa: SIM905
)
# Dynamo traces the code that uses these, and must find no reason to break the graph in their fallbacks.
TRACED = {"_are_functorch_transforms_active", "_current_level", "_is_any_autocast_enabled", "_is_exporting_flag"}


# The features. Operands are small integers, so that 16-bit results are exact.


def operands(*shapes):
    return [torch.randint(-2, 3, shape).bfloat16().requires_grad_() for shape in shapes]


def compare(ours, stock, inputs, tolerance=0.0):
    """The result and the gradients, against those of `stock` in float64."""
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    got, want = ours(*inputs), stock(*wide)
    assert_close(got.double(), want, rtol=0, atol=1e-5)
    got.sum().backward()
    want.sum().backward()
    for tensor, reference in zip(inputs, wide, strict=True):
        assert_close(tensor.grad.double(), reference.grad, rtol=tolerance, atol=tolerance)


def gemms(hw):
    compare(hw.mm, torch.mm, operands((4, 8), (8, 6)))
    compare(hw.linear, F.linear, operands((4, 8), (6, 8), (6,)))
    a, b = (tensor.detach() for tensor in operands((4, 8), (8, 6)))
    want = a.float() @ b.float()
    assert_close(hw.mm(a, b, out=torch.ones(4, 6), beta=1.0), want + 1)
    assert_close(hw.mm(torch._efficientzerotensor(4, 8, dtype=a.dtype), b), torch.zeros(4, 6))
    with torch.autocast("cpu"):
        assert_close(hw.mm(a.float(), b), want)
    with torch.no_grad():
        assert_close(hw.mm(torch._neg_view(a), b), -want)


def losses(hw):
    targets = torch.tensor([0, 5, -100, 2])

    def stock(x, weight, **options):
        return F.cross_entropy(x @ weight.T, targets, **options)

    with torch.autocast("cpu", torch.float16):
        compare(lambda *given: hw.cross_entropy(*given, targets), stock, operands((4, 8), (6, 8)), 0.02)
    inputs = operands((4, 8), (6, 8))
    compare(lambda *given: -hw.logprobs(*given, targets), functools.partial(stock, reduction="none"), inputs, 0.02)
    with pytest.raises(NotImplementedError, match="no batch of gradients"):
        torch.autograd.grad(hw.logprobs(*inputs, targets), inputs, torch.eye(4), is_grads_batched=True)


def experts(hw):
    def stock(x, weight):
        return torch.cat([x[:1] @ weight[0].T, x[1:] @ weight[1].T])

    compare(lambda x, weight: hw.grouped_mm(x, weight, torch.tensor([1, 3])), stock, operands((4, 8), (2, 6, 8)))


@contextlib.contextmanager
def tables_that_move(hw, step):
    """Gives tables and a lookup of row 1, which the block must lower by `step`. If it raises, nothing may change."""
    tables = hw.nn.EmbeddingBags([(4, 8)], hw.optim.SGD(1.0), dtype=torch.float32, device="cpu")
    want = tables.table_weights()[0].clone()
    try:
        yield tables, functools.partial(tables, torch.tensor([1]), torch.tensor([0, 1]))
        want[1] -= step
    finally:
        assert_close(tables.table_weights()[0], want)


def one_lookup(hw):
    with tables_that_move(hw, 1) as (tables, look_up):
        assert_close(look_up()[0], tables.table_weights()[0][1].clone())
        look_up().sum().backward()


def two_lookups(hw):
    with tables_that_move(hw, 2) as (_, look_up):
        (look_up() + look_up()).sum().backward()


def table_optimizer(hw):
    with tables_that_move(hw, 8**-0.5) as (tables, look_up):
        optimizer = hw.optim.TableOptimizer(tables)
        look_up().sum().backward()
        optimizer.zero_grad(set_to_none=False)
        look_up().sum().backward()
        torch.nn.utils.clip_grad_norm_(tables.parameters(), 1.0)
        optimizer.step()


def partial_pass(hw):
    x, weight = operands((4, 8), (1, 6, 8))
    (gradient,) = torch.autograd.grad(hw.grouped_mm(x, weight, [4]).sum(), x)
    assert_close(gradient, weight[0].sum(0).expand(4, 8))


def partial_pass_with_tables(hw):
    with tables_that_move(hw, 0) as (tables, look_up):
        sample_weights = torch.ones(1, requires_grad=True)
        (gradient,) = torch.autograd.grad(look_up(sample_weights).sum(), sample_weights)
        assert_close(gradient[0], tables.table_weights()[0][1].sum())


def main_grad(hw):
    x, weight = operands((4, 8), (6, 8))
    targets = torch.arange(4)
    weight.main_grad = torch.zeros(6, 8)
    try:
        hw.cross_entropy(x, weight, targets, main_grad=True).backward()
    except NotImplementedError:
        assert not weight.main_grad.any()
        raise
    hw.cross_entropy(x, weight, targets).backward()
    assert_close(weight.main_grad, weight.grad.float(), rtol=0.01, atol=0.01)


def transforms(hw):
    a, b = (tensor.detach() for tensor in operands((4, 4), (4, 4)))
    want = a.float() @ b.float()
    assert_close(torch.func.vmap(hw.mm)(a[None], b[None])[0], want)
    assert_close(torch.func.grad(lambda a: hw.mm(a, b).sum())(a), b.sum(1).expand(4, 4))
    _, mixed = torch.func.jvp(lambda y: torch.func.jvp(lambda x: hw.mm(x, y), (a,), (a,))[1], (b,), (b,))
    assert_close(mixed, want)
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(hw.mm(forward_ad.make_dual(a, a), b)).tangent, want)
        with pytest.raises(NotImplementedError, match="no forward-mode"):
            hw.logprobs(forward_ad.make_dual(a, a), b, torch.arange(4))
    with pytest.raises(NotImplementedError, match="inside a torch.func transform"):  # noqa: RUF043
        torch.func.grad(lambda a: hw.cross_entropy(a, b, torch.arange(4)))(a)


def explain(hw):
    assert hw.explain(hw.mm, *operands((4, 8), (8, 6))).route == "widen"
    with tables_that_move(hw, 0) as (_, look_up):
        assert hw.explain(look_up).op.startswith("embedding")


def one_graph(hw):
    compare(torch.compile(hw.linear, backend="eager", fullgraph=True), F.linear, operands((4, 8), (6, 8)))


FEATURES = [gemms, losses, experts, one_lookup, two_lookups, table_optimizer, partial_pass, partial_pass_with_tables]
FEATURES += [main_grad, transforms, explain]


# Removing a name


class Without:
    """Stands for an object from which a name can't be deleted."""

    def __init__(self, original, name):
        self.original, self.hidden = original, name

    def __getattr__(self, name):
        if name == self.hidden:
            raise AttributeError(name, name=name)
        return getattr(self.original, name)


class Absent:
    """Hides a name that a class inherits from C."""

    def __get__(self, instance, owner):
        raise AttributeError


def remove(patch, path):
    name = last_name(path)
    owner_path = path[: path.rindex(f".{name}")]
    owner = pkgutil.resolve_name(owner_path)
    if owner_path.endswith("._execution_engine"):
        patch.setattr(torch.autograd.Variable, "_execution_engine", Without(owner, name))
    elif isinstance(owner, type) and name not in vars(owner):
        patch.setattr(owner, name, Absent())
    elif path != ONLY_IN_GPU_BUILDS or torch.backends.cuda.is_built():
        patch.delattr(owner, name)  # which fails for a misspelt name, where the fallback would hide it


def failures_without(path):
    """For each feature that fails, its error."""
    patch = pytest.MonkeyPatch()
    remove(patch, path)
    import halfwide as hw

    if last_name(path) in NEEDED_BY_TORCH:
        patch.undo()
    failures = {}
    for feature in FEATURES + [one_graph] * (last_name(path) in TRACED):
        try:
            feature(hw)
        except NotImplementedError as error:
            failures[feature.__name__] = str(error)
        except BaseException:
            failures[feature.__name__] = traceback.format_exc()
    return {"failures": failures, "missing": sorted(hw._compat.missing)}


def serve(bytecode_folder):
    # Each fork would otherwise repeat torch's late imports, and might compile halfwide's source again.
    torch.set_num_threads(1)
    one = torch.ones(1)
    torch.compile(torch.sin, backend="eager")(one)
    torch.func.jvp(torch.func.vmap(torch.sin), (one,), (one,))
    assert_close(one, one)
    sys.pycache_prefix, sys.dont_write_bytecode = bytecode_folder, False
    for line in sys.stdin:
        if not (child := os.fork()):
            try:
                torch.set_num_threads(1)  # remakes torch's thread pool, which autograd's threads would race to do
                print(json.dumps(failures_without(line.strip())), flush=True)
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        _, status = os.waitpid(child, 0)
        if status:
            print(json.dumps({"failures": {"import": "see stderr"}, "missing": []}), flush=True)
    os._exit(0)  # torch's own exit takes seconds


@pytest.fixture(scope="module")
def run_without(tmp_path_factory):
    if not hasattr(os, "fork"):
        pytest.skip("needs os.fork")
    command = [sys.executable, "-P", __file__, str(tmp_path_factory.mktemp("bytecode"))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def run(path):
            print(path, file=server.stdin, flush=True)
            return SimpleNamespace(**json.loads(server.stdout.readline()))

        yield run


@pytest.mark.parametrize("path", TORCH_PATHS)
@pytest.mark.stress
def test_without_a_name_of_torch_each_feature_is_right_or_names_it(path, run_without):
    report = run_without(path)
    assert set(report.failures) == LOST.get(last_name(path), set()), "\n".join(report.failures.values())
    for message in report.failures.values():
        assert f"needs {path}, which torch" in message
    is_unused = path == ONLY_IN_GPU_BUILDS and not torch.backends.cuda.is_built()
    assert report.missing == ([] if is_unused or path.startswith("torch.distributed.") else [path])  # looked up on use


def test_importing_halfwide_loads_no_compiler_and_no_triton():
    program = "import sys, halfwide; assert not {'torch._dynamo', 'triton'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_schemas_are_read_as_torch_reads_them():
    from halfwide.dispatch import library

    names = [name.removeprefix("halfwide::") for name in library._library._op_defs]
    assert "mm_out" in names
    for schema in (getattr(torch.ops.halfwide, name).default._schema for name in names):
        written = [index for index, argument in enumerate(schema.arguments) if argument.is_write]
        assert library._written_arguments(str(schema)) == written


def test_fallbacks_that_no_feature_above_reaches():
    from halfwide import _compat

    _compat._assert_now(torch.tensor(True), "sound")
    with pytest.raises(RuntimeError, match="unsound"):
        _compat._assert_now(torch.tensor(False), "unsound")

    on_meta_storage = _compat._OnMetaStorage("FakeTensor", (), {})
    assert isinstance(torch._subclasses.FakeTensorMode().from_tensor(torch.ones(2)), on_meta_storage)
    assert not isinstance(torch.nn.Parameter(torch.ones(2)), on_meta_storage)

    class Wrapper(torch.nn.parallel.DistributedDataParallel):
        def forward(self):
            return _compat._ddp_on_call_stack()

    wrapper = Wrapper.__new__(Wrapper)
    assert wrapper.forward() is wrapper
    assert _compat._ddp_on_call_stack() is None

    layer = torch.nn.Linear(1, 1)
    assert _compat.ddp_parameters(SimpleNamespace(module=layer, parameters_to_ignore={"bias"})) == [layer.weight]
    layer.register_forward_hook(print, with_kwargs=True)
    assert _compat.forward_hooks(layer, before=False) == [(print, True)]
    assert _compat.forward_hooks(layer, before=True) == []


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "backward_pre", "backward"])
@pytest.mark.parametrize("for_all_modules", [False, True])
def test_each_kind_of_hook_is_listed_or_else_assumed(kind, for_all_modules, monkeypatch):
    from halfwide import _compat

    monkeypatch.setattr(_compat, "missing", set())
    layer, shared = torch.nn.SiLU(), torch.nn.modules.module
    monkeypatch.setattr(shared, "_global_is_full_backward_hook", None)  # registering one sets this for good
    hook_name = kind.replace("backward", "full_backward") + "_hook"
    if for_all_modules:
        owner, table, register = shared, f"_global_{kind}_hooks", f"register_module_{hook_name}"
    else:
        owner, table, register = layer, f"_{kind}_hooks", f"register_{hook_name}"
    with getattr(owner, register)(print):
        assert _compat.all_hooks(layer) == [print]
    assert _compat.all_hooks(layer) == []
    with monkeypatch.context() as patch:
        patch.delitem(vars(owner), table)
        assert _compat.all_hooks(layer)
    assert _compat.missing == {f"Module.{table}"}


# Triton


@pytest.fixture
def compat(monkeypatch):
    """`_compat`, with no memory of what it has looked up."""
    pytest.importorskip("triton")
    from halfwide import _compat

    monkeypatch.setattr(_compat, "missing", set())
    monkeypatch.setattr(_compat, "missing_for_gluon", _compat.missing_for_gluon.__wrapped__)
    return _compat


def hopper_backend():
    import halfwide as hw

    x = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    with hw.options(target="sm_90", route="triton"):
        return hw.explain(hw.linear, x, x).config.backend


@pytest.mark.parametrize("path", [path for path in PATHS if re.search("gluon|libtriton|nvidia", path)])
def test_without_a_name_that_gluon_needs_the_portable_kernel_is_planned(path, compat, monkeypatch):
    from triton.experimental.gluon.language import shared_memory_descriptor
    from triton.experimental.gluon.language.nvidia.hopper import tma

    from halfwide.dispatch import toolchain

    if toolchain.refuse_gluon():
        pytest.skip(toolchain.refuse_gluon())
    assert hopper_backend() == "sm90"
    assert not compat.missing  # or `halfwide doctor` would warn of a Triton that has all we need
    monkeypatch.delattr(tma, "async_atomic_add", raising=False)  # as before Triton 3.8
    monkeypatch.setattr(shared_memory_descriptor, "_reinterpret", compat.gluon_reinterpret(), raising=False)
    monkeypatch.delattr(shared_memory_descriptor, "reinterpret", raising=False)  # as before Triton 3.9
    if path == tma.__name__:
        monkeypatch.setitem(sys.modules, path, None)
    if "GluonSemantic" in path:
        monkeypatch.setattr(pkgutil.resolve_name(path.rpartition(".")[0]), last_name(path), Absent())
    else:
        remove(monkeypatch, path)
    assert path in toolchain.refuse_gluon()
    assert hopper_backend() == "portable"
    assert path in compat.missing


class Spied:
    """A kernel that counts its launches through Triton, whose binary lacks the attribute `hidden`."""

    def __init__(self, kernel, hidden):
        self.kernel, self.hidden = kernel, hidden
        self.arg_names = kernel.arg_names
        self.public_launches = 0

    def __getitem__(self, grid):
        self.public_launches += 1
        return lambda *args, **options: Without(self.kernel[grid](*args, **options), self.hidden)


@pytest.mark.compiler
@pytest.mark.parametrize("hidden", [None, "run", "function", "packed_metadata"])
def test_without_a_name_of_the_launcher_each_launch_goes_through_triton(hidden, compat):
    from halfwide.dispatch.launcher import make_launcher
    from halfwide.kernels import probe
    from tests.support.stand_in import stand_in_gpu

    kernel, out = Spied(probe._store_one, hidden), torch.zeros(1)
    with stand_in_gpu("sm_80") as gpu:
        launch = make_launcher(kernel, out.device, {}, {})
        for programs in (1, 2, 3):
            launch(programs, out)
    assert [(launch.grid, *launch.arguments) for launch in gpu.launches] == [((n, 1, 1), out) for n in (1, 2, 3)]
    assert kernel.public_launches == (3 if hidden else 1)
    assert compat.missing == ({f"{hidden} of Triton's launcher"} if hidden else set())


@pytest.mark.compiler
def test_a_newer_triton_gets_the_portable_kernel_through_its_public_api(compat, monkeypatch):
    import halfwide as hw
    from halfwide.dispatch import toolchain
    from halfwide.gemm.kernels import portable
    from tests.support.stand_in import stand_in_gpu

    monkeypatch.setattr(toolchain, "triton_version", lambda: "4.0.0")
    for private_way in ("compile_ahead", "direct_launch", "missing_for_gluon"):
        monkeypatch.delattr(compat, private_way)
    public_launches = []
    monkeypatch.setattr(portable.matmul, "pre_run_hooks", [lambda *args, **kwargs: public_launches.append(1)])
    x = torch.ones(128, 64, dtype=torch.bfloat16)
    with stand_in_gpu("sm_90") as gpu:
        for _ in range(3):
            hw.linear(x, x)
    assert [launch.kernel for launch in gpu.launches] == [portable.matmul] * 3
    assert len(public_launches) == 3


@pytest.mark.compiler
@pytest.mark.parametrize("path", ["triton.compiler.ASTSource", "triton.backends.compiler.GPUTarget"])
def test_the_probe_compiles_without_tritons_compiler_api(path, compat, monkeypatch):
    from halfwide import hardware
    from halfwide.dispatch import toolchain
    from tests.support.stand_in import stand_in_gpu

    with stand_in_gpu("sm_80") as gpu:
        assert toolchain.probe_triton.__wrapped__(hardware.from_target("sm_80"), "cpu") is None
        remove(monkeypatch, path)
        assert toolchain.probe_triton.__wrapped__(hardware.from_target("sm_80"), "cpu") is None
    assert (compat.missing, gpu.launches) == ({path}, [])


def tritons_wrapper(backend, launch, **jobs):
    """This Triton's own class, around `launch`. Its constructor would need a GPU."""
    kind = pkgutil.resolve_name(f"triton.backends.{backend}")
    wrapper = kind.__new__(kind)
    named = "launch_cooperative_grid", "launch_pdl", "warp_size", "arg_annotations", "kernel_signature"
    vars(wrapper).update({name: name for name in named}, launch=launch, gsan_enabled=False, num_ctas=1)
    vars(wrapper).update(global_scratch_size=0, global_scratch_align=1, profile_scratch_size=0, profile_scratch_align=1)
    vars(wrapper).update(jobs)
    return SimpleNamespace(run=wrapper, function="function", packed_metadata="packed")


@pytest.mark.compiler
@pytest.mark.parametrize("backend", ["nvidia.driver.CudaLauncher", "amd.driver.HIPLauncher"])
def test_tritons_wrapper_is_skipped_if_it_only_forwards(backend, compat):
    from tests.support.stand_in import stand_in_gpu

    made, arguments = [], (5, (6, 7.0), None)
    binary = tritons_wrapper(backend, lambda *given: made.append(given))
    with stand_in_gpu("sm_80"):
        direct = compat.direct_launch(binary, encoded=False)
        assert not made
        direct.run(1, 2, 3, 4, *direct.head, *([arguments] if direct.packs else arguments))
        binary.run(1, 2, 3, 4, "function", "packed", None, None, None, *arguments)
        ours, tritons = made
        assert ours == tritons
        assert direct.run is not binary.run
        for job in ("global_scratch_size", "profile_scratch_size", "gsan_enabled"):
            binary = tritons_wrapper(backend, None, **{job: 1})
            assert compat.direct_launch(binary, encoded=False).run is binary.run


# No private name anywhere else

# What torch documents for subclasses of `nn.Module`, and the methods of a named tuple.
ALLOWED = {"_apply", "_load_from_state_dict", "_save_to_state_dict", "_asdict", "_fields", "_make", "_replace"}
# A module's state, which every pickled module holds under these names.
ALLOWED |= {"_buffers", "_modules", "_parameters", "_non_persistent_buffers_set"}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


@functools.cache
def private_members():
    """Of the objects that halfwide is handed, whose type the source does not show."""
    objects = torch.Tensor, torch.UntypedStorage, torch.nn.Module(), torch.nn.parallel.DistributedDataParallel
    names = {name for owner in objects for name in dir(owner)} | {"_opname", "_schema"}
    names |= {name for text in STRINGS for name in text.split(".") if name.isidentifier()}
    return set(filter(is_private, names)) - ALLOWED


def private_uses(tree, members):
    theirs = set()  # the names that the file imports from torch or Triton
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
            if re.match(r"(torch|triton)\b", path):
                theirs.add(alias.asname or alias.name.partition(".")[0])
                yield from [(node, path)] * any(map(is_private, path.split(".")))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            root = ast.unparse(node).partition(".")[0]
            is_own = ast.unparse(node.value) == "self" and node.attr not in vars(torch.nn.Module())
            if root in theirs or (node.attr in members and not is_own):
                yield node, ast.unparse(node)
        elif isinstance(node, ast.Constant) and isinstance(text := node.value, str):
            is_module = re.fullmatch(r"(torch|triton)[\w.]*\._[\w.]+", text) and not hasattr(torch, text[6:])
            if is_module or text in members:
                yield node, text


def test_only_compat_names_anything_private():
    members = private_members()
    found = [
        f"{path.relative_to(SOURCE)}:{node.lineno}: {name}"
        for path in sorted(SOURCE.rglob("*.py"))
        if path.name != "_compat.py"
        for node, name in private_uses(ast.parse(path.read_text(encoding="utf-8")), members)
    ]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    "source",
    [
        "import torch; torch._C._is_tracing()",
        "from torch.utils._pytree import tree_map",
        "from triton.runtime import driver as own; own._active",
        "tensor._version",
        "getattr(layer, '_forward_hooks')",
        "sys.modules.get('torch._dynamo.config')",
    ],
)
def test_a_private_name_is_noticed(source):
    assert list(private_uses(ast.parse(source), private_members()))


if __name__ == "__main__":
    serve(sys.argv[1])
