"""QTEA's own checkpoints, as `torch.save` writes them."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import citric_rs
import tiny_models
from citric_rs import ModelError
from tiny_qtea import layer_of

IDS = tiny_models.tokens(30)
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The base model's folder, the checkpoint's contents and file, and the oracle's logits."""
    torch.manual_seed(0)
    folder, model = tmp_path_factory.mktemp("qtea"), tiny_models.build("qwen2", **SIZES)
    base, layers = model.save(folder / "base"), {}
    for name, module in tiny_models.projections(model.oracle).items():
        module.weight.data, layers[name] = layer_of(module.weight.data)
    torch.save({"model_name": "tiny", "layers": layers}, folder / "packed.pt")
    return base, layers, folder / "packed.pt", tiny_models.oracle_logits(model.oracle, IDS)


@pytest.mark.parametrize(("weights", "limit"), [("f32", 1e-4), ("auto", 0.06)])
def test_a_checkpoint_agrees_with_its_dense_form(weights, limit, saved):
    base, _, file, expected = saved
    with citric_rs.load(base, checkpoint=file, weights=weights) as llm:
        assert tiny_models.relative_error(llm.logits(IDS), expected) < limit
        assert llm.info.bits_per_weight < 4


def test_check_compares_each_matrix_and_needs_no_torch(saved):
    script = "import sys; sys.modules['torch'] = None; from citric_rs.cli import main; main()"
    command = [sys.executable, "-c", script, "check", saved[0], "--checkpoint", saved[2], "--json"]
    fresh = os.environ | {"CITRIC_CACHE": str(saved[0].parent / "cache")}
    matrices = json.loads(subprocess.check_output(command, env=fresh))["matrices"]
    assert len(matrices) == 14
    assert all(it["error"] < 1e-5 < it["rounding_error"] < 0.02 for it in matrices)


@pytest.mark.parametrize(
    "changes",
    [{"seed": 1}, {"intermediate_size": 256}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}],
    ids=str,
)
def test_a_checkpoint_for_another_model_is_refused(changes, saved, tmp_path):
    other = tiny_models.build("qwen2", **SIZES | changes).save(tmp_path)
    with pytest.raises(ModelError, match="for another model"):
        citric_rs.load(other, checkpoint=saved[2])


def test_a_pickle_that_names_anything_else_is_refused_unrun(saved, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model_name": Trap(), "layers": saved[1]}, tmp_path / "trap.pt")
    with pytest.raises(ModelError, match=r"names posix\.mkdir"):
        citric_rs.load(saved[0], checkpoint=tmp_path / "trap.pt")
    assert not (tmp_path / "ran").exists()


def test_other_files_are_refused(saved, tmp_path):
    base, layers, file, _ = saved
    (tmp_path / "cut.pt").write_bytes(file.read_bytes()[:-100])
    torch.save({"weights": torch.ones(3)}, tmp_path / "state.pt")
    name, layer = next(iter(layers.items()))
    not_numbers = torch.full_like(layer["residual_value"], np.nan)
    torch.save(
        {"layers": layers | {name: layer | {"residual_value": not_numbers}}}, tmp_path / "nan.pt"
    )
    for stem, message in [
        ("cut", "not a whole QTEA"),
        ("state", "not a whole QTEA"),
        ("absent", "no checkpoint"),
        ("nan", name),
    ]:
        with pytest.raises(ModelError, match=message):
            citric_rs.load(base, checkpoint=tmp_path / f"{stem}.pt")
