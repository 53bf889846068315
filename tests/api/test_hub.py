"""Names to files, against a mock of the hub on loopback.

The hub client reads its variables once, so each look-up runs in a process of its own.
"""

import json
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest

import mock_hub
from citric_rs import ModelError
from citric_rs.sources import gguf_names, hub

INDEX = json.dumps({"weight_map": {"a": "m-1.safetensors", "b": "m-2.safetensors"}})
LISTINGS = {
    "model.safetensors.index.json": INDEX,
    "citric.json": '{"crc32": {"shared.safetensors": 0}}',
}
MODEL = ["config.json", "model.safetensors"]
REPOS = {
    "own/plain": [*MODEL, "tokenizer.json", "tokenizer.model", "model.bin", "onnx/m.onnx"],
    "own/split": ["model.safetensors.index.json", *(f"m-{n}.safetensors" for n in range(1, 4))],
    "own/quants": ["f16.gguf", "q/m-00001-of-00002.gguf", "q/m-00002-of-00002.gguf"],
    "own/types": ["m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "m.q8_0.gguf", "mmproj-Q8_0.gguf"],
    "own/single": ["README.md", "config.json", "m-i2_s.gguf", "mmproj-f16.gguf"],
    "own/twins": ["a-Q4_K_M.gguf", "b-Q4_K_M.gguf"],
    "own/packed": ["citric.json", "config.json", "shared.safetensors", "other.safetensors"],
    "own/gated": ["config.json", "model.safetensors"],
    hub.ALIASES["gemma3t"][0]: ["model-ternary.safetensors", "model-trit5.safetensors"],
    "own/older": ["tokenizer.model", "additional_chat_templates/tool_use.jinja", *MODEL],
    "own/mamba": [*MODEL, "mamba.gguf"],
    "own/awq": MODEL,
    "own/lora": ["adapter_config.json", "adapter_model.safetensors", "optimizer.pt"],
    "own/old-lora": ["adapter_config.json", "adapter_model.bin"],
    "own/embedder": [*MODEL, "modules.json", "1_Pooling/config.json"],
}
LLAMA = {"model_type": "llama", "quantization_config": {"quant_method": "awq"}}
GGUF_START = struct.pack(
    "<4sIQQQ20sIQ5s", b"GGUF", 3, 1, 1, 20, b"general.architecture", 8, 5, b"mamba"
)
CONTENTS = {
    ("own/mamba", "config.json"): '{"model_type": "mamba"}',
    ("own/mamba", "mamba.gguf"): GGUF_START.decode() + "weights" * 1000,
    ("own/awq", "config.json"): json.dumps(LLAMA),
    ("own/lora", "adapter_config.json"): '{"base_model_name_or_path": "own/plain"}',
}


@pytest.fixture
def server():
    def content(repo, name):
        return CONTENTS.get((repo, name), LISTINGS.get(name, name)).encode()

    repos = {repo: {name: content(repo, name) for name in names} for repo, names in REPOS.items()}
    with mock_hub.serving(repos) as server:
        yield server


@pytest.fixture
def no_network():
    """Variables that point the client at a port of ours where nothing listens."""
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}"}


@pytest.fixture
def env(server, tmp_path):
    return mock_hub.environment(server, tmp_path)


@pytest.fixture
def resolve(env):
    script = (
        "import sys; from citric_rs import ModelError; from citric_rs.sources import hub\n"
        "try: print(hub.resolve(*sys.argv[1:]))\n"
        "except ModelError as error: sys.exit(f'ModelError: {error}')"
    )

    def run(*arguments, **variables):
        command = [sys.executable, "-c", script, *arguments]
        result = subprocess.run(command, env=env | variables, capture_output=True, text=True)
        if result.stderr.startswith("ModelError"):
            raise ModelError(result.stderr)
        assert result.stderr == ""  # No progress bars off a terminal.
        return Path(result.stdout.strip())

    return run


def files(folder):
    return sorted(file.name for file in folder.iterdir())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("own/plain", ["config.json", "model.safetensors", "tokenizer.json"]),
        ("own/split", ["m-1.safetensors", "m-2.safetensors", "model.safetensors.index.json"]),
        ("own/packed", ["citric.json", "config.json", "shared.safetensors"]),
        ("gemma3t", ["model-trit5.safetensors"]),
        ("own/lora", ["adapter_config.json", "adapter_model.safetensors"]),
        ("own/embedder", ["1_Pooling", "config.json", "model.safetensors", "modules.json"]),
    ],
)
def test_only_the_needed_files_are_downloaded(resolve, name, expected):
    assert files(resolve(name)) == expected


def test_an_older_vocabulary_and_the_template_for_tools_are_downloaded(resolve):
    folder = resolve("own/older")
    assert all((folder / name).is_file() for name in REPOS["own/older"])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("own/mamba", "own/mamba: .*`mamba`"),
        ("own/mamba:mamba.gguf", "own/mamba: .*`mamba`"),
        ("own/awq", "own/awq: .*`awq`"),
        ("own/old-lora", "has no file adapter_model.safetensors"),
    ],
)
def test_a_model_that_cannot_run_is_refused_before_its_weights(resolve, name, cause, tmp_path):
    with pytest.raises(ModelError, match=cause):
        resolve(name)
    assert not [file for file in tmp_path.rglob("*") if file.suffix in (".safetensors", ".gguf")]


def test_info_says_that_it_downloads(env):
    def stderr():
        command = [sys.executable, "-m", "citric_rs", "info", "own/plain"]
        return subprocess.run(command, env=env, capture_output=True, text=True).stderr

    assert stderr().startswith("info needs the files of own/plain, so it downloads")
    assert "downloads" not in stderr()


