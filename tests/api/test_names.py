"""The public names. Programs depend on them, so this file may only grow."""

import dataclasses
import inspect

import pytest

import citric_rs
from citric_rs import quantize
from citric_rs.cli import main
from citric_rs.params import Params

NAMES = {
    "package": """load LLM Chunk Completion Info Logprob Stats ToolCall CitricError ModelError
        RequestError ContextOverflowError __version__""",
    "load": """model weights head kv kv_budget prefix_cache threads context revision chat_template
        pre_tokenizer sketch_candidates checkpoint adapter""",
    "LLM": """generate stream astream batch logits score tokenize detokenize prompt_ids close
        classify embed embedding_ids""",
    "parameters": """max_tokens temperature top_k top_p min_p repetition_penalty presence_penalty
        frequency_penalty logit_bias seed stop ignore_eos logprobs speculate json_schema regex tools
        tool_choice parallel_tool_calls template_args""",
    "Completion": "text token_ids finish_reason logprobs tool_calls reasoning stats",
    "Chunk": "text token_ids finish_reason logprobs tool_calls reasoning stats",
    "Logprob": "token_id logprob top",
    "ToolCall": "id name arguments",
    "Stats": """prompt_tokens cached_tokens generated_tokens steps drafted_tokens accepted_tokens
        prefill_seconds decode_seconds""",
    "Info": """architecture vocab_size context isa threads head head_reason kv kv_budget
        bits_per_weight bytes_per_token weight_bytes parameters matrix_weights hidden_size""",
    "convert": "model output weights bits calibration windows window_tokens revision threads",
    "commands": "run batch serve convert eval info check bench ids",
}


def present(owner):
    match owner:
        case "package":
            return citric_rs.__all__
        case "load" | "convert":
            return inspect.signature(
                citric_rs.load if owner == "load" else quantize.convert
            ).parameters
        case "LLM":
            return dir(citric_rs.LLM)
        case "commands":
            return main.list_commands(None)
    record = Params if owner == "parameters" else getattr(citric_rs, owner)
    return [field.name for field in dataclasses.fields(record)]


@pytest.mark.parametrize("owner", NAMES)
def test_no_public_name_is_taken_away(owner):
    assert set(NAMES[owner].split()) <= set(present(owner))
