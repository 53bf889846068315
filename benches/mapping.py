"""Runs a shape in memory, mapped by two processes at once, and under a cap on memory.

CAPPED is a command that runs another under the cap, such as
"systemd-run --user --scope -p MemoryMax=4G". Linux only.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

import click

import tables
from citric_rs.bench import shapes
from citric_rs.support import environment

TOKENS = 32

# It reports, and then stays until its input ends.
RUN = f"""
import json, sys, time
import citric_rs
from citric_rs import _core
from citric_rs.bench import measure
free, start = _core.cpu()["available_memory"], time.perf_counter()
llm = citric_rs.load(sys.argv[1], storage=sys.argv[2], head="exact")
seconds = time.perf_counter() - start
reply = llm.generate(measure.random_ids(llm, 8), max_tokens={TOKENS}, **measure.PLAIN)
rate = ({TOKENS} - 1) / reply.stats.decode_seconds
found = dict(llm.info, tokens=reply.token_ids, rate=rate, seconds=seconds, free=free)
print(json.dumps(found), flush=True)
sys.stdin.read()
"""


def run(shape: str, storage: str, *, count: int = 1, prefix: str = "") -> dict[str, Any]:
    """The last of `count` processes' reports, with the memory that they take together."""
    command = [*shlex.split(prefix), sys.executable, "-c", RUN, str(shapes.folder(shape)), storage]
    processes, found = [], {}
    for _ in range(count):
        processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert processes[-1].stdout is not None
        found = json.loads(processes[-1].stdout.readline())
    found["used"] = sum(proportional_bytes(process.pid) for process in processes)
    for process in processes:
        process.communicate()
    return found


def proportional_bytes(pid: int) -> int:
    """Of a process and its children. A page that several share is split among them."""
    process = Path(f"/proc/{pid}")
    own = re.findall(r"^Pss: *(\d+)", (process / "smaps_rollup").read_text(), re.MULTILINE)[0]
    children = (process / f"task/{pid}/children").read_text().split()
    return 1024 * int(own) + sum(proportional_bytes(int(child)) for child in children)


def forget_cached_files() -> None:
    """Pages that are in memory already would not count against the cap."""
    for file in filter(Path.is_file, environment.cache_dir().rglob("*")):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@click.command(help=__doc__)
@click.argument("shape", type=click.Choice(shapes.NAMES))
@click.argument("capped")
def main(shape: str, capped: str) -> None:
    runs = {"In memory": run(shape, "memory")}
    runs["Mapped, the second of two processes"] = run(shape, "mapped", count=2)
    forget_cached_files()
    runs["Mapped, under a cap"] = run(shape, "auto", prefix=capped)
    sizes = ("weight_bytes", "free", "used")
    rows = [
        [
            name,
            *(f"{it[size] / 1e9:.1f}" for size in sizes),
            f"{it['seconds']:.1f}",
            f"{it['rate']:.1f}",
        ]
        for name, it in runs.items()
    ]
    tables.show(
        ["Run", "Weights, GB", "Free before, GB", "Used in all, GB", "Load, s", "Decode, tok/s"],
        rows,
    )
    if any(it["tokens"] != runs["In memory"]["tokens"] for it in runs.values()):
        raise SystemExit("the runs gave different tokens")


if __name__ == "__main__":
    main()
