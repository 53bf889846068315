"""Replies that must fit a schema or a pattern."""

import datetime
import json
import re
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest

import citric_rs
from citric_rs import RequestError

ASK = [{"role": "user", "content": "Describe a city as JSON."}]
CITY = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "population": {"type": "integer", "minimum": 0, "maximum": 10**8},
        "sights": {"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 2},
    },
    "required": ["name", "population", "sights"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def sketched(smollm_135m):
    with citric_rs.load(smollm_135m, head="sketch") as llm:
        yield llm


def test_replies_validate_and_do_not_depend_on_drafts_batches_or_logprobs(sketched):
    for seed in range(3):
        options = {"json_schema": CITY, "seed": seed}
        reply = sketched.generate(ASK, speculate=0, **options)
        jsonschema.validate(json.loads(reply.text), CITY)
        assert reply.finish_reason == "stop"
        others = [
            sketched.generate(ASK, speculate=6, **options),
            sketched.batch(["Hello", ASK, "A city:"], **options)[1],
            scored := sketched.generate(ASK, logprobs=0, **options),
        ]
        assert all(other.token_ids == reply.token_ids for other in others)
        assert len(scored.logprobs) == len(reply.token_ids)


def test_a_pydantic_model_serves_as_a_schema(smollm):
    class Verdict(pydantic.BaseModel, extra="forbid"):
        mood: Literal["good", "bad"]
        sure: bool

    assert Verdict.model_validate_json(smollm.generate(ASK, json_schema=Verdict).text)


@pytest.mark.parametrize(
    ("kind", "start", "wanted"),
    [
        (datetime.date, "^2023-02-2[89]", "2023-02-28"),
        (datetime.date, "^(1900|2000)-02-29", "2000-02-29"),
        (datetime.date, "^000[01]-12-31", "0001-12-31"),
        (datetime.datetime, "^2024-02-29T23:59:(59|60)Z", "2024-02-29T23:59:59Z"),
    ],
)
def test_dates_are_in_the_calendar(smollm, kind, start, wanted):
    date = pydantic.TypeAdapter(kind).json_schema()
    schema = {"$defs": {"const": date}, "allOf": [{"$ref": "#/$defs/const"}, {"pattern": start}]}
    for reply in smollm.batch([ASK] * 12, json_schema=schema, temperature=50, top_k=0):
        assert json.loads(reply.text) == wanted


@pytest.mark.parametrize(
    "pattern", ["[A-Z][a-z]{3,9}", " ?[a-z]*[qxz][a-z]*", "[а-я]{4}", r"\d{5}"]
)
def test_the_sketch_never_hides_the_best_allowed_token(pattern, sketched):
    """After this prompt, the best tokens are none that the patterns allow."""
    prompt = sketched.tokenize("f(x) = (x + 1")
    reply = sketched.generate(prompt, regex=pattern, temperature=0, max_tokens=6)
    exact = sketched.generate(prompt, regex=pattern, temperature=0, max_tokens=6, logprobs=0)
    assert reply.token_ids == exact.token_ids
    assert reply.finish_reason == "length" or re.fullmatch(pattern, reply.text)


def test_the_choice_is_the_models_best_among_the_allowed(sketched):
    prompt = sketched.tokenize("The capital of France is")
    allowed = [
        id_
        for id_ in range(sketched.info.vocab_size)
        if re.fullmatch(rb"[a-z]+", sketched.tokenizer.spell(id_))
    ]
    best = allowed[np.argmax(sketched.logits(prompt)[-1, allowed])]
    assert sketched.generate(prompt, regex="[a-z]+", temperature=0, max_tokens=1).token_ids == [
        best
    ]


def test_forced_text_takes_no_steps_of_its_own(smollm):
    text = "The committee has considered the matter at length and its answer is " * 4
    reply = smollm.generate("Well?", regex=f"{text}(yes|no)", speculate=0)
    assert re.fullmatch(f"{text}(yes|no)", reply.text)
    assert reply.stats.steps <= 4 and reply.stats.generated_tokens > 48
    cut = smollm.generate("Well?", regex=text, max_tokens=5)
    assert (cut.finish_reason, len(cut.token_ids)) == ("length", 5)


def test_a_model_that_wants_only_white_space_still_closes_its_value(saying):
    llm = saying(["▁"])
    closing = {llm.tokenize("}", False)[-1]: 5.0}
    reply = llm.generate("a", json_schema={"type": "object"}, temperature=0, logit_bias=closing)
    assert (reply.text, reply.finish_reason) == ("{}", "stop")


def test_the_text_is_exactly_what_the_pattern_matched(saying):
    llm = saying(["▁lime", "</s>"])
    assert llm.generate(ASK, regex=" lime é?", temperature=0, ignore_eos=True).text == " lime é"
    assert llm.generate(ASK, regex="<s>x").text == "<s>x"


@pytest.mark.parametrize(
    ("params", "named"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"not": {"type": "null"}, "x-guidance": {"lenient": True}}}, "not"),
        ({"json_schema": {"propertyNames": {"maxLength": 3}}}, "propertyNames"),
        ({"json_schema": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"json_schema": {"const": {1, 2}}}, "JSON values"),
        ({"json_schema": "{}"}, "dict or a Pydantic model"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "a", "json_schema": {}}, "only one"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(params, named, smollm):
    with pytest.raises(RequestError, match=named):
        smollm.generate(ASK, **params)


def test_the_command_takes_a_schema_from_a_file(citric, smollm_135m, tmp_path):
    (tmp_path / "city.json").write_text(json.dumps(CITY), "utf-16")
    result = citric(
        "-m", smollm_135m, "-t", 0, "--json-schema", tmp_path / "city.json", "Describe a city."
    )
    jsonschema.validate(json.loads(result.stdout), CITY)
