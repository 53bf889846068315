"""How often the sketch head picks another token than the exact head.

    python benches/sketch_accuracy.py SPEC_BENCH_QUESTIONS MODEL...

The text is none that the sketch is built from: Spec-Bench's conversations with their reference
answers, the source of Python's standard library, and Spec-Bench's German sentences together with
the model's own continuations of openings in other languages.
"""

import argparse
import inspect
import json
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import citric_rs

WINDOW = 384
OPENINGS = [
    "Le port était presque vide ce matin-là, et",
    "La receta de mi abuela empieza con",
    "Nel centro storico della città si trova",
    "A viagem de comboio demorou mais do que",
    "De gemeenteraad heeft gisteren besloten om",
    "Вчера вечером в нашем городе",
    "这座桥建于一百多年前,",
    "駅の近くにある小さな本屋で、",
    "오늘 아침에 시장에 가서",
    "Pociąg do Krakowa odjeżdża",
]


def chat(llm: citric_rs.LLM, questions: list[dict[str, Any]]) -> Iterator[list[int]]:
    by_turns = sorted(questions, key=lambda question: question["question_id"] % 80)
    for question in by_turns:
        answers = question.get("reference") or [None]
        if question["category"] != "translation" and isinstance(answers[0], str):
            ids = llm.prompt_ids([{"role": "user", "content": question["turns"][0][:700]}])
            yield ids + llm.tokenize(answers[0], add_special_tokens=False)


def code(llm: citric_rs.LLM) -> Iterator[list[int]]:
    for module in (argparse, inspect, json.decoder, textwrap):
        source = inspect.getsource(module)
        for start in range(len(source) // 3, len(source), len(source) // 4):
            yield llm.tokenize(source[start : start + 8 * WINDOW])


def foreign(llm: citric_rs.LLM, questions: list[dict[str, Any]]) -> Iterator[list[int]]:
    german = [q["turns"][0].split(": ", 1)[1] for q in questions if q["category"] == "translation"]
    for start in range(0, len(german), 4):
        yield llm.tokenize(" ".join(german[start : start + 4]))
    for seed in range(100):
        replies = llm.batch(OPENINGS, max_tokens=96, temperature=1.0, seed=seed, ignore_eos=True)
        for opening, reply in zip(OPENINGS, replies, strict=True):
            yield llm.tokenize(opening) + list(reply.token_ids)


def compare(llm: citric_rs.LLM, texts: Iterable[list[int]], positions: int) -> Counter[str]:
    total: Counter[str] = Counter()
    for ids in texts:
        total.update(llm.engine.compare_heads(ids[:WINDOW]))
        if total["positions"] >= positions:
            break
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--positions", type=int, default=3400, help="of each kind of text")
    arguments = parser.parse_args()
    questions = [json.loads(line) for line in arguments.questions.read_text("utf-8").splitlines()]
    for model in arguments.models:
        with citric_rs.load(model, head="sketch") as llm:
            print(f"{model}: {llm.info.head_reason}")
            kinds = {
                "chat": chat(llm, questions),
                "code": code(llm),
                "foreign": foreign(llm, questions),
            }
            for kind, texts in kinds.items():
                found = compare(llm, texts, arguments.positions)
                print(
                    f"  {kind}: {found['greedy_misses']} greedy and {found['sampled_misses']} "
                    f"sampled misses in {found['positions']} positions",
                    flush=True,
                )


if __name__ == "__main__":
    main()
