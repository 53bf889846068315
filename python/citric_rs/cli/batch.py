"""`citric batch`: a file of prompts to a file of replies."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import click

from citric_rs.cli import report
from citric_rs.cli.options import ModelChoice, model_options
from citric_rs.cli.parameters import chosen, parameter_options
from citric_rs.jobs import output as outputs
from citric_rs.jobs import row_params
from citric_rs.jobs import rows as inputs
from citric_rs.jobs.answering import Job
from citric_rs.params import Params
from citric_rs.support import extras

_Answer = Callable[[Iterable[inputs.Row]], Iterator[inputs.Record]]


@click.command(short_help="Answer a file of prompts.")
@click.argument("file", metavar="IN", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "-o",
    "--output",
    metavar="OUT",
    required=True,
    type=click.Path(dir_okay=False, allow_dash=True),
    help="A file, or - for standard output.",
)
@model_options
@click.option("--resume", is_flag=True, help="Go on after the rows that OUT has.")
@click.option("--chat", is_flag=True, help="Put each prompt through the chat template.")
@click.option("--system", help="A system message for rows that have none. Implies --chat.")
@click.option("--ray", "address", metavar="ADDRESS", help="A Ray cluster, or `local` to start one.")
@click.option(
    "--ray-workers", type=click.IntRange(1), metavar="N", help="Default: one on each node."
)
@parameter_options
def batch(
    choice: ModelChoice,
    file: Path,
    output: str,
    resume: bool,
    chat: bool,
    system: str | None,
    address: str | None,
    ray_workers: int | None,
    **flags: Any,
) -> None:
    """Answers each row of IN, and writes JSON Lines to OUT in the same order.

    IN is JSON Lines of {"prompt": ...} or {"messages": ...}, or has a prompt on each line. A row
    may set its own parameters, and its other fields are passed through.
    """
    path = None if output == "-" else Path(output)
    if path is None and resume:
        raise click.UsageError("--resume needs a file as --output")
    if path and path.exists() and path.samefile(file):
        raise click.UsageError("--output names the input; choose another file")
    if ray_workers and not address:
        raise click.UsageError("--ray-workers needs --ray")
    job = Job(chosen(flags), chat, system)
    Params.parse(job.params)
    # A pipe can be read only once, so its length stays unknown.
    total = sum(1 for _ in inputs.read(file)) if file.is_file() else None

    with ExitStack() as stack:
        out = (
            stack.enter_context(outputs.opened(path, resume=resume)) if path else outputs.standard()
        )
        rows = inputs.read(file)
        if resume:
            out.skip_finished(rows)
        if first := next(rows, None):
            answer = stack.enter_context(_engine(choice, job, address, ray_workers))
            with report.progress() as progress:
                for record in _noting_failure(answer(_noting_params(chain([first], rows)))):
                    out.write(record)
                    if total:
                        progress("Rows", out.rows, total)
    failures = f", {out.failures} of them errors" if out.failures else ""
    report.note(f"[citric] {out.name} has {out.rows} rows{failures}")
    if out.cuts:
        report.note(
            f"[citric] {out.cuts} of the replies were cut, by -n (--max-tokens) or a full context; "
            'their finish_reason is "length"'
        )


def _noting_params(rows: Iterable[inputs.Row]) -> Iterator[inputs.Row]:
    """A column of data may be named `seed` or `temperature` by chance."""
    noted = set()
    for row in rows:
        for name in row_params.names(row.fields):
            if name not in noted:
                noted.add(name)
                report.note(
                    f'[citric] the field "{name}" (first in line {row.line}) sets that parameter '
                    f"for its row, and overrides --{name.replace('_', '-')}"
                )
        yield row


def _noting_failure(records: Iterable[inputs.Record]) -> Iterator[inputs.Record]:
    is_noted = False
    for record in records:
        if "error" in record and not is_noted:
            is_noted = True
            report.note(f"[citric] the first error, in line {record['line']}: {record['error']}")
        yield record


@contextmanager
def _engine(
    choice: ModelChoice, job: Job, address: str | None, workers: int | None
) -> Iterator[_Answer]:
    if address is None:
        with choice.load() as llm:
            job.check(llm)
            yield partial(job.answer, llm)
        return
    with extras.needing("ray"):
        from citric_rs.jobs import cluster

    options = choice.options | {
        key: _from_anywhere(choice.options[key])
        for key in choice.options.keys() & {"checkpoint", "draft"}
    }
    with cluster.connect(address, workers, _from_anywhere(choice.model), options, job) as connected:
        yield connected.answer


def _from_anywhere(name: str) -> str:
    """Workers have working directories of their own."""
    return str(Path(name).absolute()) if Path(name).exists() else name
