"""`citric list`, `pull` and `rm`, each in a process whose caches are the test's own."""

import json
import os
import pty
import subprocess
import sys

import pytest

import mock_hub
import tiny_gguf
import tiny_models


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    tiny = tiny_models.build("llama", num_hidden_layers=1)
    tiny.save(folder / "plain")
    tiny_gguf.from_tiny(tiny, "llama").save(folder / "m.gguf")
    return folder


@pytest.fixture
def command(originals, tmp_path):
    plain = {file.name: file.read_bytes() for file in (originals / "plain").iterdir()}
    gguf = (originals / "m.gguf").read_bytes()
    # The last two share a blob.
    ggufs = {"m-F32.gguf": gguf + bytes(32), "m-Q4_K_M.gguf": gguf, "m-Q8_0.gguf": gguf}
    with mock_hub.serving({"own/plain": plain, "own/types": ggufs}) as server:
        env = mock_hub.environment(server, tmp_path)

        def run(*words, status=0, stdin=subprocess.DEVNULL):
            line = [sys.executable, "-m", "citric_rs", *words]
            result = subprocess.run(line, env=env, stdin=stdin, capture_output=True, text=True)
            assert result.returncode == status, result.stderr
            return result.stdout + result.stderr

        yield run


def listed(command):
    return {it["name"]: it for it in json.loads(command("list", "--json"))["models"]}


def files(folder):
    return {it for it in folder.rglob("*") if it.is_file() or it.is_symlink()}


def test_a_model_is_pulled_listed_and_removed(command, originals, tmp_path):
    assert "own/plain is ready" in command("pull", "own/plain")
    (model,) = listed(command).values()
    assert (model["name"], model["revision"]) == ("own/plain", mock_hub.COMMIT)
    assert model["download_bytes"] == sum(it.stat().st_size for it in files(originals / "plain"))
    packed = list(tmp_path.glob("citric/*.safetensors"))
    assert model["packed_bytes"] == sum(it.stat().st_size for it in packed) > 0

    before = files(tmp_path)
    plan = command("rm", "own/plain", "--dry-run")
    assert all(file in plan for file in model["files"])
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"n\n")
    assert "Remove these files?" in command("rm", "own/plain", stdin=terminal, status=1)
    os.close(keyboard), os.close(terminal)
    assert files(tmp_path) == before

    assert command("rm", "own/plain") == plan.replace("nothing was removed", "removed")
    assert not files(tmp_path / "citric") and not list(tmp_path.glob("hf/hub/models--*"))
    assert "is not on this disk" in command("rm", "own/plain", status=1)


def test_only_the_named_download_goes(command, originals, tmp_path):
    for name in ("own/types", "own/types:q8_0", "hf.co/own/types:F32"):
        command("pull", name)
    (snapshot,) = tmp_path.glob("hf/hub/*/snapshots/*")
    mine = (originals / "m.gguf").read_bytes()
    (snapshot / "converted.gguf").write_bytes(mine)
    (tmp_path / "linked.gguf").write_bytes(mine)
    (snapshot / "linked.gguf").symlink_to(tmp_path / "linked.gguf")

    command("rm", "own/types:f32", "own/types:m-Q8_0.gguf")
    assert [line.split()[0] for line in command("list").splitlines()] == [
        "MODEL",
        "own/types:m-Q4_K_M.gguf",
    ]
    assert len(files(snapshot.parents[1] / "blobs")) == 1
    command("rm", "own/types")
    assert not files(snapshot.parents[1] / "blobs")
    left = {file.name: file.read_bytes() for file in snapshot.iterdir()}
    assert left == {"converted.gguf": mine, "linked.gguf": mine}


def test_of_a_local_model_only_the_packed_files_go(command, originals, tmp_path):
    own = files(originals)
    for model in (originals / "plain", originals / "m.gguf"):
        command("pull", model, "--weights", "q4")
    (notes := tmp_path / "citric/notes.safetensors").write_text("mine")
    command("rm", originals / "plain")
    assert "your own files are never removed" in command("rm", originals / "plain", status=1)
    (other,) = listed(command)
    command("rm", other)
    assert files(tmp_path / "citric") == {notes} and files(originals) == own
