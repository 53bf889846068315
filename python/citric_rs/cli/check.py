"""`citric check`: the fast paths against their references."""

from typing import Any

import click

from citric_rs import LLM, _core
from citric_rs.bench.texts import PARAGRAPH
from citric_rs.cli import report
from citric_rs.cli.options import ModelChoice, json_option, model_options

# A sound sketch misses about once in thousands; this share means that it does not fit the model.
_MOST_SKETCH_MISSES = 0.02
_SAMPLED_TOKENS = 128
_MATRIX_TOLERANCE = 1e-3


@click.command(short_help="Check the fast paths against references.")
@click.argument("name", metavar="[MODEL]", required=False)
@model_options
@json_option
def check(choice: ModelChoice, name: str | None, as_json: bool) -> None:
    """Prints the perplexity on a built-in paragraph, compares each kernel that this CPU can run
    with the plain reference, each packed matrix with dense maths, and the sketch head with the
    exact one.
    """
    run_checks(choice.with_argument(name), as_json=as_json)


def run_checks(choice: ModelChoice, *, as_json: bool) -> None:
    with choice.load() as llm:
        result = _check_model(llm)
    result["kernels"] = [
        {**kernel, "ok": kernel["error"] <= kernel["tolerance"]} for kernel in _core.check_kernels()
    ]
    failures = [f"{it['isa']} {it['kernel']}" for it in result["kernels"] if not it["ok"]]
    result["matrices"] = choice.source().weights.check_matrices(choice.options.get("threads"))
    failures += [it["name"] for it in result["matrices"] if it["error"] > _MATRIX_TOLERANCE]
    sketch = result["sketch"]
    if sketch and sketch["greedy_misses"] > _MOST_SKETCH_MISSES * sketch["positions"]:
        failures.append("the sketch head (use --head exact)")
    result["ok"] = not failures

    if as_json:
        report.print_json(result)
    else:
        _print(result)
    if failures:
        raise click.ClickException(f"these disagree with their reference: {', '.join(failures)}")


def _check_model(llm: LLM) -> dict[str, Any]:
    room = llm.info.context
    ids = llm.prompt_ids(PARAGRAPH)[:room] if llm.has_tokenizer else [0]
    perplexity = report.perplexity(llm, ids) if len(ids) > 1 else None
    sampled: list[int] = []
    if llm.info.head == "sketch" and len(ids) < room:
        sampled = llm.generate(ids, max_tokens=_SAMPLED_TOKENS, seed=0, ignore_eos=True).token_ids
    return {
        "perplexity": perplexity,
        "tokens": len(ids) - 1,
        "head": llm.info.head,
        "head_reason": llm.info.head_reason,
        "sketch": report.compare_heads(llm, ids + sampled),
    }


def _print(result: dict[str, Any]) -> None:
    if result["perplexity"] is None:
        click.echo("perplexity: the model has no tokenizer to read the paragraph with")
    else:
        click.echo(report.perplexity_line(result["tokens"], result["perplexity"]))
    reason = "" if result["sketch"] else f" ({result['head_reason']})"
    click.echo(report.sketch_line(result["sketch"]) + reason)
    if matrices := result["matrices"]:
        error, rounding = (max(it[key] for it in matrices) for key in ("error", "rounding_error"))
        click.echo(
            f"{len(matrices)} packed matrices: at most {error:.1e} from dense maths (tolerance "
            f"{_MATRIX_TOLERANCE:.0e}), and {rounding:.1e} with the rounding of activations"
        )
    width = max((len(kernel["kernel"]) for kernel in result["kernels"]), default=0)
    for kernel in result["kernels"]:
        click.echo(
            f"{kernel['isa']:<8}{kernel['kernel']:<{width}}  error {kernel['error']:.1e}, "
            f"tolerance {kernel['tolerance']:.1e}  {'ok' if kernel['ok'] else 'FAILED'}"
        )
