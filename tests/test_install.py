"""The wheel and a git URL, each installed into a new environment outside the checkout, and run there."""

import json
import os
import re
import subprocess
import sys
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from halfwide.cli.app import app
from halfwide.dispatch.toolchain import triton_version

ROOT = Path(__file__).resolve().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
SCRIPTS = "Scripts" if os.name == "nt" else "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    (built,) = folder.glob("halfwide-*-py3-none-any.whl")
    return built


def test_the_wheel_holds_the_package_its_tables_and_its_entry_points(wheel):
    (installed,) = metadata.distributions(path=[str(wheel)])
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = [path for path in (ROOT / "src" / "halfwide").rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert names == {path.relative_to(ROOT / "src").as_posix() for path in files}
    assert {"halfwide/py.typed", "halfwide/dispatch/shipped/sm_90-132.json"} <= names
    assert installed.read_text("licenses/LICENSE")
    points = {point.group: point.load().__module__.partition(".")[0] for point in installed.entry_points}
    assert points == {"console_scripts": "typer", "vllm.general_plugins": "halfwide"}
    assert not [line for line in installed.requires if "triton" in line or "torch" in line]


def with_requirements(name, extras=()):
    """A distribution of this environment, and all that it needs."""
    found = metadata.distribution(name)
    yield found
    for needed in map(Requirement, found.requires or ()):
        if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield from with_requirements(needed.name, needed.extras)


def link(distributions, folder):
    folder.mkdir()
    tops = {file.parts[0]: found for found in distributions for file in found.files}
    for top in tops.keys() - {"..", "__pycache__"}:
        (folder / top).symlink_to(tops[top].locate_file(top))
    return folder


@pytest.fixture(scope="module")
def lent(tmp_path_factory):
    """Folders with this environment's torch and its Triton, and nothing else. No torch is ever downloaded.

    They lie outside the new environments, where pip reads but never uninstalls.
    """
    folder = tmp_path_factory.mktemp("lent")
    triton = metadata.packages_distributions().get("triton", [])
    rest = [found for found in with_requirements("torch") if found.name not in triton]
    return {
        "torch": link(rest, folder / "torch"),
        "triton": link(map(metadata.distribution, triton), folder / "triton"),
    }


class Environment:
    def __init__(self, folder, lent):
        venv.create(folder / "venv", symlinks=os.name != "nt")
        self.folder, self.lent = folder, lent

    def run(self, program, *arguments, triton=True):
        """From an empty folder, with nothing of the checkout on the path."""
        path = os.pathsep.join(str(self.lent[name]) for name in (("torch", "triton") if triton else ("torch",)))
        command = [self.folder / "venv" / SCRIPTS / program, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=self.folder, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def install(self, *requirements):
        pip = metadata.distribution("pip").locate_file("pip/__pip-runner__.py")  # runs that pip in another Python
        return self.run("python", pip, "install", "--no-compile", *requirements)


def floors(*requirements):
    return [line.replace(">=", "==") for line in requirements if ">=" in line]


@pytest.fixture(scope="module")
def from_wheel(wheel, lent, tmp_path_factory):
    """With the newest dependencies, and no extra."""
    environment = Environment(tmp_path_factory.mktemp("wheel"), lent)
    environment.install(wheel)
    return environment


@pytest.fixture(scope="module")
def from_git(lent, tmp_path_factory):
    """The checkout's last commit, with the oldest dependencies that it allows, and the oldest matplotlib."""
    if not (ROOT / ".git").exists():
        pytest.skip("this tree is no git repository")
    environment = Environment(tmp_path_factory.mktemp("git"), lent)
    oldest = floors(*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["plot"])
    environment.install(f"git+{ROOT.as_uri()}", *oldest)
    return environment


@pytest.fixture(params=["from_wheel", "from_git"])
def environment(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=[True, False], ids=["with Triton", "without"])
def triton(request):
    if request.param and not triton_version():
        pytest.skip("there is no Triton here")
    return request.param


@pytest.mark.install
@pytest.mark.parametrize("version", ["2.11.0a0+rocm7.1", "2.9.1+rocm6.4"])
def test_pip_leaves_any_torch_alone(wheel, version, tmp_path):
    """This one also lacks a requirement of its own, which would send pip looking for another."""
    record = tmp_path / "lent" / f"torch-{version}.dist-info"
    record.mkdir(parents=True)
    fields = f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\nRequires-Dist: triton==3.6.0+rocm\n"
    (record / "METADATA").write_text(fields, encoding="utf-8")
    environment = Environment(tmp_path, {"torch": record.parent, "triton": record.parent})
    report = environment.install("--quiet", "--dry-run", "--force-reinstall", "--report=-", wheel)
    installed = {entry["metadata"]["name"] for entry in json.loads(report)["install"]}
    assert {"halfwide", "filelock"} <= installed
    assert not installed & {"torch", "triton"}


@pytest.mark.install
def test_the_demo_runs(environment, triton):
    report = json.loads(environment.run("halfwide", "demo", "--json", triton=triton))
    assert report["versions"]["triton"] == (triton_version() if triton else None)
    errors = {row["way"]: row["max_logprob_error"] for row in report["ways"]}
    assert errors["halfwide"] < 1e-3 < max(errors.values())


@pytest.mark.install
def test_a_gpus_kernels_are_planned_only_with_triton(from_wheel, triton):
    """On a CPU the demo needs no kernel, so it would pass even if Triton could not be used."""
    plan = json.loads(from_wheel.run("halfwide", "explain", 1, 151936, 4096, "--target=sm_90", "--json", triton=triton))
    assert plan["route"] == ("triton" if triton else "blas")
    assert triton or "not installed" in plan["refused"]["triton"]


IN_ONE_PROCESS = """
import sys, halfwide, halfwide.cli.app
print(halfwide.__file__)
for line in sys.argv[1:]:
    halfwide.cli.app.app(line.split(), standalone_mode=False)
"""


@pytest.mark.install
def test_the_commands_print_their_help_and_their_tables(environment):
    helps = [f"{command.callback.__name__} --help" for command in app.registered_commands]
    printed = environment.run("python", "-c", IN_ONE_PROCESS, "--help", *helps, "doctor")
    assert Path(printed.splitlines()[0]).is_relative_to(environment.folder)
    assert printed.count("Usage:") == 1 + len(helps)
    assert re.search(r"transformers +no ", printed)


@pytest.mark.install
def test_the_oldest_matplotlib_draws_a_benchmark(from_git):
    from_git.run("halfwide", "bench", "heads", "--small", "--save", "report.json")
    assert (from_git.folder / "report.png").read_bytes().startswith(b"\x89PNG")
