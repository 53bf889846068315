"""A chat with a recurrent model, in Qwen3.5's template, which drops the earlier thinking."""

import json

import citric_rs
import scripted
import tiny_models


def test_the_second_turn_computes_under_a_tenth_of_its_prompt(shared, tmp_path):
    template = (shared / "data" / "chat-templates" / "more" / "qwen3_5.jinja").read_text()
    markers = ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]
    folder = scripted.write(tmp_path, markers, template=template, control=markers[:2])
    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    tiny_models.build("qwen3.5", vocab_size=size, max_position_embeddings=4096).save(folder)

    chat = [{"role": "user", "content": "We picked lemons. " * 112}]
    params = {"max_tokens": 40, "seed": 0, "ignore_eos": True}
    with citric_rs.load(folder) as llm:
        first = llm.generate(chat, **params)
        chat.append({"role": "assistant", "content": "Yes.", "reasoning": first.reasoning})
        chat.append({"role": "user", "content": "How many?"})
        warm = llm.generate(chat, **params)
        llm.engine.clear_cache()
        cold = llm.generate(chat, **params)
        assert llm.detokenize(llm.prompt_ids(chat), False).count("<think>") == 1
    assert first.reasoning and first.stats.prompt_tokens > 2000
    assert warm.stats.cached_tokens > 0.9 * warm.stats.prompt_tokens
    assert (cold.stats.cached_tokens, cold.token_ids) == (0, warm.token_ids)
