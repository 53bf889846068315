"""`citric eval`, against `transformers` and lm-eval's own back end."""

import gzip
import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import lm_eval
import numpy as np
import pyarrow.parquet
import pytest
import torch
import transformers
from lm_eval.api.registry import get_model

import citric_rs
import scripted
import tiny_models
from citric_rs import RequestError
from citric_rs.evaluate import SEVEN_TASKS, data, harness, tasks
from citric_rs.evaluate.scorers import open_scorer


@pytest.fixture
def evaluate(citric, tmp_path):
    def run(*flags):
        citric("eval", *flags, "--output", tmp_path / "results.json")
        return json.loads((tmp_path / "results.json").read_text())

    return run


@pytest.mark.parametrize("family", [*tiny_models.FLOAT_FAMILIES, "citric"])
def test_the_dense_reference_agrees_with_transformers(family, tmp_path):
    model, windows = (
        tiny_models.shared_build(family),
        [tiny_models.tokens(70), tiny_models.tokens(33), [5]],
    )
    with open_scorer(model.save(tmp_path), backend="dequant") as scorer:
        for window, logits in zip(windows, scorer.logits(windows), strict=True):
            assert (
                tiny_models.relative_error(logits, tiny_models.oracle_logits(model.oracle, window))
                < 1e-4
            )


def test_float_perplexity_is_that_of_transformers(evaluate, smollm_135m, shared):
    flags = "--ppl", "wikitext2", "--tasks", "", "--windows", 2, "--window-tokens", 384
    results = evaluate("--model", smollm_135m, "--data-dir", shared / "data", *flags)
    text = data.corpus("wikitext2", shared / "data").text[:9000]
    ids = torch.tensor(
        transformers.AutoTokenizer.from_pretrained(smollm_135m).encode(text)[:768]
    ).reshape(2, -1)
    with torch.no_grad():
        loss = transformers.AutoModelForCausalLM.from_pretrained(smollm_135m, dtype="float32")(
            ids, labels=ids
        ).loss
    assert results["backend"] == "dequant" and results["tasks"] == {}
    assert results["perplexity"]["wikitext2"]["perplexity"] == pytest.approx(
        loss.exp().item(), rel=1e-4
    )


def test_both_back_ends_measure_the_same_weights_against_another_model(evaluate, base, prose):
    def measure(*flags):
        results = evaluate(
            base, "--ppl", prose, "--tasks", "", "--window-tokens", 200, "--windows", 3, *flags
        )
        return results["perplexity"][str(prose)]

    itself = measure("--against", base)
    assert (itself["kl"], itself["top_agreement"]) == (0, 1)
    assert itself["perplexity"] == pytest.approx(measure()["perplexity"], rel=1e-5)
    packed, dense = (
        measure("--weights", "q4", "--against", base, "--backend", it) for it in ("lut", "dequant")
    )
    assert packed["against_perplexity"] == pytest.approx(itself["perplexity"])
    assert packed["kl"] > 1e-3 and packed["top_agreement"] < 1
    assert packed["kl"] != dense["kl"] == pytest.approx(packed["kl"], rel=0.1)
    assert packed["perplexity"] == pytest.approx(measure("--weights", "q4")["perplexity"], rel=1e-5)


def test_the_dense_back_end_packs_as_a_load_does_without_an_engine(base, tmp_path, monkeypatch):
    def packed(cache):
        (file,) = (tmp_path / cache).glob("*.safetensors")
        return file.name, file.read_bytes()

    monkeypatch.setenv("CITRIC_CACHE", str(tmp_path / "loaded"))
    citric_rs.load(base, weights="q4").close()
    monkeypatch.setenv("CITRIC_CACHE", str(tmp_path / "dense"))
    monkeypatch.delattr(citric_rs._core, "Engine")
    with open_scorer(base, backend="dequant", weights="q4"):
        assert packed("dense") == packed("loaded")


@pytest.fixture(scope="module")
def reader(smollm_135m, tmp_path_factory):
    """A tiny model with a real tokenizer."""
    model = tiny_models.build("llama", vocab_size=49152, num_hidden_layers=1)
    folder = model.save(tmp_path_factory.mktemp("reader"))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm_135m / name, folder)
    return folder


def test_each_tasks_likelihoods_are_those_of_lm_evals_own_back_end(reader, shared):
    def likelihoods(name, **options):
        model = get_model(name)(pretrained=str(reader), device="cpu", batch_size=4, **options)
        report = lm_eval.evaluate(
            model, tasks.load(list(SEVEN_TASKS), shared / "data"), limit=4, bootstrap_iters=0
        )
        assert report["samples"].keys() == SEVEN_TASKS.keys()
        return [
            it[0]
            for task in SEVEN_TASKS
            for row in report["samples"][task]
            for it in row["filtered_resps"]
        ]

    assert get_model("citric") is harness.CitricLM
    expected = likelihoods("hf", dtype="float32")
    np.testing.assert_allclose(likelihoods("citric"), expected, rtol=1e-4)
    np.testing.assert_allclose(likelihoods("citric", weights="q8"), expected, rtol=0.02)


def test_tasks_alone_give_accuracies_and_their_mean(evaluate, reader, shared):
    results = evaluate(
        reader,
        "--ppl",
        "",
        "--tasks",
        "piqa,boolq",
        "--limit",
        5,
        "--batch-size",
        1,
        "--data-dir",
        shared / "data",
    )
    assert results["perplexity"] == {} and results["tasks"]["piqa"].keys() == {"acc", "acc_norm"}
    assert results["average_acc"] == np.mean([it["acc"] for it in results["tasks"].values()])