def test_all_files_come_from_the_first_ones_commit(resolve, server):
    resolve("own/plain")
    revisions = [path.split("/")[4] for path in server.requests if "/resolve/" in path]
    assert revisions[0] == "main" and set(revisions[2:]) == {mock_hub.COMMIT}


def test_any_part_of_a_split_gguf_brings_all(resolve):
    first = resolve("own/quants:q/m-00002-of-00002.gguf")
    assert first.read_text() == "q/m-00001-of-00002.gguf"
    assert files(first.parent) == ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"]
    assert files(first.parents[1]) == ["q"]


def test_a_gguf_file_is_found_by_its_type(resolve, server):
    file = resolve("own/types:Q8_0")
    assert files(file.parent) == [file.name] == ["m.q8_0.gguf"]
    server.requests.clear()
    assert resolve("hf.co/own/types:q8_0") == file and server.requests == []


def test_a_repository_of_gguf_files_gives_its_only_one_or_its_q4_k_m(resolve):
    assert resolve("own/single").name == "m-i2_s.gguf"
    assert resolve("own/types").name == "m-Q4_K_M.gguf"


def test_offline_a_cached_type_is_found_but_stands_for_no_other(resolve):
    file = resolve("own/types:m.q8_0.gguf")
    assert resolve("own/types:Q8_0", HF_HUB_OFFLINE="1") == file
    with pytest.raises(ModelError, match="not in the cache"):
        resolve("own/types", HF_HUB_OFFLINE="1")


@pytest.mark.parametrize(
    ("gguf_type", "expected"),
    [
        ("Q4_K", []),
        ("F16", ["m.f16.gguf"]),
        ("Q4_0", ["m_q4_0.gguf"]),
        ("Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("IQ2_M", ["m-F16-IQ2_M-imatrix.gguf"]),
        ("Q6_K", ["Q6_K/m-00001-of-00002.gguf"]),
    ],
)
def test_a_type_is_a_whole_word_of_a_models_name(gguf_type, expected):
    names = """m-Q4_K_M.gguf m-IQ4_K.gguf m-BF16.gguf m.f16.gguf mmproj-F16.gguf m_q4_0.gguf
        m-Q4_0_4_4.gguf mtp-m-Q4_0.gguf m-UD-Q4_K_XL.gguf m-F16-IQ2_M-imatrix.gguf Q4_K.md
        Q6_K/m-00001-of-00002.gguf Q6_K/m-00002-of-00002.gguf"""
    assert gguf_names.of_type(names.split(), gguf_type) == expected


def test_a_second_start_asks_the_hub_nothing(resolve, server):
    folder = resolve("own/plain")
    server.requests.clear()
    assert resolve("own/plain") == folder
    assert server.requests == []
    assert resolve("own/plain", "main") == folder
    assert server.requests != []


def test_a_deleted_file_is_downloaded_again(resolve):
    (resolve("own/plain") / "tokenizer.json").unlink()
    assert "tokenizer.json" in files(resolve("own/plain"))


def test_a_model_cached_by_another_program_works_without_network(resolve, no_network, tmp_path):
    folder = resolve("own/split")
    elsewhere = {"CITRIC_CACHE": str(tmp_path / "other")}
    assert resolve("own/split", **elsewhere, **no_network) == folder
    assert resolve("own/split", **elsewhere, HF_HUB_OFFLINE="1") == folder
    (folder / "m-2.safetensors").unlink()
    with pytest.raises(ModelError, match=r"not in the cache.*network connection"):
        resolve("own/split", **no_network)


def test_a_gated_model_needs_a_token(resolve):
    with pytest.raises(ModelError, match=r"own/gated is gated.*HF_TOKEN"):
        resolve("own/gated")
    assert files(resolve("own/gated", HF_TOKEN="made-up")) == REPOS["own/gated"]


@pytest.mark.parametrize(
    ("arguments", "variables", "cause"),
    [
        (["own/absent"], {}, "own/absent was not found on the hub"),
        (["own/plain", "v9"], {}, "no revision 'v9'"),
        (["own/plain"], {"HF_HUB_OFFLINE": "1"}, "not in the cache.*HF_HUB_OFFLINE"),
        (["own/quants"], {}, "own/quants:FILE: f16.gguf"),
        (["own/types:q5_0"], {}, "no GGUF file of type Q5_0.*m-Q4_K_M.gguf"),
        (["own/twins:Q4_K_M"], {}, "more than one .* a-Q4_K_M.gguf, b-Q4_K_M.gguf"),
        (["own/plain:model.bin"], {}, "only a .gguf file, or a type"),
        (["own/quants:q8.gguf"], {}, "no file q8.gguf.*f16.gguf"),
    ],
)
def test_a_failure_names_its_cause(resolve, arguments, variables, cause):
    with pytest.raises(ModelError, match=cause):
        resolve(*arguments, **variables)


@pytest.mark.parametrize("name", ["gemma5", "./absent", "/absent/model", "models/m.gguf", "a\0b"])
def test_a_missing_path_is_not_sought_on_the_hub(name):
    with pytest.raises(ModelError, match="no file or folder"):
        hub.resolve(name)


def test_local_paths_win_over_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, folder in [
        ("own/plain", "own/plain"),
        ("gemma", "gemma"),
        ("gemma3t", "models/gemma-3-1b-it-ternary"),
        ("gemma4", "models/gemma-4-E4B-it"),
        ("bitnet", "models/bitnet-large"),
    ]:
        Path(folder).mkdir(parents=True)
        assert hub.resolve(name) == Path(folder)
