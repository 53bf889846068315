"""Pickles that would crash, stall or exhaust Python's own unpickler are refused."""

import zipfile

import pytest
import torch

import citric_rs
import scripted
from citric_rs import ModelError
from citric_rs.sources import torch_files


@pytest.mark.parametrize(
    ("pickle", "cause"),
    [
        (b"}N" + b"\x85" * 200_000 + b"Ns.", "not a string"),
        (b"}N" + b"q\0h\0\x86" * 60 + b"Ns.", "not a string"),
        (b"Nr\xff\xff\xff\x7f.", "not subscriptable"),
        (b"\x8e" + (1 << 40).to_bytes(8, "little"), "expected 1099511627776 bytes"),
        (b"N" * (9 << 20), "more than"),
    ],
    ids=["deep key", "shared key", "far memo", "long bytes", "long pickle"],
)
def test_a_hostile_pickle_is_an_error(pickle, cause, tmp_path):
    with zipfile.ZipFile(tmp_path / "x.pt", "w") as archive:
        archive.writestr("x/data.pkl", pickle)
    with pytest.raises(ModelError, match=cause):
        citric_rs.load(scripted.write(tmp_path, ["x"]), checkpoint=tmp_path / "x.pt")


def test_a_compressed_archive_is_not_inflated(tmp_path):
    with zipfile.ZipFile(tmp_path / "x.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x/data.pkl", b"}.")
    with pytest.raises(ModelError, match="compressed"):
        citric_rs.load(scripted.write(tmp_path, ["x"]), checkpoint=tmp_path / "x.pt")


@pytest.mark.parametrize("protocol", [2, 4])
def test_what_torch_saves_is_read(protocol, tmp_path):
    view = torch.arange(24.0).reshape(4, 6).T[1:]
    plain = {"names": ["a", "é"], "big": 1 << 40, "rate": 0.5, "flags": (True, None)}
    torch.save(plain | {"view": view}, tmp_path / "x.pt", pickle_protocol=protocol)
    with zipfile.ZipFile(tmp_path / "x.pt") as archive:
        found = torch_files.load(archive)
        assert found.pop("view").read().tolist() == view.tolist()
    assert found == plain
