"""Put vLLM's Python files and what they import into a folder: python -m tests.integrations.vllm.install VERSION FOLDER.

The wheel's own requirements would bring a CUDA torch. Its binaries are built for that torch, and are most of its size.
"""

import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

REQUIREMENTS = Path(__file__).with_name("requirements.txt")


def pip(command, *arguments):
    flags = "--quiet", "--no-deps", "--only-binary=:all:", "--disable-pip-version-check"
    subprocess.run([sys.executable, "-m", "pip", command, *flags, *arguments], check=True)


def main(version, folder):
    print(f"Installing the Python files of vllm {version}", flush=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        staged = Path(scratch, "staged")  # so that an interrupted run leaves nothing that looks complete
        pip("install", "--no-compile", "--target", staged, "--requirement", REQUIREMENTS)
        pip("download", "--dest", scratch, f"vllm=={version}")
        (wheel,) = Path(scratch).glob("vllm-*.whl")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(staged, [name for name in archive.namelist() if not name.endswith(".so")])
        shutil.rmtree(folder, ignore_errors=True)
        staged.rename(folder)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
