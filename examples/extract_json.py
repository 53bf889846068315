"""Texts to validated records: python extract_json.py [MODEL]. Needs pydantic."""

import sys

from pydantic import BaseModel, Field

import citric_rs


class Person(BaseModel, extra="forbid"):
    name: str = Field(max_length=40)
    age: int = Field(ge=0, le=120)
    city: str = Field(max_length=40)


TEXTS = [
    "Marie Curie was 36 and living in Paris when she won her first Nobel Prize.",
    "At 26, Albert Einstein was a patent clerk in Bern.",
]

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"

with citric_rs.load(model) as llm:
    # The schema binds the reply, but the model does not see it, so the prompt says what is wanted.
    prompts = [
        [{"role": "user", "content": f"{text}\n\nGive the name, age and city as JSON."}]
        for text in TEXTS
    ]
    for reply in llm.batch(prompts, json_schema=Person, temperature=0):
        print(Person.model_validate_json(reply.text).model_dump_json())
