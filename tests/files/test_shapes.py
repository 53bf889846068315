"""The published configs, at full size, as files that are all holes."""

import json
import math

import pytest
import torch
import transformers

from citric_rs import _core

# The counts that the makers publish. For Gemma 4, that of the text model.
PARAMETERS = {
    "gemma-3-1b-it": 999_885_952,
    "gemma-4-e4b-it": 7_463_013_376,
    "tinyllama-1.1b-chat": 1_100_048_384,
    "llama-3.2-1b": 1_235_814_400,
    "qwen2.5-0.5b": 494_032_768,
    "qwen3-0.6b": 596_049_920,
    "qwen3-8b": 8_190_735_360,
}


# Their makers' counts were not to be had, so they are held to that of `transformers`.
UNCOUNTED = ["gemma-4-e2b-it", "gemma-4-12b-it", "gemma-4-26b-a4b", "gpt-oss-20b", "lfm2-1.2b"]
UNCOUNTED += ["lfm2.5-8b-a1b", "minicpm5-2b", "ministral-3-3b", "phi-4-mini-instruct"]
UNCOUNTED += ["qwen3-30b-a3b", "qwen3.5-35b-a3b"]


@pytest.mark.parametrize("name", [*PARAMETERS, *UNCOUNTED])
def test_published_configs_ask_for_the_tensors_that_transformers_has(name, shared, tmp_path):
    config = json.loads((shared / "shapes" / f"{name}.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config))
    parsed = transformers.AutoConfig.for_model(**config.get("text_config", config))
    with torch.device("meta"):
        state = transformers.AutoModelForCausalLM.from_config(parsed).state_dict()
    if parsed.tie_word_embeddings:
        del state["lm_head.weight"]
    header, end = {}, 0
    for key, tensor in state.items():
        start, end = end, end + 2 * math.prod(tensor.shape)
        header[key] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    count = sum(tensor.numel() for key, tensor in state.items() if "layer_scalar" not in key)
    assert _core.Checkpoint(tmp_path).summary()["parameters"] == PARAMETERS.get(name, count)
