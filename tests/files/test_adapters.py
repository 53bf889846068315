"""LoRA adapters, against PEFT's own merge."""

import copy
import subprocess
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import citric_rs
import mock_hub
import scripted
import tiny_models
from citric_rs import ModelError, quantize
from citric_rs.evaluate.scorers import open_scorer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = tiny_models.tokens(20)
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


def train(oracle, folder, *, base=None, seed=0, **settings):
    """Saves an adapter with random weights, and returns PEFT's model."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(copy.deepcopy(oracle), config).eval()
    generator = torch.Generator().manual_seed(seed)
    for tensor in (it.data for it in model.parameters() if it.requires_grad):
        tensor += torch.randn(tensor.shape, generator=generator) * 0.05
    model.save_pretrained(folder)
    scripted.edit(folder / CONFIG, base_model_name_or_path=base and str(base))
    return model


def error(model, expected, **options):
    with citric_rs.load(model, weights="f32", **options) as llm:
        return tiny_models.relative_error(llm.logits(IDS), tiny_models.oracle_logits(expected, IDS))


@pytest.fixture
def llama(tmp_path):
    """The folders of a model and of an adapter for it."""
    tiny = tiny_models.shared_build("llama")
    base, adapter = tiny.save(tmp_path / "base"), tmp_path / "adapter"
    train(tiny.oracle, adapter, base=base, target_modules=["q_proj", "v_proj"])
    return base, adapter


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"use_dora": True}),
        ("llama", {"use_rslora": True, "layers_to_transform": 1, "target_modules": ["up_proj"]}),
        ("llama", {"rank_pattern": {"v_proj": 1}, "alpha_pattern": {"1.mlp.up_proj": 20}}),
        ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
        ("qwen2", {"bias": "all"}),
        ("phi3", {"use_dora": True}),
        ("gemma3-multimodal", {}),
        ("qwen3.5", {}),
    ],
)
def test_logits_are_those_of_pefts_merged_model(tmp_path, family, settings):
    tiny = tiny_models.shared_build(family)
    merged = train(tiny.oracle, tmp_path / "adapter", **settings).merge_and_unload()
    base = tiny.save(tmp_path / "base")
    assert error(base, merged, adapter=tmp_path / "adapter") < 1e-4
    assert error(base, merged) > 1e-2


@pytest.mark.parametrize(
    ("is_tied", "settings"),
    [
        (False, {"target_modules": ["embed_tokens", "lm_head"]}),
        (True, {"target_modules": ["embed_tokens"]}),
        (True, {"target_modules": ["lm_head"]}),
        (True, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        (True, {"modules_to_save": ["embed_tokens"]}),
        (True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ],
)
def test_the_table_and_the_head_change_as_they_did_in_training(tmp_path, is_tied, settings):
    tiny = tiny_models.build("llama", tie_word_embeddings=is_tied)
    trained = train(tiny.oracle, tmp_path / "adapter", **settings)
    assert error(tiny.save(tmp_path / "base"), trained, adapter=tmp_path / "adapter") < 1e-4


def test_an_adapter_finds_its_base_and_is_merged_again_only_when_it_changes(
    llama, tmp_path, monkeypatch
):
    monkeypatch.setenv("CITRIC_CACHE", str(cache := tmp_path / "cache"))
    (base, adapter), oracle = llama, tiny_models.shared_build("llama").oracle
    for seed in (1, 2):
        trained = train(oracle, adapter, base=base, seed=seed)
        assert error(adapter, trained) < 1e-4
        (merged,) = cache.glob("lora-*.safetensors")
        written = merged.stat().st_mtime_ns
        assert error(adapter / WEIGHTS, trained) < 1e-4
        assert merged.stat().st_mtime_ns == written
    merged.write_bytes(b"damaged")
    assert error(adapter, trained) < 1e-4


def test_an_adapter_in_bfloat16_is_packed_like_any_model(llama):
    base, adapter = llama
    save_file({k: v.bfloat16() for k, v in load_file(adapter / WEIGHTS).items()}, adapter / WEIGHTS)
    oracle = copy.deepcopy(tiny_models.shared_build("llama").oracle)
    expected = tiny_models.oracle_logits(peft.PeftModel.from_pretrained(oracle, adapter), IDS)
    errors = []
    for model in (adapter, base):
        with citric_rs.load(model, weights="q8") as llm:
            errors.append(tiny_models.relative_error(llm.logits(IDS), expected))
    assert errors[0] < 0.1 < errors[1]


def test_the_flag_and_an_adapters_own_template(tmp_path, citric):
    base = scripted.write(tmp_path / "base", ["a"])
    adapter = scripted.write(tmp_path / "adapter", ["b"], template="{{ 'lime' }}")
    head = load_file(adapter / "model.safetensors")["lm_head.weight"]
    (adapter / "model.safetensors").unlink()
    save_file({"base_model.model.lm_head.weight": head}, adapter / WEIGHTS)
    (adapter / CONFIG).write_text('{"peft_type": "LORA", "modules_to_save": ["lm_head"]}')
    assert citric("-m", base, "--adapter", adapter, "-n", 3, "-t", 0, "x").stdout.strip() == "bbb"
    with citric_rs.load(base, adapter=adapter) as llm:
        assert llm.chat_template == "{{ 'lime' }}"
    with pytest.raises(ModelError, match="does not name its base model"):
        citric_rs.load(adapter)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hidden_size": 48}, r"lora_A.weight is \(4, 96\), not \(4, 48\)"),
        ({"num_hidden_layers": 1}, r"has no tensor layers\.1\."),
        ({"num_hidden_layers": 5}, r"nothing for model\.layers\.\d"),
    ],
)
def test_an_adapter_for_another_model_is_refused(llama, tmp_path, change, cause):
    other = tiny_models.build("llama", **change).save(tmp_path / "other")
    with pytest.raises(ModelError, match=f"is for another model than .*{cause}.*load it over"):
        citric_rs.load(other, adapter=llama[1])


def test_hub_names_tell_models_of_one_shape_apart(llama, monkeypatch):
    base, adapter = llama
    paths = {"own/Tiny": base, "own/Tiny-Instruct": base, adapter: adapter}
    monkeypatch.setattr("citric_rs.sources.hub.resolve", lambda name, _=None: paths[name])
    scripted.edit(adapter / CONFIG, base_model_name_or_path="unsloth/tiny-bnb-4bit")
    citric_rs.load("own/Tiny", adapter=adapter, weights="f32").close()
    with pytest.raises(ModelError, match="unsloth/tiny-bnb-4bit, not own/Tiny-Instruct"):
        citric_rs.load("own/Tiny-Instruct", adapter=adapter)


@pytest.mark.parametrize(
    "setting",
    [
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"init_lora_weights": "pissa_niter_4"},
        {"layer_replication": [[0, 2]]},
        {"lora_bias": True},
        {"alora_invocation_tokens": [5]},
        {"target_parameters": ["experts.down_proj"]},
        {"trainable_token_indices": [1]},
        {"a_key_of_the_future": 1},
        {"lora_alpha": "8"},
        {"alpha_pattern": {"(": 1}},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(llama, setting):
    scripted.edit(llama[1] / CONFIG, **setting)
    with pytest.raises(ModelError, match=f"{CONFIG} has {next(iter(setting))}="):
        citric_rs.load(llama[1])


def test_bad_tensors_are_refused(llama):
    file = llama[1] / WEIGHTS
    good = load_file(file)
    name = next(name for name in good if "lora_B" in name)
    for tensors, cause in [
        (good | {name: good[name] * torch.nan}, "NaN or infinite"),
        ({key: it for key, it in good.items() if key != name}, "has lora_A for"),
        (good | {"prompt_embeddings": torch.ones(2, 2)}, "prompt_embeddings, which is not LoRA's"),
        ({"base_model.model.lm_head.weight": torch.ones(300, 96)}, "vocabulary of 300 tokens"),
        ({}, "no tensor for a text model"),
    ]:
        save_file(tensors, file)
        with pytest.raises(ModelError, match=cause):
            citric_rs.load(llama[1])
    file.rename(file.with_suffix(".bin"))
    with pytest.raises(ModelError, match="safe_serialization=True"):
        citric_rs.load(llama[1])


def test_what_is_no_adapter_or_no_base_is_refused(llama, tmp_path):
    base, adapter = llama
    for model, given, cause in [
        (base, base, "is not a PEFT adapter"),
        (base, tmp_path / "none", "the adapter cannot be had"),
        (adapter, adapter, "only one adapter"),
        (scripted.write_gguf(tmp_path / "gguf", ["a"]), adapter, "float base model"),
    ]:
        with pytest.raises(ModelError, match=cause):
            citric_rs.load(model, adapter=given)


def test_an_adapter_and_its_base_come_from_the_hub(llama, tmp_path):
    scripted.edit(llama[1] / CONFIG, base_model_name_or_path="own/base")
    repos = {f"own/{it.name}": {f.name: f.read_bytes() for f in it.iterdir()} for it in llama}
    script = (
        "from citric_rs import load\n"
        "for llm in load('own/adapter'), load('own/base', adapter='own/adapter'), load('own/base'):"
        " print(llm.score([5, 6]))"
    )
    with mock_hub.serving(repos) as server:
        env = mock_hub.environment(server, tmp_path)
        printed = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    alone, named, base = printed.splitlines()
    assert alone == named != base


def test_eval_scores_the_merged_model_and_convert_refuses_it(llama, tmp_path):
    base, adapter = llama
    with open_scorer(base, adapter=adapter) as scorer:
        assert scorer.source.adapter == adapter
    with pytest.raises(ModelError, match="is an adapter"):
        quantize.convert(adapter, tmp_path / "converted", weights="q4")
