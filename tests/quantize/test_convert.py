"""`convert`, from the command and from Python."""

import errno
import gzip
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import citric_rs
import tiny_models
from citric_rs import ModelError, RequestError
from citric_rs.quantize import convert
from citric_rs.support import tensor_files

SMALL = {"windows": 12, "window_tokens": 64}
FLAGS = ("--windows", 12, "--window-tokens", 64)
IDS = tiny_models.tokens(40)


def logits(path, **options):
    with citric_rs.load(path, **options) as llm:
        return llm.logits(IDS)


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def interrupt_at(layer):
    def progress(stage, done, total):
        if (stage, done) == ("Quantising", layer):
            raise KeyboardInterrupt

    return progress


@pytest.mark.parametrize("weights", ["q4", "q8", "qtea", "ternary"])
def test_the_folder_stands_alone_and_its_kernels_agree_with_dense_maths(
    weights, base, tmp_path, citric
):
    source = shutil.copytree(base, tmp_path / "source")
    report = convert(source, tmp_path / "out", weights=weights, **SMALL)
    shutil.rmtree(source)
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert {file.suffix for file in moved.iterdir()} == {".json", ".safetensors"}
    assert all(map(safetensors.numpy.load_file, moved.glob("*.safetensors")))
    assert report.bytes == sum(file.stat().st_size for file in moved.glob("*.safetensors"))

    assert distance(logits(moved, kv="f16"), logits(moved, weights="f32")) < 0.06
    checked = json.loads(citric("check", moved, "--json").stdout)["matrices"]
    assert len(checked) == 21
    assert all(it["error"] < 1e-5 < it["rounding_error"] < 0.03 for it in checked)
    with citric_rs.load(moved) as llm:
        assert llm.info.bits_per_weight == report.bits_per_weight
        alone = llm.generate("a lime", max_tokens=20, seed=1, speculate=0)
        assert llm.batch(["a lime", "b"] * 3, max_tokens=20, seed=1)[2].token_ids == alone.token_ids


def test_more_bits_stay_within_their_budget_and_buy_accuracy(base, tmp_path):
    errors = []
    for bits in (None, 2.6, 3.4):
        report = convert(base, tmp_path / f"{bits}", weights="ternary", bits=bits, **SMALL)
        assert bits is None or bits - 0.05 < report.bits_per_weight <= bits
        errors.append(distance(logits(tmp_path / f"{bits}"), logits(base, weights="f32")))
    assert errors == sorted(errors, reverse=True) and errors[2] < 0.6 * errors[0]


@pytest.mark.parametrize(
    "family", sorted({*tiny_models.FLOAT_FAMILIES} - {*tiny_models.EXPERT_FAMILIES})
)
def test_every_float_family_converts(family, tmp_path):
    source = tiny_models.shared_build(family).save(tmp_path / "source")
    convert(source, tmp_path / "out", weights="q8", windows=8, window_tokens=40)
    assert distance(logits(tmp_path / "out", weights="f32"), logits(source, weights="f32")) < 0.08


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"weights": "qtea"}),
        ("gemma4", {"weights": "ternary", "bits": 3.4}),
        ("qwen3.5", {"weights": "qtea"}),
        ("qwen3.5", {"weights": "ternary", "bits": 3.4}),
    ],
)
def test_an_interrupted_conversion_resumes_to_the_same_bytes(family, options, tmp_path):
    source = tiny_models.shared_build(family).save(tmp_path / "source")
    last = citric_rs._core.Checkpoint(source).matrices()[-1].layer
    convert(source, tmp_path / "whole", **options, **SMALL)
    with pytest.raises(KeyboardInterrupt):
        convert(source, tmp_path / "out", **options, **SMALL, progress=interrupt_at(last))
    assert not (tmp_path / "out").exists()
    with pytest.raises(RequestError, match="unfinished conversion with another windows"):
        convert(source, tmp_path / "out", **options, **SMALL | {"windows": 9})

    seen = []
    convert(source, tmp_path / "out", **options, **SMALL, progress=lambda *step: seen.append(step))
    assert seen[0][0] == "Quantising" and seen[0][1] > 0
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert not (tmp_path / "out.partial").exists()


