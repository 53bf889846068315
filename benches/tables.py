"""The manual's tables of measurements. Each is a file in `results`, copied between two markers.

\b
    tables.py record NAME SCRIPT [ARGUMENT...]    runs a benchmark, and keeps its table as NAME
    tables.py update                              copies the result files into the manual
"""

import platform
import re
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import click

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benches" / "results"
PAGES = (ROOT / "README.md", ROOT / "docs/performance.md", ROOT / "docs/quantisation.md")

_MARKED = re.compile(r"(<!-- results/([\w.-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> str:
    """Markdown. The columns after the first `text_columns` are numbers, and align to the right."""

    def line(cells: Sequence[object]) -> str:
        texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
        return f"| {' | '.join(texts)} |"

    rule = "|" + "---|" * text_columns + "---:|" * (len(columns) - text_columns)
    return "\n".join([line(columns), rule, *map(line, rows)])


def show(columns: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
    click.echo(table(columns, rows, text_columns))


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    found = re.search(r"cpu family\s*: (\d+)\nmodel\s*: (\d+)\nmodel name\s*: (.*)", text)
    # A virtual machine's CPU often has a name that does not tell its generation.
    return f"{found[3]}, family {found[1]} model {found[2]}" if found else platform.machine()


def filled(page: str) -> str:
    """A page of the manual, with the current contents of each result file that it names."""
    return _MARKED.sub(lambda it: it[1] + (RESULTS / it[2]).read_text("utf-8") + it[3], page)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command(context_settings={"ignore_unknown_options": True})
@click.argument("name")
@click.argument("command", nargs=-1, required=True)
def record(name: str, command: Sequence[str]) -> None:
    from citric_rs import _core

    done = subprocess.run([sys.executable, *command], stdout=subprocess.PIPE, encoding="utf-8")
    if done.returncode:
        raise click.ClickException(f"{command[0]} failed, so {name} is as it was")
    text = f"{done.stdout}\nOn {cpu_name()} ({_core.cpu()['isa']}).\n"
    (RESULTS / f"{name}.md").write_text(text, encoding="utf-8")
    click.echo(text)


@main.command()
def update() -> None:
    for page in PAGES:
        page.write_text(filled(page.read_text("utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
