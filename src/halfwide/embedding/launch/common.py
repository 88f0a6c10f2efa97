"""How every embedding kernel is launched."""

from collections.abc import Callable
from typing import Any

from halfwide.dispatch.launcher import make_launcher
from halfwide.embedding import configs
from halfwide.embedding.layout import Layout
from halfwide.embedding.problem import Problem

Launch = Callable[..., None]


def _layout_arguments(layout: Layout) -> dict[str, int]:
    """A kernel gets those of them that it names."""
    tables = len(layout.tables)
    entries = len(layout.features) + tables
    sizes = {"entries": entries, "tables": tables, "out_width": layout.columns[-1], "no_key": layout.no_key}
    cache = {"sets": layout.cache.sets, "WAYS": layout.cache.ways} if layout.cache else {}
    return sizes | cache | {"line_width": layout.line_width}


def side_filter(layout: Layout, on_host: bool) -> bool | None:
    """What tells a kernel that meets every table which of them are its own."""
    return on_host if len(layout.sides) > 1 else None


def launcher(
    kernel: Any,
    problem: Problem,
    threads: int,
    *,
    registers: int | None = None,
    brief: bool = False,
    most_programs: int | None = None,
    **fixed: Any,
) -> Launch:
    """Launches are chained (`kernels.common.follow`) for a small batch, or if the kernel is always `brief`.

    Chaining slows the start of each program, which costs a grid of 100,000 more than the gap that it closes.
    With `most_programs` a grid is launched in slices, and the kernel is told each one's `first_program`.
    """
    # The kernels order their own loads, so Triton's pipelining is off.
    options: dict[str, Any] = {"num_warps": max(1, threads // configs.wave_size(problem)), "num_stages": 1}
    can_chain = configs.runs_ptx(problem) and int(problem.hardware.arch.removeprefix("sm_")) >= 90
    if chained := can_chain and (brief or configs.is_small(problem)):
        options["launch_pdl"] = True
    if registers:
        options["maxnreg"] = registers
    arguments = _layout_arguments(problem.layout) | fixed | {"CHAINED": chained}
    if most_programs is None:
        return make_launcher(kernel, problem.device, arguments | {"first_program": None}, options)
    launch = make_launcher(kernel, problem.device, arguments, options)

    def in_slices(programs: int, *leading: Any) -> None:
        for first in range(0, programs, most_programs):
            launch(min(most_programs, programs - first), *leading, first)

    return in_slices
