"""The shape of the package: its layers, its imports, its wheel and its manual."""

import ast
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src" / "halfwide"

MAY_IMPORT = {
    "hardware": set(),
    "kernels": {"hardware"},
    "dispatch": {"hardware", "kernels"},
    "gemm": {"hardware", "kernels", "dispatch"},
    "head": {"hardware", "kernels", "dispatch", "gemm"},
    "grouped": {"hardware", "kernels", "dispatch", "gemm"},
    "embedding": {"hardware", "kernels", "dispatch"},
    "nn": {"gemm", "head", "grouped", "embedding"},
    "optim": {"embedding"},
    "integrations": {"", "gemm"},
    "saved_trace": {"hardware", "dispatch", "gemm"},
    "cli": {"", "integrations", "saved_trace", "hardware", "dispatch", "gemm", "head", "grouped", "embedding"},
    "__init__": {"dispatch", "gemm", "head", "grouped", "embedding", "nn", "optim", "saved_trace"},
    "__main__": {"cli"},
}
PAGES = "api", "embeddings", "experts", "fbgemm", "host", "megatron", "routes", "transformers", "tuning"
UNIX_ONLY = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "termios", "tty"}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way_and_work_on_windows():
    for path in SOURCE.rglob("*.py"):
        layer = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        for name in imported_names(path):
            package, inner, *_ = [*name.split("."), ""]
            assert package not in UNIX_ONLY, path
            assert package != "halfwide" or inner in MAY_IMPORT[layer] | {layer}, f"{path} imports {name}"


def python(program):
    subprocess.run([sys.executable, "-c", program], check=True)


def test_importing_and_running_on_the_cpu_load_no_triton_no_host_and_no_gpu():
    python(
        "import sys, torch, halfwide as hw, halfwide.integrations.transformers, halfwide.integrations.megatron\n"
        "import halfwide.integrations.trl, halfwide.integrations.torchrec\n"
        "hw.mm(torch.ones(2, 2).half(), torch.ones(2, 2).half())\n"
        "hw.nn.GroupedLinear(2, 2, 2, device='cpu').half()(torch.ones(2, 2).half(), [1, 1])\n"
        "assert not {'triton', 'transformers', 'trl', 'peft', 'megatron', 'torchrec', 'typer'} & set(sys.modules)\n"
        "assert not torch.cuda.is_initialized()"
    )


def test_without_triton_the_route_refuses():
    python(
        "import sys; sys.modules['triton'] = None\n"
        "import torch, halfwide as hw\n"
        "x, weight = (torch.empty(rows, 64, dtype=torch.half, device='meta') for rows in (1, 50000))\n"
        "with hw.options(target='gfx1100'): call = hw.explain(hw.logits, x, weight)\n"
        "assert call.route == 'blas' and 'not installed' in call.refused['triton']"
    )


def test_the_wheel_is_pure_and_typed(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("halfwide-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("METADATA"))).decode()
    assert {"halfwide/py.typed", "halfwide/gemm/kernels/hopper.py"} <= set(names)
    assert all(name.startswith("halfwide") for name in names)
    assert "Requires-Dist: triton" not in metadata


@pytest.mark.usefixtures("stock_torch")
@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_the_manuals_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})
