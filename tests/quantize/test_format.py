"""Each version of the packed format, written here from its description. They must always open."""

import json
import zlib
from functools import partial

import numpy as np
import pytest
import safetensors.numpy
import scipy.linalg
import torch

import citric_rs
import tiny_models
from citric_rs import ModelError

IDS = tiny_models.tokens(20)
UP = "model.layers.0.mlp.up_proj"


def ternary(rng, rows, cols, widths):
    padded = cols + -cols % 64
    trits = rng.integers(-1, 2, (rows, padded + sum(widths)))
    order, scale = rng.permutation(cols), rng.normal(0, 0.1, cols).astype(np.float16)
    scales = rng.uniform(0.05, 0.1, rows).astype(np.float32)
    levels, *planes = np.split(trits.astype(float), np.cumsum([padded, *widths])[:-1], axis=1)
    for plane, worth in zip(planes, (3, 9), strict=False):
        levels[:, : plane.shape[1]] += plane / worth
    mixed = (levels.reshape(-1, 64) @ scipy.linalg.hadamard(64)).reshape(rows, -1)
    dense = np.empty((rows, cols))
    dense[:, order] = scales[:, None] * mixed[:, :cols] * scale
    return dense, {
        "trit5": tiny_models.trit5(torch.tensor(trits).float()).numpy(),
        "scales": scales,
        "widths": np.array(widths, np.int32),
        "input.order": order.astype(np.uint16),
        "input.scale": scale,
    }


# The lower half of each table.
LEVELS = {
    2: "0 14 21 29",
    3: "0 9 14 18 22 25 27 30",
    4: "0 6 10 13 16 18 19 21 22 24 25 26 27 29 30 31",
    5: "0 9 16 20 24 27 30 32 34 36 38 39 41 42 44 45 46 47 49 50 51 52 53 55 56 57 58 59 60 61 "
    "62 63",
}


