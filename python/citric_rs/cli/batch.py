"""`citric batch`: a file of prompts to a file of replies."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, get_args

import click

from citric_rs.cli import report
from citric_rs.cli.options import ModelChoice, model_options
from citric_rs.cli.parameters import chosen, parameter_options
from citric_rs.jobs import layouts
from citric_rs.jobs import output as outputs
from citric_rs.jobs.answering import CHOICE_PARAMS, Job
from citric_rs.jobs.inputs import Format, Input
from citric_rs.jobs.rows import Record, Row
from citric_rs.jobs.template import Template
from citric_rs.params import Params
from citric_rs.support import extras

_Answer = Callable[[Iterable[Row]], Iterator[Record]]

_TABLE_SEPARATORS = {".csv": ",", ".tsv": "\t"}


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise click.BadParameter(f"{name!r} is no encoding; name one like cp1252") from None
    return name


@click.command(short_help="Answer a file of prompts.")
@click.argument("file", metavar="IN", type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@click.option(
    "-o",
    "--output",
    metavar="OUT",
    required=True,
    type=click.Path(dir_okay=False, allow_dash=True),
    help="A file, or - for standard output. JSON Lines, unless named .csv or .tsv.",
)
@click.option("--template", metavar="TEXT", help="The prompt, with {column} for each cell in it.")
@click.option(
    "--choice", "choices", metavar="TEXT", multiple=True, help="Classify. Repeat it for each label."
)
@click.option(
    "--format",
    "input_format",
    type=click.Choice(get_args(Format)),
    help="Of IN. Default: by its name, or else its first lines.",
)
@click.option("--encoding", type=_encoding, metavar="NAME", help="Of IN, if it is not Unicode.")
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
    file: str,
    output: str,
    template: str | None,
    choices: tuple[str, ...],
    input_format: Format | None,
    encoding: str | None,
    resume: bool,
    chat: bool,
    system: str | None,
    address: str | None,
    ray_workers: int | None,
    **flags: Any,
) -> None:
    """Answers each row of IN, and writes it to OUT with its reply, in the same order.

    IN is a CSV or TSV table, JSON Lines or a JSON array, or has a prompt on each line; - is
    standard input. A row has a "prompt" or "messages", or --template makes a prompt of its fields.
    It may set its own parameters, and its other fields are passed through.
    """
    path = None if output == "-" else Path(output)
    if path is None and resume:
        raise click.UsageError("--resume needs a file as --output")
    if path and path.exists() and file != "-" and path.samefile(file):
        raise click.UsageError("--output names the input; choose another file")
    if ray_workers and not address:
        raise click.UsageError("--ray-workers needs --ray")
    job = Job(chosen(flags), chat, system, choices)
    _check(job)
    begun = outputs.first_json_record(path) if path and resume else None
    source = Input(
        path=None if file == "-" else Path(file),
        # The input is read several times, and each thing is said once.
        note=cache(lambda text: report.note(f"[citric] {text}")),
        results=job.results,
        format=input_format,
        encoding=encoding,
        template=None if template is None else Template(template),
        first_prompt=begun.get("prompt") if begun else None,
    )
    # Version 0.1.0 wrote JSON Lines under any name.
    separator = _TABLE_SEPARATORS.get(path.suffix.lower()) if path and begun is None else None
    rows, layout, total = _survey(source, job, separator)

    with ExitStack() as stack:
        out = (
            stack.enter_context(outputs.opened(path, layout, resume=resume))
            if path
            else outputs.standard(layout)
        )
        if resume:
            rows = out.skip_finished(rows)
        if first := next(rows, None):
            answer = stack.enter_context(_engine(choice, job, address, ray_workers))
            records = answer(_noting_params(chain([first], rows), job))
            with report.progress() as progress:
                for record in _noting_failure(records):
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


def _check(job: Job) -> None:
    """Finds what it can before a model is loaded."""
    Params.parse(job.params)
    if not job.choices:
        return
    if len(job.choices) < 2 or len(set(job.choices)) < len(job.choices) or "" in job.choices:
        raise click.UsageError("give --choice once for each of two or more different labels")
    for name, value in job.params.items():
        if name not in CHOICE_PARAMS and value is not getattr(Params, name):
            raise click.UsageError(
                f"--choice scores its labels and writes no reply; leave {_flag(name)} out"
            )


def _survey(
    source: Input, job: Job, separator: str | None
) -> tuple[Iterator[Row], layouts.Layout, int | None]:
    """The rows, the output's layout, and the number of rows if it can be known.

    A file is read through first, so that a fault in its last line stops the job before it starts.
    """
    rows: Iterable[Row] = source
    if source.is_pipe:
        if separator is None:
            return iter(source), layouts.JsonLines(job.choices), None
        rows = list(source)
    layout = (
        layouts.JsonLines(job.choices)
        if separator is None
        else layouts.Table(separator, rows, job.result_columns(rows), job.choices)
    )
    return iter(rows), layout, sum(1 for _ in rows)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _noting_params(rows: Iterable[Row], job: Job) -> Iterator[Row]:
    """A column of data may be named `seed` or `temperature` by chance."""
    noted = set()
    for row in rows:
        for name in job.param_fields(row):
            if name not in noted:
                noted.add(name)
                report.note(
                    f'[citric] the field "{name}" (first in line {row.line}) sets that parameter '
                    f"for its row, and overrides {_flag(name)}"
                )
        yield row


def _noting_failure(records: Iterable[Record]) -> Iterator[Record]:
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
        for key in choice.options.keys() & {"checkpoint", "draft", "adapter"}
    }
    with cluster.connect(address, workers, _from_anywhere(choice.model), options, job) as connected:
        yield connected.answer


def _from_anywhere(name: str) -> str:
    """Workers have working directories of their own."""
    return str(Path(name).absolute()) if Path(name).exists() else name
