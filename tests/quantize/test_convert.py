"""`convert`, from the command and from Python."""

import errno
import gzip
import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

import citric_rs
import tiny_gguf
import tiny_models
from citric_rs import ModelError, RequestError
from citric_rs.quantize import calibration, compensating, convert, passes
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


@pytest.mark.parametrize("weights", ["mixed", "q4", "q8", "qtea", "ternary"])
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


@pytest.mark.parametrize("is_tied", [False, True])
def test_mixed_weights_share_their_budget_with_the_head(is_tied, tmp_path):
    tiny = tiny_models.build(
        "llama", hidden_size=192, intermediate_size=300, tie_word_embeddings=is_tied
    )
    source, reports = tiny.save(tmp_path / "source"), []
    weights = sum(it.weight.numel() for it in tiny_models.projections(tiny.oracle).values())
    weights += tiny.oracle.lm_head.weight.numel()
    for bits in (2.5, 3.5, 4.5):
        reports.append(convert(source, tmp_path / f"{bits}", weights="mixed", bits=bits, **SMALL))
        files = (tmp_path / f"{bits}").glob("[bh]*.safetensors")
        stored = sum(
            it.nbytes for file in files for it in safetensors.numpy.load_file(file).values()
        )
        assert bits - 0.05 < 8 * stored / weights <= bits and reports[-1].bits_per_weight <= bits
    assert reports[0].kl > 2 * reports[1].kl > 4 * reports[2].kl > 0


def test_bits_go_to_the_matrices_that_move_the_logits(tmp_path):
    tiny = tiny_models.build("llama")
    tiny.tensors["model.layers.1.mlp.down_proj.weight"] *= 0.01
    convert(tiny.save(tmp_path / "source"), tmp_path / "out", weights="mixed", bits=4, **SMALL)

    def mlp_codes(layer):
        names = safetensors.numpy.load_file(tmp_path / "out" / f"block-00{layer}.safetensors")
        return {int(name[-1]) for name in names if "mlp" in name and "trellis" in name}

    assert mlp_codes(1) == {2} and min(mlp_codes(0)) >= 4


@pytest.mark.parametrize("family", ["gemma4", "qwen3.5", "lfm2", "granite"])
def test_text_may_pass_in_pieces_that_are_worked_out_again(family, tmp_path, monkeypatch):
    source = tiny_models.shared_build(family).save(tmp_path / "source")
    whole = convert(source, tmp_path / "whole", weights="mixed", **SMALL)
    monkeypatch.setattr(passes, "_STREAM_TOKENS", 320)
    pieces = convert(source, tmp_path / "pieces", weights="mixed", **SMALL)
    monkeypatch.setattr(compensating, "_KEPT_BYTES", 0)
    convert(source, tmp_path / "again", weights="mixed", **SMALL)
    assert pieces.kl == pytest.approx(whole.kl, rel=0.3)
    assert contents(tmp_path / "again") == contents(tmp_path / "pieces")


def test_many_tokens_are_seen_at_the_start_of_a_text(base, prose, tmp_path, monkeypatch):
    firsts, embed = set(), passes.embed

    def spy(runner, *texts):
        def note(windows, multiply):
            firsts.update(window[0] for window in windows)
            return runner.embed(windows, multiply)

        return embed(SimpleNamespace(embed=note), *texts)

    monkeypatch.setattr(passes, "embed", spy)
    convert(base, tmp_path / "bos", weights="q4", calibration=prose, **SMALL)
    assert len(firsts) == 1
    file = shutil.copytree(base, tmp_path / "source") / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"post_processor": None}))
    convert(file.parent, tmp_path / "out", weights="q4", calibration=prose, **SMALL)
    assert len(firsts) > 10 * SMALL["windows"]


def test_a_wider_model_gets_more_text_if_the_file_has_it(base, prose, tmp_path, monkeypatch):
    def windows(name, length=16, **options):
        convert(base, tmp_path / name, weights="q8", window_tokens=length, **options)
        return json.loads((tmp_path / name / "citric.json").read_text())["windows"]

    assert windows("usual", length=24) == 128
    assert windows("wide") == 8 * 300 // 16
    (tmp_path / "short.txt").write_text(prose.read_text("utf-8")[:1500], "utf-8")
    assert 48 < windows("short", calibration=tmp_path / "short.txt") < 100
    monkeypatch.setattr(calibration, "_MOST_HIDDEN_VALUES", 192 * 16 * 60)
    assert windows("bounded") == 60


@pytest.mark.parametrize(
    ("family", "architecture", "kind"),
    [
        ("llama3", "llama", "F16"),
        ("qwen2", "qwen2", "BF16"),
        ("gemma3", "gemma3", "Q8_0"),
        ("gemma4", "gemma4", "F16"),
        ("qwen3.5", "qwen35", "F16"),
        ("lfm2", "lfm2", "F16"),
        ("phi3", "phi3", "F16"),
    ],
)
def test_a_gguf_file_converts(family, architecture, kind, tmp_path):
    tiny = tiny_models.build(family, **({"intermediate_size": 192} if kind == "Q8_0" else {}))
    model = tiny_gguf.from_tiny(tiny, architecture)
    file = model.with_matrices(lambda it: tiny_gguf.quantized(it, kind)).save(tmp_path / "a.gguf")
    (tmp_path / "config.json").write_text("of another model")
    expected, keys = logits(file, weights="f32"), citric_rs._core.Checkpoint(file).metadata()
    for weights in ("q8", "mixed"):
        convert(file, tmp_path / weights, weights=weights, windows=8, window_tokens=40)
    file.unlink()
    assert distance(logits(tmp_path / "q8", weights="f32"), expected) < 0.08
    assert distance(logits(tmp_path / "mixed"), expected) < 0.6
    assert citric_rs._core.Checkpoint(tmp_path / "mixed").metadata() == keys
    assert not (tmp_path / "mixed" / "config.json").exists()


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
        ("gemma4", {"weights": "mixed", "bits": 3.4}),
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
    assert "2.5 to 4.5" in refusal("mixed", "--bits", "nan")
    assert not any(tmp_path.iterdir())
    four_bits = tiny_gguf.from_tiny(tiny_models.build("llama", intermediate_size=192), "llama")
    four_bits = four_bits.with_matrices(lambda values: tiny_gguf.quantized(values, "Q4_0"))
    assert "BF16 or Q8_0" in refusal("mixed", model=four_bits.save(tmp_path / "a.gguf"))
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
    assert "KL divergence on that text: 0.00" in result.stdout and "Warning" not in result.stderr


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
