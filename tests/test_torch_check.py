"""A torch that is missing or too old, at import and in `make demo`."""

import importlib.util
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest

from halfwide import torch_check
from scripts import make_venv


def import_halfwide(folder):
    """The last line of the error, in a Python that has only `folder` and halfwide."""
    paths = [str(folder), str(Path(torch_check.__file__).parent.parent)]
    program = f"import sys; sys.path[:0] = {paths!r}; import halfwide"
    return subprocess.run(
        [sys.executable, "-I", "-S", "-c", program], capture_output=True, text=True
    ).stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (None, "ModuleNotFoundError: halfwide needs torch 2.11 or newer, and this Python has none. Install"),
        ("__version__ = '2.9.1+rocm6.4'", "needs torch 2.11 or newer, and this Python has 2.9.1+rocm6.4. Install"),
        ("", "this Python has a folder with no version"),
        ("import a_need_of_torch", "No module named 'a_need_of_torch'"),
    ],
)
def test_the_import_names_what_is_wrong_with_torch(source, words, tmp_path):
    if source is not None:
        (tmp_path / "torch.py").write_text(source, encoding="utf-8")
    assert words in import_halfwide(tmp_path)


@pytest.mark.parametrize("version", ["2.11.0a0+rocm7.1", "2.11.0.dev20260101+cu130", "2.100.0", "3.0.0"])
def test_pre_releases_and_newer_versions_pass(version, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(__version__=version))
    check = importlib.util.module_from_spec(torch_check.__spec__)
    torch_check.__spec__.loader.exec_module(check)
    assert check.OLDEST == (2, 11)


@pytest.mark.parametrize(
    ("offered", "nvidia", "says"),
    [("2.13.0", False, [True, True]), ("2.13.0", True, [True, False]), ("2.13.0+cpu", False, [False, False])],
)
def test_the_cuda_build_is_announced_before_it_is_fetched(offered, nvidia, says, monkeypatch, capsys):
    before_install = []

    def run(command, **_):
        if "install" in command:
            before_install.append(capsys.readouterr().out)
        return SimpleNamespace(stdout=f"Available versions: 2.14.1, {offered}")

    def no_torch(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(make_venv, "subprocess", SimpleNamespace(run=run))
    monkeypatch.setattr(make_venv, "sys", SimpleNamespace(platform="linux", executable="python3.12"))
    monkeypatch.setattr(make_venv.metadata, "distribution", no_torch)
    monkeypatch.setattr(make_venv.shutil, "which", lambda name: nvidia)
    make_venv.borrow_or_install_torch()
    (printed,) = before_install
    assert ["gigabytes" in printed, "CPU build" in printed] == says
