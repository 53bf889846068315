import pytest
from click.testing import CliRunner

import scripted
from citric_rs.cli import main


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
def model(tmp_path):
    """Answers `xyz` to anything."""
    return scripted.write(tmp_path / "xyz", ["x", "y", "z", "</s>"])
