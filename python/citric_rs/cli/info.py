"""`citric info`: the model and the CPU."""

from typing import Any

import click

from citric_rs import _core
from citric_rs.cli import report
from citric_rs.cli.options import ModelChoice, json_option, model_options
from citric_rs.sources import hub
from citric_rs.support import environment


@click.command(short_help="Describe a model and this CPU.")
@click.argument("name", metavar="[MODEL]", required=False)
@model_options
@json_option
def info(choice: ModelChoice, name: str | None, as_json: bool) -> None:
    """Shows a model's architecture, types and sizes, and how it would run here.

    Only the headers of its files are read, but a model on the hub is downloaded whole first.
    """
    choice = choice.with_argument(name)
    if hub.may_download(choice.model, choice.options.get("revision")):
        click.echo(
            f"info needs the files of {choice.model}, so it downloads any that are not on this "
            "disk, the weights too. Ctrl-C stops it.",
            err=True,
        )
    facts = _describe(choice)
    if as_json:
        report.print_json(facts)
    else:
        for label, value in _rows(facts):
            click.echo(f"{label:<18}{value}")


def _describe(choice: ModelChoice) -> dict[str, Any]:
    options = choice.options
    source = choice.source()
    cpu = _core.cpu()
    layout = {
        name: options[name] for name in ("weights", "head", "kv", "context") if name in options
    }
    return {
        "model": choice.model,
        "path": str(source.path),
        **source.weights.summary(options.get("weights", "auto")),
        **source.weights.preview(**layout),
        "threads": options.get("threads") or environment.threads() or cpu["threads"],
        "available_isas": cpu["available"],
        "available_memory": cpu["available_memory"],
    }


def _rows(facts: dict[str, Any]) -> list[tuple[str, object]]:
    def stored(kind: dict[str, Any]) -> str:
        widened = f", widened to {kind['widened_to']}" if kind["widened_to"] else ""
        return f"{kind['name']}: {kind['tensors']} tensors, {report.size(kind['bytes'])}{widened}"

    free = facts["available_memory"]
    return [
        ("model", facts["model"]),
        ("architecture", facts["architecture"]),
        ("parameters", f"{facts['parameters']:,}"),
        ("vocabulary", f"{facts['vocab_size']:,}"),
        ("context", f"{facts['context']:,}"),
        ("files", report.size(facts["file_bytes"])),
        *(("stored as", stored(kind)) for kind in facts["types"]),
        ("bits per weight", f"{facts['bits_per_weight']:.2f}"),
        ("head", f"{facts['head']} ({facts['head_reason']})"),
        ("read per token", report.size(facts["bytes_per_token"])),
        ("memory needed", f"{report.size(facts['memory_bytes'])}, plus the {facts['kv']} KV cache"),
        ("memory free", "unknown" if free is None else report.size(free)),
        ("instruction set", f"{facts['isa']} (this CPU has {', '.join(facts['available_isas'])})"),
        ("threads", facts["threads"]),
    ]
