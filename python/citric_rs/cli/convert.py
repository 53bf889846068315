"""`citric convert`: a float model to a small, packed one."""

from typing import Any

import click

from citric_rs.cli import report
from citric_rs.cli.options import ModelChoice, given, json_option, model_option

# A rise of this much is plain to see in the model's answers.
_MUCH_WORSE = 1.5


@click.command(short_help="Quantise a model, with calibration.")
@click.argument("name", metavar="[MODEL]", required=False)
@model_option
@click.option(
    "--weights", type=click.Choice(["mixed", "q4", "q8", "qtea", "ternary"]), required=True
)
@click.option("-o", "--output", metavar="DIR", required=True, help="The folder to make.")
@click.option(
    "--bits",
    type=float,
    help="A weight's share. Mixed: 2.5 to 4.5, by default 4.25. Ternary: up to 3.4, by default one "
    "trit.",
)
@click.option(
    "--calibration", metavar="FILE", help="Text or JSON Lines. Default: the model's own samples."
)
@click.option(
    "--windows",
    type=click.IntRange(1),
    metavar="N",
    help="To calibrate on. Default: 128, and more for a wide model.",
)
@click.option("--window-tokens", type=click.IntRange(2), metavar="N", help="Default: 512.")
@click.option("--threads", type=click.IntRange(1), metavar="N", help="Default: physical cores.")
@click.option("--revision", help="A branch, tag or commit on the hub.")
@json_option
def convert(name: str | None, model: str | None, as_json: bool, **options: Any) -> None:
    """Writes a self-contained packed model that every other command opens.

    If it is interrupted, the same command takes it up where it stopped.
    """
    from citric_rs import quantize

    choice = ModelChoice(model, {}).with_argument(name)
    with report.progress() as progress:
        result = quantize.convert(choice.model, progress=progress, **given(options))
    ratio = result.perplexity_after / result.perplexity_before
    if as_json:
        report.print_json(vars(result))
    else:
        click.echo(
            f"size: {report.size(result.source_bytes)} before, {report.size(result.bytes)} after "
            f"({result.bits_per_weight:.2f} bits a weight in the decoder)\n"
            f"perplexity on held-out text: {result.perplexity_before:.2f} before, "
            f"{result.perplexity_after:.2f} after ({ratio:.2f} times)\n"
            f"KL divergence on that text: {result.kl:.3f}"
        )
    if ratio > _MUCH_WORSE:
        click.echo(
            f"Warning: the converted model is much worse, at {ratio:.1f} times the perplexity. "
            "Expect wrong or garbled answers. Try --weights mixed, with more --bits.",
            err=True,
        )
