"""Full-size models, and the memory that they take in a process of their own."""

import json
import math
import os
import shutil
import subprocess
import sys

import pytest

import citric_rs
from citric_rs import ModelError, _core
from citric_rs.bench import shapes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MB = 10**6

MEASURE = """
import json, os, re, sys
import citric_rs
with citric_rs.load(sys.argv[1]) as llm:
    reply = llm.generate(list(range(2, 49000, 1000)), max_tokens=8, ignore_eos=True, seed=0)
    resident, source, in_source = 0, 0, False
    for line in open("/proc/self/smaps"):
        if re.match("[0-9a-f]+-[0-9a-f]+ ", line):
            in_source = line.rstrip().endswith(os.path.realpath(sys.argv[2]))
        elif line.startswith("Rss:"):
            resident += int(line.split()[1]) * 1024
            source += int(line.split()[1]) * 1024 * in_source
    kv = llm.engine.usage()["kv_bytes"]
    tokens = reply.token_ids
    print(json.dumps(dict(llm.info, resident=resident, source=source, kv=kv, tokens=tokens)))
"""


def measure(folder, file, cache):
    command = [sys.executable, "-c", MEASURE, folder, folder / file]
    found = json.loads(
        subprocess.check_output(command, env=os.environ | {"CITRIC_CACHE": str(cache)})
    )
    assert len(found["tokens"]) == 8
    assert found["resident"] <= 1.15 * found["weight_bytes"] + found["kv"] + 200 * MB
    assert found["source"] < 5 * MB
    return found


@pytest.fixture
def scratch(tmp_path):
    """Unlike `tmp_path`, not kept for later runs to look at."""
    yield tmp_path
    shutil.rmtree(tmp_path)


def test_citrics_file_at_full_size_without_a_config(scratch):
    shapes.write(shapes.SHAPES["gemma3-1b-ternary"], scratch)
    with_config = _core.Checkpoint(scratch).summary()
    (scratch / "config.json").unlink()
    assert _core.Checkpoint(scratch).summary() == with_config
    path = scratch / "model-trit5.safetensors"
    with path.open("rb") as file:
        assert path.stat().st_size - 8 - int.from_bytes(file.read(8), "little") == 744_064_984

    found = measure(scratch, path.name, scratch / "cache")
    assert found["parameters"] == 999_885_952
    assert found["context"] == 32768
    assert found["bits_per_weight"] == pytest.approx(1.6, abs=0.01)


def test_a_float_model_when_it_is_packed_and_afterwards(smollm_135m, scratch):
    cold, warm = (measure(smollm_135m, "model.safetensors", scratch) for _ in range(2))
    assert cold["tokens"] == warm["tokens"]


def test_a_model_too_large_for_memory_and_disk_is_refused_at_once(scratch):
    """The file is one great hole, and takes no room."""
    hidden, mlp, layers = 1 << 14, 1 << 17, 300
    config = {"model_type": "llama", "vocab_size": 32, "tie_word_embeddings": True}
    config |= {"hidden_size": hidden, "intermediate_size": mlp}
    config |= {"num_hidden_layers": layers, "num_attention_heads": 128}
    layer = {f"self_attn.{name}_proj": [hidden, hidden] for name in "qkvo"}
    layer |= {"mlp.gate_proj": [mlp, hidden], "mlp.up_proj": [mlp, hidden]}
    layer |= {"mlp.down_proj": [hidden, mlp]}
    layer |= {"input_layernorm": [hidden], "post_attention_layernorm": [hidden]}
    tensors = {f"layers.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    header, end = {}, 0
    for name, shape in (tensors | {"embed_tokens": [32, hidden], "norm": [hidden]}).items():
        start, end = end, end + 2 * math.prod(shape)
        entry = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
        header[f"model.{name}.weight"] = entry
    text = json.dumps(header).encode()
    (scratch / "config.json").write_text(json.dumps(config))
    with (scratch / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)

    assert _core.Checkpoint(scratch).summary()["memory_bytes"] > 400_000 * MB
    with pytest.raises(ModelError, match="of memory, but only"):
        citric_rs.load(scratch, storage="memory")
    if shutil.disk_usage(os.environ["CITRIC_CACHE"]).free < 400_000 * MB:
        with pytest.raises(ModelError, match=r"in the cache folder .* but only"):
            citric_rs.load(scratch)
