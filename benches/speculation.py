"""Speculative decoding on Spec-Bench's first turns, each prompt new to the drafter.

python benches/speculation.py steps question.jsonl    tokens per step against prompt lookup
python benches/speculation.py speed question.jsonl    speculate="auto" against no drafts
"""

import argparse
import json
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import citric_rs
import tables

# The remaining categories of the file are the parts of MT-Bench.
CATEGORIES = {
    "translation": "Translation",
    "summarization": "Summarisation",
    "qa": "Questions",
    "math_reasoning": "Maths",
    "rag": "RAG",
}

Prompts = list[tuple[str, list[int]]]
Row = dict[str, float]


def read_prompts(llm: citric_rs.LLM, path: Path, every: int, offset: int) -> Prompts:
    """Every n-th question of each category, with the categories taking turns."""
    questions = defaultdict(list)
    for line in path.read_text(encoding="utf-8").splitlines():
        question = json.loads(line)
        category = CATEGORIES.get(question["category"], "MT-Bench")
        questions[category].append(question["turns"][0])
    chosen = [
        (rank, category, text)
        for category, texts in questions.items()
        for rank, text in enumerate(texts[offset::every])
    ]
    return [
        (category, llm.prompt_ids([{"role": "user", "content": text}]))
        for _, category, text in sorted(chosen)
    ]


def lookup(tokens: Sequence[int], length: int, sizes: Sequence[int], latest: bool) -> Sequence[int]:
    """Plain prompt lookup: what followed an earlier match of the last few tokens."""
    for size in sizes:
        ends = range(size, len(tokens))
        for end in reversed(ends) if latest else ends:
            if tokens[end - size : end] == tokens[-size:]:
                return tokens[end : end + length]
    return []


LOOKUPS = {
    "Citric's lookup": partial(lookup, sizes=(3, 2), latest=True),
    "First match": partial(lookup, sizes=(3, 2, 1), latest=False),
    "Latest match": partial(lookup, sizes=(3, 2, 1), latest=True),
}


def count_steps(
    prompt: list[int], reply: list[int], draft: Callable[[list[int]], Sequence[int]]
) -> int:
    """The steps that greedy decoding takes for a known reply. The prompt's step has no draft."""
    steps, done = 1, 1
    while done < len(reply):
        for token in draft(prompt + reply[:done]):
            if done == len(reply) - 1 or token != reply[done]:
                break
            done += 1
        steps, done = steps + 1, done + 1
    return steps


def generate(
    llm: citric_rs.LLM, prompt: list[int], args: argparse.Namespace, speculate: int | None
) -> tuple[list[int], dict[str, Any]]:
    """The reply with its stop token, which takes a row like any other, and the stats."""
    request = llm.engine.submit(
        prompt,
        max_tokens=args.max_tokens,
        temperature=args.temperature,
        seed=0,
        stop_tokens=llm.stop_tokens,
        speculate=speculate,
    )
    reply = request.result()
    stop = [] if reply.stop_token is None else [reply.stop_token]
    return reply.token_ids + stop, dict(request.stats())


def by_category(prompts: Prompts, rows: list[Row]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for (category, _), row in zip(prompts, rows, strict=True):
        groups[category].append(row)
    return {**groups, "Overall": rows}


def ratio(rows: list[Row], numerator: str, denominator: str) -> float:
    return sum(row[numerator] for row in rows) / sum(row[denominator] for row in rows)


def steps(llm: citric_rs.LLM, prompts: Prompts, args: argparse.Namespace) -> None:
    def measure(prompt: list[int]) -> Row:
        reply, stats = generate(llm, prompt, args, args.draft)
        row = {"tokens": len(reply), "Ours": stats["steps"]}
        for name, draft in LOOKUPS.items():
            row[name] = count_steps(prompt, reply, partial(draft, length=args.draft))
        return row

    # Nothing is timed here, and a few requests at once finish sooner.
    with ThreadPoolExecutor(4) as executor:
        measured = list(executor.map(measure, (prompt for _, prompt in prompts)))
    names = [*LOOKUPS, "Ours"]
    groups = by_category(prompts, measured).items()
    rows = [[title, *(ratio(rows, "tokens", name) for name in names)] for title, rows in groups]
    tables.show(["Category", *names], rows)


def speed(llm: citric_rs.LLM, prompts: Prompts, args: argparse.Namespace) -> None:
    """A request without drafts teaches the drafter nothing, so either may come first."""
    measured = []
    seen: Counter[str] = Counter()
    for category, prompt in prompts:
        seen[category] += 1
        order = [0, None] if seen[category] % 2 else [None, 0]
        runs = {draft: generate(llm, prompt, args, draft) for draft in order}
        (expected, plain), (reply, auto) = runs[0], runs[None]
        if reply != expected:
            sys.exit(f"speculation changed the reply to: {llm.detokenize(prompt)}")
        seconds = {"plain": plain["decode_seconds"], "auto": auto["decode_seconds"]}
        measured.append({"tokens": len(reply) - 1} | seconds)

    lines = []
    for title, rows in by_category(prompts, measured).items():
        rates = ratio(rows, "tokens", "plain"), ratio(rows, "tokens", "auto")
        median = statistics.median(row["plain"] / row["auto"] for row in rows if row["tokens"])
        lines.append([title, *map(round, rates), ratio(rows, "plain", "auto"), median])
    columns = ["Category", "Plain, tok/s", "Auto, tok/s", "Speed-up", "Median of the prompts"]
    tables.show(columns, lines)


def main() -> None:
    modes = {mode.__name__: mode for mode in (steps, speed)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mode", choices=modes)
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl, or its folder")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--every", type=int, default=1, help="take every n-th question")
    parser.add_argument("--offset", type=int, default=0, help="starting with this one")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--draft", type=int, default=4, help="the draft length for `steps`")
    parser.add_argument("--draft-model", help="a smaller model that drafts beside the lookup")
    parser.add_argument("--temperature", type=float, default=0)
    args = parser.parse_args()

    path = args.questions / "question.jsonl" if args.questions.is_dir() else args.questions
    with citric_rs.load(args.model, draft=args.draft_model) as llm:
        prompts = read_prompts(llm, path, args.every, args.offset)
        info = llm.info
        heading = f"{len(prompts)} prompts, {info.isa}, {info.threads} threads, {info.head} head"
        print(heading, file=sys.stderr)
        modes[args.mode](llm, prompts, args)


if __name__ == "__main__":
    main()
