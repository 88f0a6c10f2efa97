"""The shape of the package: its layers and its imports."""

import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src" / "halfwide"

CORE = "hardware", "dispatch", "tiling", "gemm", "head", "grouped", "moe", "embedding", "jagged"
MAY_IMPORT = {
    "torch_check": set(),
    "_compat": set(),
    "hardware": set(),
    "kernels": {"hardware"},
    "dispatch": {"hardware", "kernels"},
    "tiling": {"hardware", "dispatch"},
    "gemm": {"hardware", "kernels", "dispatch", "tiling"},
    "head": {"hardware", "kernels", "dispatch", "tiling", "gemm"},
    "grouped": {"hardware", "kernels", "dispatch", "tiling", "gemm"},
    "moe": {"hardware", "kernels", "dispatch", "tiling", "gemm", "grouped"},
    "embedding": {"hardware", "kernels", "dispatch"},
    "jagged": {"hardware", "dispatch"},
    "nn": {"gemm", "head", "grouped", "embedding"},
    "optim": {"embedding"},
    "adapters": {"nn", "optim", "dispatch", "tiling", "gemm", "embedding", "jagged"},
    "integrations": {"", "adapters"},
    "saved_trace": {"hardware", "dispatch", "gemm", "head", "grouped", "moe", "embedding"},
    "testing": {"", *CORE},
    "bench": {"", "integrations", "testing", *CORE},
    "cli": {"", "integrations", "saved_trace", "testing", "bench", *CORE},
    "__init__": {
        "dispatch",
        "gemm",
        "head",
        "grouped",
        "moe",
        "embedding",
        "nn",
        "optim",
        "saved_trace",
        "torch_check",
    },
    "__main__": {"cli"},
}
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
            assert package != "halfwide" or inner in MAY_IMPORT[layer] | {layer, "_compat"}, f"{path} imports {name}"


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


def test_moe_is_the_function_whatever_is_imported_first():
    python(
        "import halfwide.moe.ops, pickle, halfwide.moe.launch.rows, halfwide as hw\n"
        "from unittest import mock\n"
        "from halfwide import moe\n"
        "from halfwide.moe import api\n"
        "assert hw.moe is moe is api.moe is pickle.loads(pickle.dumps(moe))\n"
        "with mock.patch('halfwide.moe') as outer, mock.patch('halfwide.moe.api.moe') as inner:\n"
        "    assert hw.moe is outer and api.moe is inner\n"
        "assert hw.moe is moe"
    )


def test_without_triton_the_route_refuses():
    python(
        "import sys; sys.modules['triton'] = None\n"
        "import torch, halfwide as hw\n"
        "x, weight = (torch.empty(rows, 64, dtype=torch.half, device='meta') for rows in (1, 50000))\n"
        "with hw.options(target='gfx1100'): call = hw.explain(hw.logits, x, weight)\n"
        "assert call.route == 'blas' and 'not installed' in call.refused['triton']"
    )