def trellis(rng, rows, cols, bits):
    lower = np.array(LEVELS[bits].split(), float) - (63.5 if bits == 5 else 31.5)
    codes = rng.integers(2**bits, size=(rows, -(-cols // 32), 32))
    beside = np.pad(codes, [(0, 0), (0, 0), (1, 1)])
    parity = (beside[..., :-2] + beside[..., 2:]) % 2
    values = np.concatenate([lower, -lower[::-1]])[codes // 2 * 4 + 2 * parity + codes % 2]
    values = values.reshape(rows, -1, 4, 8).swapaxes(2, 3).reshape(rows, -1)[:, :cols]
    planes = (codes[:, :, None] >> np.arange(bits)[:, None] & 1).astype(np.uint8)
    span = cols & -cols
    scale = rng.normal(0, 0.1 / np.sqrt(span), cols).astype(np.float16)
    scales = rng.uniform(0.02, 0.05, rows).astype(np.float32)
    mixed = (values.reshape(-1, span) @ scipy.linalg.hadamard(span)).reshape(rows, -1)
    return scales[:, None] * mixed * scale, {
        f"trellis{bits}": np.packbits(planes, axis=-1, bitorder="little").reshape(rows, -1),
        "scales": scales,
        "input.scale": scale,
    }


def save(folder, tensors, config, version):
    data = safetensors.numpy.save({name: it for name, it in tensors.items() if it is not None})
    (folder / "all.safetensors").write_bytes(data)
    (folder / "config.json").write_text(json.dumps(config))
    manifest = {"version": version, "crc32": {"all.safetensors": zlib.crc32(data)}}
    (folder / "citric.json").write_text(json.dumps(manifest))
    return folder


@pytest.fixture
def write(tmp_path):
    """Writes the folder, with some tensors changed, and gives it with its oracle."""
    model, rng = tiny_models.build("llama"), np.random.default_rng(0)
    tensors = {name: tensor.float().numpy() for name, tensor in model.tensors.items()}
    for index, (stem, module) in enumerate(tiny_models.projections(model.oracle).items()):
        dense, parts = ternary(rng, *module.weight.shape, [[], [64], [128, 64]][index % 3])
        module.weight.data = torch.tensor(dense).float()
        del tensors[f"{stem}.weight"]
        tensors |= {f"{stem}.{end}": array for end, array in parts.items()}

    def write(changes=(), version=1, **config):
        return save(tmp_path, tensors | dict(changes), model.config | config, version), model.oracle

    return write


@pytest.mark.parametrize(
    ("isa", "weights", "limit"), [("", "f32", 1e-4), ("", "auto", 0.1), ("scalar", "auto", 0.1)]
)
def test_version_1_opens_with_its_values(isa, weights, limit, write, monkeypatch):
    monkeypatch.setenv("CITRIC_ISA", isa)
    folder, oracle = write()
    with citric_rs.load(folder, weights=weights) as llm:
        assert (
            tiny_models.relative_error(llm.logits(IDS), tiny_models.oracle_logits(oracle, IDS))
            < limit
        )


@pytest.mark.parametrize(
    ("isa", "weights", "limit"), [("", "f32", 1e-4), ("", "auto", 0.1), ("scalar", "auto", 0.1)]
)
def test_version_2_opens_with_its_values(isa, weights, limit, tmp_path, monkeypatch):
    monkeypatch.setenv("CITRIC_ISA", isa)
    model, rng = tiny_models.build("llama", tie_word_embeddings=True), np.random.default_rng(0)
    tensors = {name: tensor.float().numpy() for name, tensor in model.tensors.items()}
    modules = tiny_models.projections(model.oracle) | {"model.embed_tokens": model.oracle.lm_head}
    for index, (stem, module) in enumerate(modules.items()):
        dense, parts = trellis(rng, *module.weight.shape, 2 + index % 4)
        module.weight.data = torch.tensor(dense).float()
        del tensors[f"{stem}.weight"]
        tensors |= {f"{stem}.{end}": array for end, array in parts.items()}
    with citric_rs.load(save(tmp_path, tensors, model.config, 2), weights=weights) as llm:
        expected = tiny_models.oracle_logits(model.oracle, IDS)
        assert tiny_models.relative_error(llm.logits(IDS), expected) < limit


@pytest.mark.parametrize("form", [partial(ternary, widths=[64]), partial(trellis, bits=4)])
@pytest.mark.parametrize("head", ["exact", "sketch"])
def test_a_head_gets_its_input_map(head, form, write):
    dense, parts = form(np.random.default_rng(1), tiny_models.VOCAB, 96)
    changes = {f"lm_head.{end}": array for end, array in parts.items()}
    folder, oracle = write(changes | {"lm_head.weight": None}, tie_word_embeddings=False)
    oracle.lm_head.weight = torch.nn.Parameter(torch.tensor(dense).float())
    with citric_rs.load(folder, head=head, sketch_candidates=64) as llm:
        logits = llm.logits(IDS)
        chosen = llm.generate(IDS, temperature=0, max_tokens=1, ignore_eos=True)
    assert tiny_models.relative_error(logits, tiny_models.oracle_logits(oracle, IDS)) < 0.1
    assert chosen.token_ids == [logits[-1].argmax()]
    assert chosen.stats.fallback_positions == 0


def test_a_later_version_asks_for_an_upgrade(write):
    with pytest.raises(ModelError, match=r"version 3.*upgrade"):
        citric_rs.load(write(version=3)[0])


def test_a_changed_bit_and_a_missing_file_are_named(write):
    file = write()[0] / "all.safetensors"
    data = bytearray(file.read_bytes())
    data[-9] ^= 1
    file.write_bytes(data)
    with pytest.raises(ModelError, match=r"all\.safetensors.*checksum"):
        citric_rs.load(file.parent)
    file.unlink()
    with pytest.raises(ModelError, match=r"all\.safetensors.*missing"):
        citric_rs.load(file.parent)


@pytest.mark.parametrize(
    ("end", "tensor"),
    [
        ("input.order", np.full(96, 96, np.uint16)),
        ("input.scale", np.full(96, np.inf, np.float16)),
        ("widths", np.array([-64], np.int32)),
        ("widths", np.array([0, 0, 0], np.int32)),
        ("scales", np.ones(172, np.float16)),
        ("scales", np.full(172, np.nan, np.float32)),
    ],
)
def test_a_bad_tensor_is_named(end, tensor, write):
    with pytest.raises(ModelError, match=UP):
        citric_rs.load(write({f"{UP}.{end}": tensor})[0])
