"""Files that earlier releases wrote, as `record.py` keeps them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import citric_rs
from citric_rs import _core

RELEASES = [file.parent for file in sorted(Path(__file__).parent.glob("*/logits.npz"))]
CONVERTED = [folder for release in RELEASES for folder in sorted(release.glob("converted/*"))]

# Of the relative error at the worst position. Instruction sets sum in other orders, which can move
# an activation across a step of int8, and that costs up to 0.015. Any one tensor of these folders
# that is read an element off costs over 0.05.
TOLERANCE = 0.03


def test_the_first_release_has_a_folder_of_each_method():
    names = {folder.name for folder in CONVERTED if folder.parents[1].name == "0.1.0"}
    assert names == {"q4", "q8", "qtea", "ternary", "ternary-3-bits"}


@pytest.mark.parametrize("isa", _core.cpu()["available"])
@pytest.mark.parametrize("folder", CONVERTED, ids=lambda it: f"{it.parents[1].name}-{it.name}")
def test_a_converted_folder_gives_the_recorded_logits(folder, isa, monkeypatch):
    monkeypatch.setenv("CITRIC_ISA", isa)
    with citric_rs.load(folder, kv="f16", threads=1) as llm:
        assert llm.info.isa == isa
        found = llm.logits(llm.tokenize("a ripe lime"))
    with np.load(folder.parents[1] / "logits.npz") as recorded:
        errors = {
            name: np.max(np.linalg.norm(found - logits, axis=1) / np.linalg.norm(logits, axis=1))
            for name, logits in recorded.items()
        }
    # The tolerance is fine enough to tell the methods apart.
    assert [name for name, error in errors.items() if error < TOLERANCE] == [folder.name], errors


@pytest.mark.parametrize("release", RELEASES, ids=lambda it: it.name)
def test_a_batch_that_was_begun_is_finished(release, citric, xyz, tmp_path):
    output = shutil.copy(release / "batch" / "begun.jsonl", tmp_path)
    citric("batch", release / "batch" / "in.jsonl", "-o", output, "-m", xyz, "--resume")
    assert Path(output).read_bytes() == (release / "batch" / "whole.jsonl").read_bytes()


def test_a_batch_of_quoted_cells_that_0_1_0_began_is_finished(citric, xyz, tmp_path):
    (tmp_path / "in.csv").write_text('"well, then"\na\n')
    begun = '{"prompt": "\\"well, then\\"", "text": "xyz", "finish_reason": "stop"}\n'
    (output := tmp_path / "out").write_text(begun)
    citric("batch", tmp_path / "in.csv", "-o", output, "-m", xyz, "--resume")
    assert output.read_text() == begun + '{"prompt": "a", "text": "xyz", "finish_reason": "stop"}\n'
