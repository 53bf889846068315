"""`citric eval`: perplexity and zero-shot accuracy, with QTEA's flags."""

import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import click

from citric_rs.cli import report
from citric_rs.cli.options import ModelChoice, model_options
from citric_rs.evaluate import SEVEN_TASKS
from citric_rs.support import extras

if TYPE_CHECKING:
    from citric_rs.evaluate.scorers import Scorer

_COUNT = click.IntRange(1)
_BATCH_SIZE = 8


def _batch_size(text: str) -> int:
    if re.fullmatch(r"auto(:\d+)?", text):
        return _BATCH_SIZE
    if not text.isdecimal() or int(text) < 1:
        raise click.BadParameter(f"{text!r} is neither auto nor a positive number")
    return int(text)


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu(:0)?|auto", text):
        raise click.BadParameter(f"this engine runs on the CPU alone, not on {text}; give cpu")
    return text


@click.command(short_help="Measure perplexity and zero-shot accuracy.")
@click.argument("name", metavar="[MODEL]", required=False)
@model_options
@click.option(
    "--backend",
    type=click.Choice(["lut", "dequant"]),
    default="lut",
    help="The packed kernels (the default), or dense reference maths.",
)
@click.option(
    "--ppl",
    multiple=True,
    default=["wikitext2,c4"],
    metavar="LIST",
    help="wikitext2, c4 or files; '' for none. Default: both.",
)
@click.option(
    "--tasks",
    multiple=True,
    default=list(SEVEN_TASKS),
    metavar="LIST",
    help="lm-eval's tasks; '' for none. Default: QTEA's seven.",
)
@click.option("--limit", type=_COUNT, metavar="N", help="The most examples of each task.")
@click.option("--windows", type=_COUNT, metavar="N", help="The most windows of each text.")
@click.option("--window-tokens", type=click.IntRange(2), metavar="N", help="Default: 2048.")
@click.option(
    "--seqlen",
    type=click.IntRange(2),
    metavar="N",
    help="As --window-tokens, but at most the model's context.",
)
@click.option(
    "--batch-size",
    type=_batch_size,
    default=str(_BATCH_SIZE),
    metavar="N|auto",
    show_default=True,
    help="Score this many times 2,048 tokens together.",
)
@click.option("--device", type=_device, metavar="cpu", expose_value=False, help="The only one.")
@click.option(
    "--dtype",
    type=click.Choice(["auto", "float16", "bfloat16", "float32"]),
    default="auto",
    help="The least precision of float maths, which is always float32.",
)
@click.option(
    "--against", metavar="MODEL", help="Add KL divergence from this model, and top-token agreement."
)
@click.option(
    "--data-dir",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Read the data here, not from the hub.",
)
@click.option(
    "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write the results as JSON."
)
def eval(
    choice: ModelChoice,
    name: str | None,
    backend: str,
    ppl: Sequence[str],
    tasks: Sequence[str],
    limit: int | None,
    windows: int | None,
    window_tokens: int | None,
    seqlen: int | None,
    batch_size: int,
    dtype: str,
    against: str | None,
    data_dir: Path | None,
    output: Path | None,
) -> None:
    """Measures a model's quality. Lists are separated by commas.

    A float model with no --checkpoint or --weights is measured in floats, as the baseline.
    """
    from citric_rs.evaluate import data, perplexity
    from citric_rs.evaluate.scorers import WINDOW_TOKENS, Packed, open_scorer

    choice, texts, task_names = choice.with_argument(name), _split(ppl), _split(tasks)
    if not texts and (against or not task_names):
        raise click.UsageError(
            "--against needs a text in --ppl" if against else "--ppl and --tasks are both empty"
        )
    if seqlen and window_tokens:
        raise click.UsageError("--seqlen and --window-tokens set the same thing; give only one")
    if dtype.endswith("16"):
        report.note(f"[citric] floats are computed in float32, which is finer than {dtype}")
    # All that can be refused comes before the hours of work.
    _save(output, None)
    corpora = {text: data.corpus(text, data_dir) for text in texts}
    if task_names:
        with extras.needing("eval"):
            from citric_rs.evaluate import harness
            from citric_rs.evaluate import tasks as zero_shot
        loaded_tasks = zero_shot.load(task_names, data_dir)

    with ExitStack() as stack:
        settings: dict[str, Any] = {"backend": backend, "batch_size": batch_size}
        scorer = stack.enter_context(open_scorer(choice.model, **settings, **choice.options))
        threads = choice.options.get("threads")
        other = against and stack.enter_context(open_scorer(against, **settings, threads=threads))
        results: dict[str, Any] = {
            "model": choice.model,
            "options": choice.options,
            "backend": "lut" if isinstance(scorer, Packed) else "dequant",
            "against": against,
            "perplexity": {},
            "tasks": {},
        }
        tokens = min(seqlen, scorer.context) if seqlen else window_tokens or WINDOW_TOKENS
        if seqlen and tokens < seqlen:
            report.note(f"[citric] windows have {tokens} tokens, which is the model's context")
        for text, corpus in corpora.items():
            cut = perplexity.cut(scorer, corpus.text, tokens=tokens, most=corpus.most_windows)[
                :windows
            ]
            if other:
                _check_same_vocabulary(scorer, other, corpus.text[:10_000])
            with report.progress() as progress:
                found = perplexity.measure(
                    scorer, cut, perplexity.logprobs(other, cut) if other else None, progress
                )
            results["perplexity"][text] = found
            _print(text, found)
            _save(output, results)
        if task_names:
            with report.progress() as progress, redirect_stdout(sys.stderr):
                model = harness.CitricLM(scorer=scorer, progress=progress)
                results["tasks"] = zero_shot.run(model, loaded_tasks, limit)
            for task, metrics in results["tasks"].items():
                _print(task, metrics)
            if accuracies := [its["acc"] for its in results["tasks"].values() if "acc" in its]:
                results["average_acc"] = fmean(accuracies)
                _print("average", {"acc": results["average_acc"]})
            _save(output, results)


def _split(values: Sequence[str]) -> list[str]:
    """A file's name is taken whole, whatever it holds."""
    words = ([value] if os.path.isfile(value) else re.split(r"[,\s]+", value) for value in values)  # noqa: PTH113
    return list(dict.fromkeys(word for some in words for word in some if word))


def _check_same_vocabulary(first: "Scorer", second: "Scorer", text: str) -> None:
    own, other = (
        (it.source.weights.config()["vocab_size"], it.source.tokenizer.encode(text))
        for it in (first, second)
    )
    if own != other:
        raise click.ClickException("--against needs a model with the same vocabulary and tokenizer")


def _print(name: str, metrics: Mapping[str, float]) -> None:
    figures = (f"{key.replace('_', ' ')} {round(value, 4)}" for key, value in metrics.items())
    click.echo(f"{name}: {', '.join(figures)}")


def _save(output: Path | None, results: Mapping[str, Any] | None) -> None:
    """Without results, only makes sure that they could be saved."""
    if output is None:
        return
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        if results is not None:
            output.write_text(json.dumps(results, indent=2) + "\n")
        elif not os.access(output if output.exists() else output.parent, os.W_OK):
            raise PermissionError("permission denied")
    except OSError as error:
        raise click.ClickException(
            f"cannot write {output}: {error}; choose another --output"
        ) from error
