import lzma
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
from click.testing import CliRunner

import citric_rs
import scripted
from citric_rs import _core
from citric_rs.cli import main
from citric_rs.sources import hub

SHARED = Path(__file__).resolve().parents[2] / "shared"


def pytest_configure():
    # A shell's background jobs ignore Ctrl-C, and so would the programs that the tests start.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def citric_cache(tmp_path_factory):
    """Keeps packed weights out of the user's own cache."""
    folder = tmp_path_factory.mktemp("citric-cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "CITRIC_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="session")
def shared():
    """The folder of public test data that may lie beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("needs the test data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def real_gemma(shared):
    """The GGUF file of Gemma 3 270M, a base model in Q4_K_M, downloaded on first use."""
    printed = subprocess.check_output([sys.executable, shared / "real-gemma"], text=True)
    return Path(printed.strip())


@pytest.fixture(scope="session")
def smollm_135m(citric_cache):
    """The folder of the smallest real chat model, downloaded on first use."""
    return hub.resolve("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def smollm(smollm_135m):
    """That model, loaded with the default options."""
    with citric_rs.load(smollm_135m) as llm:
        yield llm


@pytest.fixture
def citric(monkeypatch):
    """Runs the command in this process, and checks its exit status."""
    for name in ("THREADS", "BATCH", "TEMP", "TOPK", "REP", "SEED", "SPEC", "PPL", "PROF", "EXACT"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments, status=0, stdin=None, **variables):
        words = [str(argument) for argument in arguments]
        result = CliRunner().invoke(main, words, stdin, variables, catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        return result

    return run


@pytest.fixture
def saying(tmp_path_factory):
    """Loads a model that replies with the given tokens; see `scripted.write`."""
    with ExitStack() as stack:

        def load(reply, **settings):
            folder = scripted.write(tmp_path_factory.mktemp("scripted"), reply, **settings)
            return stack.enter_context(citric_rs.load(folder, threads=1))

        yield load


@pytest.fixture(scope="session")
def vocabulary(shared, tmp_path_factory):
    """Gives the GGUF metadata of a published vocabulary, by name."""

    @cache
    def read(name):
        packed = shared / "data" / "vocab" / f"ggml-vocab-{name}.gguf.xz"
        file = tmp_path_factory.mktemp("vocab") / "vocab.gguf"
        file.write_bytes(lzma.decompress(packed.read_bytes()))
        return _core.gguf_metadata(file)

    return read