def test_two_conversions_cannot_write_one_folder(base, tmp_path):
    def second(stage, done, total):
        if stage == "Quantising":
            convert(base, tmp_path / "out", weights="q8", **SMALL)

    with pytest.raises(RequestError, match="another process is writing"):
        convert(base, tmp_path / "out", weights="q8", progress=second, **SMALL)


def test_a_full_disk_keeps_the_finished_layers(base, tmp_path, monkeypatch):
    def filling(descriptor):
        if list(tmp_path.glob("out.partial/block-001*")):
            raise OSError(errno.ENOSPC, "No space left on device")

    with (
        monkeypatch.context() as patch,
        pytest.raises(ModelError, match=r"No space left.*same command"),
    ):
        patch.setattr(tensor_files.os, "fsync", filling)
        convert(base, tmp_path / "out", weights="q4", **SMALL)
    kept = (tmp_path / "out.partial" / "block-001.safetensors").stat()
    convert(base, tmp_path / "out", weights="q4", **SMALL)
    assert (tmp_path / "out" / "block-001.safetensors").stat().st_mtime_ns == kept.st_mtime_ns


def test_text_calibrates_alike_however_it_was_saved(base, prose, tmp_path):
    text = prose.read_text("utf-8")
    (tmp_path / "wide.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    (tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress(json.dumps({"text": text}).encode()))
    for file in (prose, tmp_path / "wide.txt", tmp_path / "rows.jsonl.gz"):
        convert(base, tmp_path / file.stem, weights="q4", calibration=file, **SMALL)
    convert(base, tmp_path / "sampled", weights="q4", **SMALL)
    assert (
        contents(tmp_path / "wide")
        == contents(tmp_path / "prose")
        != contents(tmp_path / "sampled")
    )
    assert contents(tmp_path / "rows.jsonl").keys() == contents(tmp_path / "prose").keys()


def test_refusals_name_the_way_out_and_write_nothing(base, prose, tmp_path, citric):
    def refusal(*flags, model=base):
        return citric(
            "convert", model, "--output", tmp_path / "out", "--weights", *flags, status=1
        ).stderr

    assert "lower --windows" in refusal("q4", "--calibration", prose)
    assert "cannot read" in refusal("q4", "--calibration", tmp_path / "absent")
    assert "bits is for ternary" in refusal("q4", "--bits", 3)
    assert "1.58 to 3.4" in refusal("ternary", "--bits", 4)
    assert not any(tmp_path.iterdir())
    assert "float original" in refusal(
        "q4", model=tiny_models.shared_build("bitnet-2b4t").save(tmp_path / "bitnet")
    )
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "mine").write_text("keep")
    assert "exists already" in refusal("q4")
    assert contents(tmp_path / "out") == {"mine": b"keep"}


def test_the_command_reports_the_cost_and_needs_no_torch(base, tmp_path):
    script = "import sys; sys.modules['torch'] = None; from citric_rs.cli import main; main()"
    command = [
        sys.executable,
        "-c",
        script,
        "convert",
        base,
        "-o",
        tmp_path / "out",
        "--weights",
        "q8",
        *map(str, FLAGS),
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "bits a weight" in result.stdout and "perplexity on held-out text" in result.stdout
    assert "Warning" not in result.stderr


def test_a_ruinous_conversion_ends_with_a_warning(tmp_path, citric):
    model = tiny_models.build("llama")
    model.tensors["lm_head.weight"] *= 8  # A model that is sure of itself has much to lose.
    result = citric(
        "convert",
        model.save(tmp_path / "sure"),
        "-o",
        tmp_path / "out",
        "--weights",
        "ternary",
        *FLAGS,
    )
    assert "much worse" in result.stderr
