"""`citric check`: the fast paths against their references."""

from typing import Any

import click

from citric_rs import LLM, _core
from citric_rs.bench import heads, measure
from citric_rs.bench.texts import OPENINGS, PARAGRAPH
from citric_rs.cli import report
from citric_rs.cli.options import ModelChoice, json_option, model_options

# A bound fails once in millions of times, so a second miss is no accident.
_MOST_SKETCH_MISSES = 1
_TOKENS_PER_SCRIPT = 24
_MATRIX_TOLERANCE = 1e-3


@click.command(short_help="Check the fast paths against references.")
@click.argument("name", metavar="[MODEL]", required=False)
@model_options
@json_option
def check(choice: ModelChoice, name: str | None, as_json: bool) -> None:
    """Prints the perplexity on a built-in paragraph, compares each kernel that this CPU can run
    with the plain reference, each packed matrix with dense maths, and the sketch head with the
    exact one on text in 27 scripts.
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
    if sketch and max(sketch[way] for way in heads.MISSES) > _MOST_SKETCH_MISSES:
        failures.append("the sketch head (use --head exact, or leave out --sketch-candidates)")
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
    return {
        "perplexity": perplexity,
        "tokens": len(ids) - 1,
        "head": llm.info.head,
        "head_reason": llm.info.head_reason,
        "sketch": heads.compare(llm, _texts(llm)) if llm.info.head == "sketch" else None,
    }


def _texts(llm: LLM) -> list[list[int]]:
    """None of them is among those that the sketch is built from."""
    texts = [measure.random_ids(llm, 4 * _TOKENS_PER_SCRIPT)]
    if llm.has_tokenizer:
        texts.append(llm.prompt_ids(PARAGRAPH))
        texts += heads.continued(llm, list(OPENINGS.values()), _TOKENS_PER_SCRIPT)
    return texts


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
