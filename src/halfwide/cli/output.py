"""What the commands share. Results go to standard output, and all else to standard error."""

import contextlib
import json
import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Annotated, TypeVar

import torch
import typer
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

import halfwide as hw
from halfwide.bench.progress import is_out_of_memory, log
from halfwide.bench.reports import Report
from halfwide.testing.isolation import IN_PROCESS, Died, Runner, Worker

T = TypeVar("T")

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]
Small = Annotated[bool, typer.Option("--small", help="Shrink the shapes, as is done on a CPU.")]
Isolate = Annotated[
    bool | None,
    typer.Option("--isolate/--no-isolate", help="Work in a child process, and go on if it dies. Default: on ROCm."),
]

console = Console(markup=False, highlight=False)
messages = Console(stderr=True, markup=False, highlight=False)


class _ToMessages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        messages.print(record.getMessage(), soft_wrap=True)


log.addHandler(_ToMessages())
log.propagate = False  # a peer library may give the root logger a handler, which would print each message again


def show(report: Report, as_json: bool, print_text: Callable[[Report], None]) -> None:
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_text(report)


@contextlib.contextmanager
def table(title: str, *columns: str) -> Iterator[Callable[..., None]]:
    """Yield a function that adds a row of cells, and print the table when the block ends."""
    shown = Table(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD, pad_edge=False)
    for column in columns:
        shown.add_column(column, overflow="fold")
    yield shown.add_row
    console.print(shown)


def progress(items: Collection[T], title: str) -> Iterable[T]:
    return track(list(items), title, console=messages, transient=True, disable=not messages.is_terminal)


def check_save(save: Path) -> None:
    """Find out before a long run that its report can be saved."""
    if save.suffix != ".json" or save.is_dir() or not os.access(save.parent, os.W_OK):
        raise ValueError(f"--save needs a .json file in a folder that can be written, got {save}")


def runner(isolate: bool | None) -> Runner:
    """On ROCm many faults end the process, where CUDA would raise."""
    wanted = torch.version.hip is not None if isolate is None else isolate
    return Worker() if wanted else IN_PROCESS


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Bad input ends a command with its message and exit status 2, not with a traceback."""
    try:
        yield
    except (ValueError, TypeError, OSError, hw.RouteError) as error:
        messages.print(f"error: {error}", soft_wrap=True)
        raise typer.Exit(2) from error
    except Died as death:
        messages.print(f"error: nothing could be measured: {death}", soft_wrap=True)
        raise typer.Exit(1) from death
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        messages.print("error: the input is too large for this device's memory; use a smaller one")
        raise typer.Exit(2) from error
