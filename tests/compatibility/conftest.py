"""The models that the programs in this folder run."""

import pytest
import torch

import scripted
import tiny_gguf
import tiny_models
import tiny_qtea


@pytest.fixture(scope="session")
def xyz(tmp_path_factory):
    """Answers `xyz` to anything."""
    return scripted.write(tmp_path_factory.mktemp("models") / "xyz", ["x", "y", "z", "</s>"])


@pytest.fixture(scope="session")
def caller(tmp_path_factory):
    """Thinks, and calls `f(a=1)`."""
    call = '{"name": "f", "arguments": {"a": 1}}'
    reply = ["<think>", "hm", "</think>", "<tool_call>", call, "</tool_call>", "</s>"]
    template = "{# <tool_call> #}{{ mood }}" + scripted.TEMPLATE
    return scripted.write(tmp_path_factory.mktemp("caller"), reply, template=template)


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A model of random floats, as a folder and as GGUF; a QTEA file for it; and a text."""
    folder = tmp_path_factory.mktemp("files")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
    sizes |= {"vocab_size": len(scripted.TOKENS), "num_hidden_layers": 1}
    tiny = tiny_models.build("llama", torch_dtype="float32", **sizes)
    scripted.backend().save(str(tiny.save(folder / "float") / "tokenizer.json"))
    projections = tiny_models.projections(tiny.oracle).items()
    layers = {name: tiny_qtea.layer_of(it.weight.data)[1] for name, it in projections}
    torch.save({"layers": layers}, folder / "qtea.pt")

    gguf = tiny_gguf.from_tiny(tiny, "llama")
    letters = [chr(code) for code in range(33, 33 + len(scripted.TOKENS) - 1)]
    gguf.keys |= {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "unheard-of",
        "tokenizer.ggml.tokens": [*letters, "12"],
        "tokenizer.ggml.merges": ["1 2"],
        "tokenizer.ggml.eos_token_id": 2,
    }
    gguf.save(folder / "model.gguf")
    (folder / "text.txt").write_text("a ripe lime, and more\n" * 100)
    return folder