@pytest.mark.parametrize("options", [{}, {"weights": "q8"}])
def test_a_verdict_says_whether_the_ending_is_greedy(options, tmp_path):
    x, y, z = (scripted.ID[token] for token in "xyz")
    with open_scorer(scripted.write(tmp_path, ["x", "y", "z"]), **options) as scorer:
        (verdicts,) = scorer.judge([([1, 1], [[x, y, z], [x, z], [], [x]])])
    assert [greedy for _, greedy in verdicts] == [True, False, True, True]
    assert verdicts[1][0] < -10 < verdicts[0][0]


def test_the_back_end_also_generates_and_scores_whole_texts(tmp_path):
    model = harness.CitricLM(scripted.write(tmp_path, ["x", "y", "z"], context=16), weights="q8")
    assert model.generate_until([SimpleNamespace(args=("a", {"until": ["z"]}))]) == ["xy"]
    short, long = model.loglikelihood_rolling([SimpleNamespace(args=("xyz" * n,)) for n in (1, 20)])
    assert long == pytest.approx(short, abs=0.01) and short < -10


def generated(model, prompt="a", **settings):
    return model.generate_until([SimpleNamespace(args=(prompt, settings))])[0]


def test_the_back_end_honours_the_settings_of_a_task(tmp_path, caplog):
    folder = scripted.write(tmp_path, ["x", "y", "z"], context=64)
    model = harness.CitricLM(folder, weights="q8", max_gen_toks=6)
    assert generated(model) == generated(model, num_beams=1, until=[""]) == "xyzxyz"
    for name in ("max_gen_toks", "max_new_tokens", "max_tokens"):
        assert generated(model, **{name: 2}) == "xy"
    assert generated(model, max_length=6) == "xyzx"
    hot = {"temperature": 99.0, "ignore_eos": True}
    assert generated(model, **hot) != "xyzxyz"
    assert generated(model, **hot, do_sample=False) == "xyzxyz"
    assert generated(model, **hot, top_k=1) == generated(model, **hot, top_p=1e-6) == "xyzxyz"
    assert generated(model, "q" * 200 + "x") == "yzxyzx" and "loses its first" in caplog.text
    with pytest.raises(RequestError, match="num_beams"):
        generated(model, num_beams=4)


def test_the_chat_template_is_applied_as_by_lm_evals_own_back_end(reader, shared):
    ours, theirs = harness.CitricLM(reader), get_model("hf")(str(reader), "causal", device="cpu")
    opened = [{"role": "user", "content": "Peru?"}, {"role": "assistant", "content": "It is "}]
    assert ours.apply_chat_template(opened, False) == theirs.apply_chat_template(opened, False)
    assert ours.chat_template(True) == theirs.chat_template(True)

    def likelihoods(model):
        piqa = tasks.load(["piqa"], shared / "data")
        report = lm_eval.evaluate(model, piqa, limit=2, bootstrap_iters=0, apply_chat_template=True)
        return [it[0] for row in report["samples"]["piqa"] for it in row["filtered_resps"]]

    theirs.model.float()
    np.testing.assert_allclose(likelihoods(ours), likelihoods(theirs), rtol=1e-4)


def test_qteas_flags_have_their_meanings(evaluate, citric, base, prose):
    common = base, "--ppl", prose, "--tasks", "", "--windows", 2, "--context", 64
    expected = evaluate(*common, "--window-tokens", 64)["perplexity"]
    flags = "--device", "cpu", "--dtype", "float16", "--batch-size", "auto"
    assert evaluate(*common, *flags, "--seqlen", 2048)["perplexity"] == expected
    assert evaluate(*common, "--seqlen", 32)["perplexity"] != expected
    assert "CPU alone" in citric("eval", *common, "--device", "cuda:0", status=2).stderr


def test_the_hubs_files_read_as_the_folders_do(tmp_path, monkeypatch):
    for name in ("wikitext2", "c4"):
        (tmp_path / name).mkdir()
    (tmp_path / "wikitext2" / "test.txt").write_text(" \n = A = \n \n b \n")
    pyarrow.parquet.write_table(
        pyarrow.table({"text": ["", " = A = \n", "", " b \n"]}), tmp_path / "wiki"
    )
    (c4 := tmp_path / "c4" / "validation.json.gz").write_bytes(
        gzip.compress(b'{"text": "a"}\n' * 1200)
    )
    files = {"Salesforce/wikitext": tmp_path / "wiki", "allenai/c4": c4}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repo, *_, **__: files[repo])
    assert data.corpus("wikitext2") == data.corpus("wikitext2", tmp_path)
    assert (
        data.corpus("c4") == data.corpus("c4", tmp_path) == data.Corpus(" ".join("a" * 1100), 256)
    )


def test_refusals(citric, base, reader, prose, tmp_path):
    def refusal(*flags, status=1):
        return citric("eval", base, "--tasks", "", *flags, status=status).stderr

    assert "both empty" in refusal("--ppl", "", status=2)
    assert "neither wikitext2, c4 nor a file" in refusal("--ppl", "wikitxt")
    assert "has no wikitext2/test.txt" in refusal("--data-dir", tmp_path)
    assert "cannot run the task 'pika'" in refusal(
        "--ppl", "", "--tasks", "pika", "--data-dir", tmp_path
    )
    assert "exceeds the context" in refusal("--ppl", prose, "--window-tokens", 4096)
    assert "same vocabulary" in refusal("--ppl", prose, "--against", reader)
    assert "choose another --output" in refusal("--ppl", prose, "--output", prose / "results.json")
