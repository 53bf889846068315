"""`citric bench`: speed against this machine's limits."""

import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import click

from citric_rs import LLM, _core
from citric_rs.bench import measure, shapes, texts
from citric_rs.cli import report
from citric_rs.cli.options import ModelChoice, json_option, model_options

_STREAM_COUNTS = (8, 16, 32)


@dataclass(frozen=True)
class _Test:
    name: str
    label: str
    run: Callable[[], tuple[float, float]]
    """Gives the tokens a second, and the tokens that share one read of the weights."""


@click.command(short_help="Measure speed against this machine's limits.")
@click.argument("name", metavar="[MODEL]", required=False)
@model_options
@click.option(
    "--shape",
    type=click.Choice(shapes.NAMES),
    help="Time this shape with random weights, in place of a model. Nothing is downloaded.",
)
@click.option("-n", "--tokens", type=click.IntRange(2), default=64, help="Decoded by one stream.")
@click.option("--prompt-tokens", type=click.IntRange(1), default=512, help="The prompt's length.")
@click.option("--runs", type=click.IntRange(1), default=1, help="Report the median of this many.")
@click.option("--profile", is_flag=True, help="Show where the time of each test goes.")
@json_option
def bench(
    choice: ModelChoice,
    name: str | None,
    shape: str | None,
    tokens: int,
    prompt_tokens: int,
    runs: int,
    profile: bool,
    as_json: bool,
) -> None:
    """Measures the read rate and the integer peak, then one stream, speculation, 8, 16 and 32
    streams and a prompt, each with its share of the limit that those two set.
    """
    choice = choice.with_argument(name)
    label = shape or choice.model
    if shape is not None:
        if choice.name is not None:
            raise click.UsageError("give a model or --shape, not both")
        choice = _shape_choice(shape, choice.options)

    with choice.load(prefix_cache=False) as llm:
        limits = _core.limits(llm.info.threads)
        if not as_json:
            _print_heading(label, llm, limits)
        measure.warm_up(llm)
        results = {}
        for test in _tests(llm, tokens, min(prompt_tokens, llm.info.context - 1)):
            results[test.name] = _run(llm, test, limits, runs, profile)
            if not as_json:
                _print_row(test.label, results[test.name])
    if as_json:
        report.print_json({"model": label, "info": dict(llm.info), **limits, "results": results})


def _shape_choice(shape: str, options: dict[str, Any]) -> ModelChoice:
    note = "[citric] random weights show speed, and no accuracy"
    if (size := shapes.shortlist(shape)) or options.get("head") == "sketch":
        options = {"head": "sketch", "sketch_candidates": size or shapes.SHORTLIST} | options
    if options.get("head") == "sketch":
        note += (
            f"; they are timed with a fixed shortlist of {options['sketch_candidates']:,} tokens"
        )
    report.note(note)
    return ModelChoice(str(shapes.folder(shape)), options)


def _tests(llm: LLM, tokens: int, prompt_tokens: int) -> Iterator[_Test]:
    def speculate() -> tuple[float, float]:
        params: dict[str, Any] = measure.PLAIN | {"speculate": "auto", "max_tokens": tokens}
        stats = llm.generate(_ids(llm, texts.OPENING, 16), **params).stats
        decoded = stats.generated_tokens - 1
        return decoded / stats.decode_seconds, decoded / (stats.steps - 1)

    def together(count: int) -> tuple[float, float]:
        return measure.streams(llm, count, max(tokens // 2, 2)), count

    yield _Test("decode", "single stream", lambda: (measure.decode(llm, tokens), 1))
    yield _Test("speculation", "speculative", speculate)
    for count in _STREAM_COUNTS:
        yield _Test(f"streams_{count}", f"batch {count} (aggregate)", partial(together, count))
    yield _Test(
        "prompt",
        f"prefill, {prompt_tokens} tokens",
        lambda: (measure.prompt(llm, prompt_tokens), prompt_tokens),
    )


def _run(
    llm: LLM, test: _Test, limits: Mapping[str, float], runs: int, profile: bool
) -> dict[str, Any]:
    rate, per_read = statistics.median_low([test.run() for _ in range(runs)])
    bounds = {
        "memory": per_read * limits["read_bytes_per_second"] / llm.info.bytes_per_token,
        "arithmetic": limits["macs_per_second"] / llm.info.matrix_weights,
    }
    bound = min(bounds, key=bounds.__getitem__)
    result = {
        "tokens_per_second": rate,
        "tokens_per_step": per_read,
        "limit": bounds[bound],
        "bound": bound,
        "share_of_limit": rate / bounds[bound],
    }
    if profile:  # In a run of its own, since reading the clock costs a little.
        llm.engine.set_profiling(True)
        test.run()
        result["profile"] = dict(llm.engine.take_profile())
        llm.engine.set_profiling(False)
    return result


def _print_heading(label: str, llm: LLM, limits: Mapping[str, float]) -> None:
    info = llm.info
    click.echo(
        f"{label}: {info.isa}, {info.threads} threads, {info.head} head, "
        f"{report.size(info.bytes_per_token)} read per step\n"
        f"{'read rate':<28}{limits['read_bytes_per_second'] / 1e9:>9.1f} GB/s\n"
        f"{'integer peak':<28}{limits['macs_per_second'] / 1e9:>9.1f} G multiply-adds/s"
    )


def _print_row(label: str, result: Mapping[str, Any]) -> None:
    click.echo(
        f"{label:<28}{result['tokens_per_second']:>9.1f} tok/s{result['share_of_limit']:>6.0%} "
        f"of the {result['bound']} limit ({result['limit']:.0f})"
    )
    for line in report.profile_lines(result.get("profile", {})):
        click.echo(line)


def _ids(llm: LLM, text: str, count_without_tokenizer: int) -> list[int]:
    if llm.has_tokenizer:
        return llm.prompt_ids(text)
    return measure.random_ids(llm, count_without_tokenizer)


def print_citric_rows(choice: ModelChoice) -> None:
    """The six rows of Citric's `--bench`, in its layout."""
    with choice.load(prefix_cache=False) as llm:

        def timing(prompts: list[list[int]], **params: Any) -> str:
            replies = llm.batch(prompts, **(measure.PLAIN | params))
            return report.timing_line([reply.stats for reply in replies])

        def decode_row(label: str, count: int, **params: Any) -> None:
            line = timing([_ids(llm, texts.OPENING, 16)] * count, **params)
            click.echo(f"{label:<28} {line.partition('decode ')[2]}")

        measure.warm_up(llm)
        decode_row("single stream", 1, max_tokens=64)
        decode_row("speculative K=4", 1, max_tokens=64, speculate=4)
        for count in _STREAM_COUNTS:
            decode_row(f"batch {count} (aggregate)", count, max_tokens=48)
        ids = _ids(llm, texts.PARAGRAPH, 91)[:91]
        label = f"prefill, {len(ids)} tokens"
        click.echo(f"{label:<28} {timing([ids], max_tokens=1).partition(',')[0]}")
