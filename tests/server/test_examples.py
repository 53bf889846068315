"""Each file of `examples/` runs."""

import json
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def run(name, argument, typed=None):
    return subprocess.check_output(
        [sys.executable, EXAMPLES / name, argument], input=typed, text=True
    )


def test_streaming_chat(smollm_135m):
    assert "Paris" in run("streaming_chat.py", smollm_135m, "What is the capital of France?\n")


def test_extraction(smollm_135m):
    records = [json.loads(line) for line in run("extract_json.py", smollm_135m).splitlines()]
    assert [record.keys() for record in records] == [{"name", "age", "city"}] * 2


def test_the_openai_client(serve, saying):
    assert run("openai_client.py", f"{serve(saying(['x', 'y', '</s>'])).url}/v1").startswith("xy\n")
