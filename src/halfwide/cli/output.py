"""What every command's output shares. Results go to standard output, and all else to standard error."""

import contextlib
import json
import os
import platform
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Annotated, Any, TypeVar

import torch
import typer
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

import halfwide as hw
from halfwide import hardware
from halfwide.dispatch.toolchain import triton_version

T = TypeVar("T")

_TELLING_VARIABLES = ("HALFWIDE_", "HSA_OVERRIDE_GFX_VERSION", "TRITON_INTERPRET")

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]

console = Console(markup=False, highlight=False)
messages = Console(stderr=True, markup=False, highlight=False)


def print_json(report: Any) -> None:
    print(json.dumps(report, indent=2))


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*row)
    console.print(table)


def progress(items: Sequence[T], description: str) -> Iterable[T]:
    return track(items, description, console=messages, transient=True, disable=not messages.is_terminal)


def microseconds(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.1f} us" if value < 1000 else f"{value / 1000:.2f} ms"


def mebibytes(count: int | None) -> str:
    return "" if count is None else f"{count / 2**20:.1f} MiB"


def _is_out_of_memory(error: Exception) -> bool:
    """The host's allocator raises a plain `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)


@contextlib.contextmanager
def unless_out_of_memory(what: str, skipped: list[str]) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not _is_out_of_memory(error):
            raise
        skipped.append(what)
        messages.print(f"Skipped {what}: not enough device memory", soft_wrap=True)


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Bad input ends a command with its message and exit status 2, not with a traceback."""
    try:
        yield
    except (ValueError, TypeError, OSError, hw.RouteError) as error:
        messages.print(f"error: {error}", soft_wrap=True)
        raise typer.Exit(2) from error
    except (RuntimeError, MemoryError) as error:
        if not _is_out_of_memory(error):
            raise
        messages.print("error: the input is too large for this device's memory; use a smaller one")
        raise typer.Exit(2) from error


def environment() -> dict[str, Any]:
    """The card, the versions and the settings that a report holds for."""
    return {
        "hardware": asdict(hardware.from_device(hardware.default_device())),
        "versions": {
            "halfwide": hw.__version__,
            "torch": torch.__version__,
            "triton": triton_version(),
            "cuda": torch.version.cuda,
            "rocm": torch.version.hip,
            "python": platform.python_version(),
        },
        "environment": {"system": platform.system()}
        | {name: value for name, value in os.environ.items() if name.startswith(_TELLING_VARIABLES)},
    }


def describe_environment(report: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items() if version)
    return f"{report['hardware']['name']}; {versions}"
