"""The cache of packed weights."""

import fcntl
import os
import shutil
import subprocess
import sys
import time
from datetime import datetime
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors

import citric_rs
import scripted
import tiny_gguf
import tiny_models
from citric_rs import ModelError, _core
from citric_rs.chat import prompt

IDS = tiny_models.tokens(10)

LOAD = """
import hashlib, sys
from citric_rs import _core
stages = set()
def progress(stage, done, total):
    if stage not in stages:
        stages.add(stage)
        print(stage, flush=True)
source = _core.Checkpoint(sys.argv[1])
engine = _core.Engine(source, cache_dir=sys.argv[2], head="exact", progress=progress)
print(hashlib.sha256(engine.logits([5, 6, 7]).tobytes()).hexdigest())
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CITRIC_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def model(tmp_path):
    return tiny_models.shared_build("llama").save(tmp_path / "model")


def logits(path, **options):
    with citric_rs.load(path, head="exact", **options) as llm:
        return llm.logits(IDS)


def packed_file(cache):
    (path,) = cache.glob("*.safetensors")
    return path


def start_loading(model, cache):
    command = [sys.executable, "-c", LOAD, model, cache]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def output(process):
    lines = process.stdout.read().splitlines()
    assert process.wait() == 0
    return lines


def test_a_second_load_reuses_the_file(model, cache):
    first = logits(model)
    stat = packed_file(cache).stat()
    np.testing.assert_array_equal(logits(model), first)
    assert packed_file(cache).stat().st_mtime_ns == stat.st_mtime_ns


def test_the_file_is_versioned_safetensors(model, cache):
    logits(model)
    with safetensors.safe_open(packed_file(cache), "numpy") as file:
        assert file.metadata().keys() == {"version", "source", "checksum"}
        assert file.get_tensor("layers.0.down.q4_0").shape == (96, 6 * 18)
        assert file.get_tensor("head.q8_0").shape == (259, 3 * 34)


def test_the_file_does_not_depend_on_the_threads(model, cache):
    logits(model, threads=1)
    first = packed_file(cache).read_bytes()
    packed_file(cache).unlink()
    logits(model, threads=3)
    assert packed_file(cache).read_bytes() == first


def test_the_reference_mode_writes_nothing(model, cache):
    logits(model, weights="f32")
    assert not cache.exists()


def test_new_weights_replace_the_file_even_under_the_old_date(model, cache, tmp_path):
    old = logits(model)
    source = model / "model.safetensors"
    stat = source.stat()
    other = tiny_models.build("llama", seed=1).save(tmp_path / "other")
    source.write_bytes((other / source.name).read_bytes())
    os.utime(source, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    new = logits(model)
    assert packed_file(cache)
    assert not np.allclose(new, old)
    np.testing.assert_array_equal(new, logits(other))


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-999] + bytes([data[-999] ^ 1]) + data[-998:],
        lambda data: data.replace(b'"version":"', b'"version":"0')[: len(data)],
        lambda data: data.replace(b".gate.", b".GATE."),
    ],
    ids=["empty", "cut", "one bit", "another version", "header"],
)
def test_a_damaged_file_is_rebuilt(damage, model, cache):
    expected = logits(model)
    sound = packed_file(cache).read_bytes()
    packed_file(cache).write_bytes(damage(sound))
    np.testing.assert_array_equal(logits(model), expected)
    assert packed_file(cache).read_bytes() == sound


def test_two_processes_at_once_pack_once(model, cache):
    """Holding the lock until both wait for it makes the race certain."""
    logits(model)
    packed_file(cache).unlink()
    (lock_path,) = cache.glob("*.lock")
    with lock_path.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        processes = [start_loading(model, cache) for _ in range(2)]
        for process in processes:
            assert process.stdout.readline().startswith("waiting")
    first, second = map(output, processes)
    assert first[-1] == second[-1]
    assert (first + second).count("packing") == 1


def test_a_process_killed_while_packing_leaves_nothing_in_the_way(smollm_135m, cache):
    process = start_loading(smollm_135m, cache)
    assert process.stdout.readline() == "packing\n"
    time.sleep(0.02)
    process.kill()
    process.communicate()
    assert [path.suffix for path in sorted(cache.iterdir())] == [".lock", ".partial"]
    assert "packing" in output(start_loading(smollm_135m, cache))
    assert [path.suffix for path in sorted(cache.iterdir())] == [".lock", ".safetensors"]


def test_ctrl_c_while_packing_leaves_no_file(smollm_135m, cache):
    def interrupt(stage, done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        _core.Engine(_core.Checkpoint(smollm_135m), cache_dir=cache, progress=interrupt)
    assert [path.suffix for path in cache.iterdir()] == [".lock"]


def test_an_unwritable_folder_is_named_with_the_way_out(model, cache):
    cache.write_text("a file stands in the way, even for root")
    with pytest.raises(ModelError, match=f"{cache}.*CITRIC_CACHE"):
        citric_rs.load(model)


@pytest.mark.parametrize("head", ["exact", "sketch"])
def test_a_gguf_file_loads_without_a_cache(head, cache, tmp_path):
    file = tmp_path / "floats.gguf"
    tiny_gguf.from_tiny(tiny_models.shared_build("llama"), "llama").save(file)
    cache.write_text("a file stands in the way, even for root")
    with citric_rs.load(file, head=head) as llm:
        assert llm.info.head == head
        uncached = llm.logits(IDS)
    cache.unlink()
    np.testing.assert_array_equal(uncached, logits(file))


def test_a_changed_model_replaces_its_sketch(model, cache):
    def sketch_after_loading():
        citric_rs.load(model, head="sketch").close()
        (path,) = cache.glob("*sketch*.safetensors")
        return path.stat().st_ino

    first = sketch_after_loading()
    assert sketch_after_loading() == first
    time.sleep(0.02)
    (model / "model.safetensors").chmod(0o400)
    assert sketch_after_loading() != first


def test_packing_depends_on_the_template_and_not_on_the_day(cache, tmp_path, monkeypatch):
    sizes = {"vocab_size": len(scripted.TOKENS), "num_hidden_layers": 1}
    model = tiny_models.build("llama", **sizes).save(tmp_path / "dated")
    scripted.backend().save(str(model / "tokenizer.json"))
    template = model / "chat_template.jinja"
    template.write_text("{{ messages[0].content }} {{ strftime_now('%d %B %Y') }}")

    def packed_on(day):
        calendar = SimpleNamespace(now=lambda: datetime(2030, 7, day))
        monkeypatch.setattr(prompt, "datetime", calendar)
        shutil.rmtree(cache, ignore_errors=True)
        logits(model)
        return packed_file(cache).read_bytes()

    packed = packed_on(1)
    assert packed_on(28) == packed
    before = logits(model)
    template.write_text("{{ messages[0].content | upper }}")
    assert not np.array_equal(logits(model), before)
