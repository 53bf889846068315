"""Weights that are mapped from a laid-out file in the cache."""

import logging
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import citric_rs
import tiny_models
from citric_rs import ModelError, RequestError

IDS = tiny_models.tokens(40)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CITRIC_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def model(tmp_path):
    return tiny_models.shared_build("qwen3-moe").save(tmp_path / "model")


def logits(model, storage, **options):
    with citric_rs.load(model, storage=storage, **options) as llm:
        assert llm.info.mapped == (storage == "mapped")
        return llm.logits(IDS)


def mapped_file(cache, weights="auto"):
    (file,) = cache.glob(f"*-{weights}-*-mapped.safetensors")
    return file


@pytest.mark.parametrize("weights", ["auto", "f32"])
def test_mapping_changes_no_bit_and_says_what_it_writes_once(weights, model, cache, caplog):
    expected = logits(model, "auto", weights=weights)
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            np.testing.assert_array_equal(logits(model, "mapped", weights=weights), expected)
    (note,) = caplog.messages
    stated = re.match(rf"writing (\d+) MB .* to {re.escape(str(cache))}", note)
    assert int(stated[1]) == pytest.approx(mapped_file(cache, weights).stat().st_size / 1e6, abs=1)


def flip(file, _):
    stat = file.stat()
    with file.open("r+b") as opened:
        opened.seek(stat.st_size // 2)
        opened.write(b"\x55" * 64)
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def cut(file, _):
    os.truncate(file, file.stat().st_size // 2)


def swap(file, folder):
    other = tiny_models.build("qwen3-moe", seed=1).save(folder / "other")
    logits(other, "mapped")
    (its,) = set(file.parent.glob("*-mapped.safetensors")) - {file}
    shutil.copyfile(its, file)


@pytest.mark.parametrize("harm", [flip, cut, swap])
def test_a_damaged_or_replaced_file_is_written_again(harm, model, cache, tmp_path):
    expected = logits(model, "mapped")
    harm(mapped_file(cache), tmp_path)
    np.testing.assert_array_equal(logits(model, "mapped"), expected)


@pytest.mark.skipif(sys.platform == "win32", reason="a mapped file cannot be cut or removed")
def test_a_file_may_be_removed_while_in_use_but_not_written_to(model, cache):
    with citric_rs.load(model, storage="mapped") as llm:
        expected = llm.logits(IDS)
        mapped_file(cache).unlink()
        np.testing.assert_array_equal(llm.logits(IDS), expected)
    with citric_rs.load(model, storage="mapped") as llm:
        cut(mapped_file(cache), None)
        with pytest.raises(ModelError, match="load the model again"):
            llm.generate(IDS, max_tokens=1)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_two_loads_share_their_pages(model, cache):
    with (
        citric_rs.load(model, storage="mapped") as first,
        citric_rs.load(model, storage="mapped") as second,
    ):
        first.logits(IDS), second.logits(IDS)
        mappings = re.findall(
            rf"{re.escape(mapped_file(cache).name)}\n.*?\nRss: *(\d+) kB\nPss: *(\d+)",
            Path("/proc/self/smaps").read_text(),
            re.DOTALL,
        )
    assert len(mappings) == 2
    for resident, own_share in mappings:
        assert 0 < int(own_share) < 0.6 * int(resident)


def test_an_unknown_storage_is_refused(model):
    with pytest.raises(RequestError, match='storage must be "auto", "memory" or "mapped"'):
        citric_rs.load(model, storage="disk")
