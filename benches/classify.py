"""What `classify` costs against a one-token `generate`, as medians of interleaved pairs.

Every prompt is one long instruction and a short ticket of its own. With the prefix cache, only the
ticket is computed, so the labels weigh most there.
"""

import statistics
import time
from collections.abc import Callable

import click

import citric_rs
import tables
from citric_rs.llm import Prompt

Form = Callable[[str, str], tuple[Prompt, list[str]]]

CALLS = ("generate", "classify")
INSTRUCTION_TOKENS = 500
LABELS = ["billing", "delivery", "technical support", "refund request", "other"]
TICKETS = [
    "I was charged twice for my order last month.",
    "The parcel has not arrived, and the tracking page shows nothing new.",
    "The app closes whenever I open the settings.",
    "These shoes are too small. I would like my money back, please.",
    "Do you have a shop in Lisbon?",
]


def instruction(llm: citric_rs.LLM) -> str:
    rules = " ".join(f"Rule {n}: read the whole ticket, then choose a label." for n in range(99))
    text = f"Label each ticket as one of: {', '.join(LABELS)}. {rules}"
    return llm.detokenize(llm.tokenize(text)[:INSTRUCTION_TOKENS])


def as_chat(rules: str, ticket: str) -> tuple[Prompt, list[str]]:
    return [{"role": "system", "content": rules}, {"role": "user", "content": ticket}], LABELS


def as_text(rules: str, ticket: str) -> tuple[Prompt, list[str]]:
    return f"{rules}\n{ticket}\nLabel:", [f" {label}" for label in LABELS]


def measure(llm: citric_rs.LLM, form: Form, pairs: int, is_cached: bool) -> list[object]:
    rules = instruction(llm)

    def milliseconds(call: str, number: int) -> float:
        # Each call has a ticket of its own, or it would find the other's pages.
        mark = "A" if call == "generate" else "B"
        prompt, labels = form(rules, f"{mark}{number}: {TICKETS[number % len(TICKETS)]}")
        if not is_cached:
            llm.engine.clear_cache()
        start = time.perf_counter()
        if call == "generate":
            llm.generate(prompt, max_tokens=1)
        else:
            llm.classify(prompt, labels)
        return 1000 * (time.perf_counter() - start)

    if is_cached:
        llm.classify(*form(rules, "A first ticket."))
    rounds = [
        {call: milliseconds(call, number) for call in CALLS[:: 1 if number % 2 else -1]}
        for number in range(pairs)
    ]
    ratios = [it["classify"] / it["generate"] for it in rounds]
    medians = [statistics.median(it[call] for it in rounds) for call in CALLS]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return [*map(round, medians), statistics.median(ratios), spread]


@click.command(help=__doc__)
@click.argument("model")
@click.option("--pairs", default=15, show_default=True, help="A fifth as many without the cache.")
@click.option("--threads", default=2, show_default=True)
def main(model: str, pairs: int, threads: int) -> None:
    with citric_rs.load(model, threads=threads) as llm:
        rows = [
            ["Chat", "cached", *measure(llm, as_chat, pairs, is_cached=True)],
            ["Text", "cached", *measure(llm, as_text, pairs, is_cached=True)],
            ["Chat", "computed", *measure(llm, as_chat, max(pairs // 5, 1), is_cached=False)],
        ]
    columns = ["Prompt", "Instruction", "`generate`, ms", "`classify`, ms", "Ratio", "Range"]
    tables.show(columns, rows, text_columns=2)


if __name__ == "__main__":
    main()
