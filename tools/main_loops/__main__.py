"""Print the measures of the default kernels' main loops. `MainLoop`, in measures.py, defines each column."""

import argparse
from dataclasses import asdict, fields
from pathlib import Path

import torch

from halfwide import hardware
from halfwide.dispatch.toolchain import refuse_triton
from tools.main_loops.measures import CHIPS, MainLoop, measure
from tools.main_loops.workloads import WORKLOADS, compile_workload, role_of, tile_of

_LABEL_WIDTH = 44


def row(label: str, loop: MainLoop) -> str:
    shown = asdict(loop) | {"cover": f"{loop.cover:.2f}", "ping_pong": "yes" if loop.ping_pong else "no"}
    return " ".join([label.ljust(_LABEL_WIDTH), *(str(value).rjust(len(name)) for name, value in shown.items())])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.main_loops", description=__doc__)
    parser.add_argument("-t", "--targets", nargs="+", default=list(CHIPS), choices=CHIPS)
    parser.add_argument("-w", "--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--dump", type=Path, help="a folder to write each kernel's assembly to")
    arguments = parser.parse_args(argv)
    print(" " * _LABEL_WIDTH, *(field.name for field in fields(MainLoop)))
    for target in arguments.targets:
        if reason := refuse_triton(hardware.from_target(target), torch.device("meta")):
            print(f"{target}: {reason}")
            continue
        for workload in arguments.workloads:
            for launch in compile_workload(workload, target):
                label = f"{target} {workload} {role_of(launch)} {tile_of(launch)}"
                print(row(label, measure(launch.assembly, target)), flush=True)
                if arguments.dump:
                    arguments.dump.mkdir(parents=True, exist_ok=True)
                    (arguments.dump / f"{label.replace(' ', '_')}.s").write_text(launch.assembly)


if __name__ == "__main__":
    main()
