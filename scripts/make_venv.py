"""Create `.venv` and install halfwide into it: python scripts/make_venv.py EXTRA.

A torch that this Python already has is reused and never replaced, so a ROCm or CUDA build stays what it is.
"""

import os
import shutil
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

PINNED_TORCH = "torch==2.13.0"
PINNED_TRITON = "triton==3.6.0"

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def ask(program: str) -> str:
    """What a line of Python prints in the environment, or nothing if it fails."""
    return subprocess.run([PYTHON, "-c", program], capture_output=True, text=True).stdout.strip()


def torch_version() -> str:
    return ask("from importlib import metadata; print(metadata.version('torch'))")


def install(*requirements: str) -> None:
    print("Installing", *requirements, flush=True)
    subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", "--no-compile", *requirements], cwd=ROOT, check=True)


def pip_has_a_cpu_build() -> bool:
    """It has if it was given an index or a folder with one. It then prefers that to the plain version."""
    listed = subprocess.run([PYTHON, "-m", "pip", "index", "versions", "torch"], capture_output=True, text=True)
    return f"{PINNED_TORCH.partition('==')[2]}+cpu" in listed.stdout


def announce_cuda_build() -> None:
    """On Linux, PyPI's torch is a CUDA build."""
    if sys.platform != "linux" or pip_has_a_cpu_build():
        return
    print("This Python has no torch, so pip will now fetch the CUDA build: about 3 gigabytes of wheels.", flush=True)
    if not shutil.which("nvidia-smi"):
        print(
            "There is no NVIDIA GPU here to use them. The CPU build is about 200 MB, and an AMD GPU needs ROCm's.\n"
            f"To use one of those, press Ctrl-C, install it into {sys.executable}, and run this again.\n"
            "https://pytorch.org/get-started/locally/ has the pip command for each of them.",
            flush=True,
        )


def borrow_or_install_torch() -> None:
    try:
        installed = metadata.distribution("torch")
    except metadata.PackageNotFoundError:
        announce_cuda_build()
        install(PINNED_TORCH)
        return
    print(f"Reusing torch {installed.version}", flush=True)
    # Unlike --system-site-packages, this also finds a torch that lives in another virtual environment.
    site = Path(ask("import sysconfig; print(sysconfig.get_path('purelib'))"))
    (site / "borrowed-torch.pth").write_text(f"{installed.locate_file('')}\n", encoding="utf-8")


def main(extra: str) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"halfwide needs Python 3.11 or newer, and this is {sys.version.split()[0]}; set PYTHON=")
    if not PYTHON.exists():
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    if not torch_version():
        borrow_or_install_torch()
    version = torch_version()
    if tuple(map(int, version.split(".")[:2])) < (2, 11):
        sys.exit(f"halfwide needs torch 2.11 or newer, and will not replace your {version}; upgrade it first")
    # PEFT and accelerate ask for torch. The pin keeps pip from looking for another.
    install("--editable", f".[{extra}]", *([f"torch=={version}"] if extra == "test" else []))
    # GPU builds of torch bring their own Triton. A CPU build needs one only for the tests.
    if extra == "test" and sys.platform == "linux" and not ask("import triton; print(triton.__version__)"):
        install(PINNED_TRITON)


if __name__ == "__main__":
    main(sys.argv[1])
