"""Whether constrained replies validate, and how fast they come beside free ones."""

import json
import random
import time
from statistics import median
from typing import Any

import click
import jsonschema

import citric_rs
import tables

TOPICS = ["a city", "a novel", "a recipe", "a football match", "a laptop", "a bird", "an invoice"]
KEYS = ["name", "title", "year", "price", "tags", "summary", "colour", "details", "rating", "code"]
LEAVES: list[dict[str, Any]] = [
    {"type": "string", "maxLength": 24},
    {"type": "string", "minLength": 10, "maxLength": 80},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "integer", "minimum": 0, "maximum": 3000},
    {"type": "number", "minimum": 0, "maximum": 100, "multipleOf": 0.5},
    {"type": "boolean"},
    {"enum": ["low", "medium", "high"]},
    {"anyOf": [{"type": "null"}, {"type": "string", "maxLength": 16}]},
]


def random_object(rng: random.Random, depth: int) -> dict[str, Any]:
    def value() -> dict[str, Any]:
        kind = rng.random()
        if kind < 0.15 and depth:
            return random_object(rng, depth - 1)
        leaf = rng.choice(LEAVES)
        return {"type": "array", "items": leaf, "maxItems": 3} if kind > 0.8 else leaf

    keys = rng.sample(KEYS, rng.randint(2, 4))
    properties = {key: value() for key in keys}
    return {
        "type": "object",
        "properties": properties,
        "required": keys[:-1],
        "additionalProperties": False,
    }


@click.command(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--replies", default=200, show_default=True)
def main(model: str, replies: int) -> None:
    rng, pairs, total = random.Random(0), [], 0
    with citric_rs.load(model) as llm:

        def timed(prompt: Any, **params: Any) -> tuple[citric_rs.Completion, float]:
            """Compiling the schema counts, and reading the prompt does not."""
            began = time.perf_counter()
            reply = llm.generate(prompt, **params)
            return reply, time.perf_counter() - began - reply.stats.prefill_seconds

        llm.generate("Warm up", regex="[a-z]{40}")
        for seed in range(replies):
            schema = random_object(rng, 1)
            ask = f"Describe {rng.choice(TOPICS)} as JSON, with {', '.join(schema['properties'])}."
            prompt = [{"role": "user", "content": ask}]
            reply, bound = timed(prompt, json_schema=schema, seed=seed, max_tokens=1024)
            jsonschema.validate(
                json.loads(reply.text), schema, format_checker=jsonschema.FormatChecker()
            )
            _, free = timed(prompt, seed=seed, max_tokens=len(reply.token_ids), ignore_eos=True)
            pairs.append((bound, free))
            total += len(reply.token_ids)
    bound, free = map(sum, zip(*pairs, strict=True))
    ratio = median(free / bound for bound, free in pairs)
    tables.show(
        ["Valid replies", "Constrained, tok/s", "Free, tok/s", "Median ratio"],
        [[f"{len(pairs)} of {replies}", round(total / bound), round(total / free), ratio]],
    )


if __name__ == "__main__":
    main()
