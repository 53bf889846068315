"""Fuzzes the server with bodies, schemas and patterns, without a socket.

A finding is any status but 200 or 400, a reply that breaks its schema, or one that drafts change.
To see the request that a kept input stands for, run that file with FUZZ_SHOW=1.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

import atheris
import httpx
import jsonschema
import referencing

import scripted

with atheris.instrument_imports(include=["citric_rs"]):
    import citric_rs
    from citric_rs import server
    from citric_rs.chat import prompt  # noqa: F401
    from citric_rs.text import constraint_limits, schemas  # noqa: F401
    from request_shapes import Shapes

TEMPLATE = "{# <tool_call> #}{{ tools | tojson }}" + scripted.TEMPLATE
ASK = {"messages": [{"role": "user", "content": "a"}]}
# So hot that the model wanders all over a grammar.
WANDER = {"prompt": "a", "max_tokens": 48, "temperature": 50, "seed": 1}

model = scripted.write(Path("model"), ["a", "b"], template=TEMPLATE, context=1024)
llm = citric_rs.load(model, threads=1)
app = server.create_app(llm, server.Settings("fuzzed"))
client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
loop = asyncio.new_event_loop()


def post(body, path=None):
    path = path or ("/v1/completions" if "prompt" in body else "/v1/chat/completions")
    content = json.dumps(body)
    if "FUZZ_SHOW" in os.environ:
        print(len(content), content[:1000], "...", content[-500:], flush=True)
    response = loop.run_until_complete(client.post(path, content=content))
    assert response.status_code in (200, 400, 413), response.text
    return response


def constrained(constraint):
    """The text, if the reply is complete."""
    plain, drafted = (post(WANDER | constraint | {"speculate": it}).json() for it in (0, 4))
    assert plain.get("choices") == drafted.get("choices"), (plain, drafted)
    choice = plain.get("choices", [{}])[0]
    return choice["text"] if choice.get("finish_reason") == "stop" else None


def check_schema(schema):
    text = constrained(
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    )
    # The validator has another dialect of patterns, and rounds multiples otherwise.
    source = json.dumps(schema)
    if text is None or len(source) > 2000 or any(it in source for it in ("pattern", "multipleOf")):
        return
    value = json.loads(text)
    try:
        jsonschema.Draft202012Validator.check_schema(schema)
        # With a registry of its own, it fetches nothing.
        validator = jsonschema.Draft202012Validator(schema, registry=referencing.Registry())
        error = next(validator.iter_errors(value), None)
    except Exception:  # What the validator cannot read, it cannot judge.
        return
    assert error is None, error


def test(data):
    shapes = Shapes(data)
    match shapes.pick(["pattern", "schema", "body", "route"]):
        case "pattern":
            constrained({"regex": shapes.pattern()})
        case "schema":
            check_schema(shapes.schema())
        case "body":
            body = shapes.pick([ASK, {"prompt": "a"}]) | {"max_tokens": 4}
            for fields in shapes.several(shapes.field):
                body |= fields
            post(body)
        case "route":
            path, body = shapes.routed_body()
            llm.chat_template = shapes.pick([TEMPLATE, scripted.TEMPLATE])
            post(body, path)
            llm.chat_template = TEMPLATE


if __name__ == "__main__":
    atheris.Setup(sys.argv, test)
    atheris.Fuzz()
