"""Times hyperexpert and PyTorch in turn, on the same threads, beside the machine's limits.

Prints Markdown tables, and writes results.json and chart.svg.
"""

import json
import os
import platform
import re
from argparse import ArgumentParser
from importlib.metadata import version
from pathlib import Path

from chart import draw
from contenders import HERE, Machine
from sections import SECTIONS, Row


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return name[1] if name else platform.machine()


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="sections to run")
    add("--build", type=Path, default=HERE.parent / "build/benchmark", help="the build folder")
    add("--out", type=Path, default=HERE.parent / "runs/benchmark", help="the folder to write")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--rounds", type=int, default=3, help="turns for each contender (%(default)s)")
    add("--seconds", type=float, default=1.5, help="to time for in a round (%(default)s)")
    add("--patience", type=float, default=120, help="seconds for a PyTorch run (%(default)s)")
    flags = parser.parse_args()

    machine = Machine(flags.build, flags.threads, flags.rounds, flags.seconds, flags.patience)
    limits = machine.limits()
    print(
        f"{processor()}, {limits['isa']}, {flags.threads} threads, PyTorch {version('torch')}. "
        f"Peak {limits['fp32'] / 1e9:.0f} GFLOP/s in fp32 and {limits['bf16'] / 1e9:.0f} in bf16; "
        f"memory reads at {limits['read'] / 1e9:.1f} GB/s."
    )
    tables: dict[str, list[Row]] = {}
    results = {"cpu": processor(), "threads": flags.threads, "limits": limits, "tables": tables}
    flags.out.mkdir(parents=True, exist_ok=True)
    for name in flags.only:
        for row in SECTIONS[name](machine):
            if name not in tables:
                print(f"\n### {name}\n\n| {' | '.join(row)} |\n{'|---' * len(row)}|")
            tables.setdefault(name, []).append(row)
            print(f"| {' | '.join(map(cell, row.values()))} |", flush=True)
            (flags.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    draw(tables, flags.out / "chart.svg")


if __name__ == "__main__":
    main()
