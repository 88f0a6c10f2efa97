"""How every embedding kernel is launched."""

from collections.abc import Callable
from typing import Any, NamedTuple

from halfwide.dispatch.launcher import make_launcher
from halfwide.embedding.configs.common import NVIDIA, Group, is_small, wave_size
from halfwide.embedding.layout import Layout
from halfwide.embedding.problem import Problem

Launch = Callable[..., None]  # takes a count of programs, and then the kernel's leading arguments


def _layout_arguments(layout: Layout) -> dict[str, int]:
    """A kernel gets those of them that it names."""
    tables = len(layout.tables)
    entries = len(layout.features) + tables
    sizes = {"entries": entries, "tables": tables, "out_width": layout.columns[-1], "no_key": layout.no_key}
    cache = {"sets": layout.cache.sets, "WAYS": layout.cache.ways} if layout.cache else {}
    return sizes | cache | {"line_width": layout.line_width}


def side_filter(layout: Layout, on_host: bool) -> bool | None:
    """What tells a kernel that meets every table which of them are its own. None if all tables are on one side."""
    return on_host if len(set(layout.on_host)) > 1 else None


class Binder(NamedTuple):
    """Binds kernels to their trailing arguments, for one problem and one backend."""

    problem: Problem
    backend: str

    def __call__(
        self, kernel: Any, threads: int, *, registers: int | None = None, brief: bool = False, **fixed: Any
    ) -> Launch:
        """The nvidia backend uses PDL from compute capability 9.0 on, for a small batch or a kernel that is `brief`.

        PDL slows the start of each program, which costs a grid of 100,000 more than the gap that it closes.
        """
        problem, is_nvidia = self.problem, self.backend == NVIDIA
        # The kernels order their own loads, so Triton's pipelining is off.
        options: dict[str, Any] = {"num_warps": max(1, threads // wave_size(problem)), "num_stages": 1}
        if use_pdl := is_nvidia and problem.hardware.has_pdl and (brief or is_small(problem)):
            options["launch_pdl"] = True
        if is_nvidia and registers:
            options["maxnreg"] = registers
        arguments = _layout_arguments(problem.layout) | fixed | {"USE_PDL": use_pdl}
        return make_launcher(kernel, problem.device, arguments, options)

    def for_group(self, kernel: Any, group: Group[Any], **fixed: Any) -> Launch:
        """A grid of over `group.most_programs` is launched in parts, each of which is told its `first_program`."""
        if (most := group.most_programs) is None:
            return self(kernel, group.threads, registers=group.registers, first_program=None, **fixed)
        launch = self(kernel, group.threads, registers=group.registers, **fixed)

        def in_parts(programs: int, *leading: Any) -> None:
            for first in range(0, programs, most):
                launch(min(most, programs - first), *leading, first)

        return in_parts
