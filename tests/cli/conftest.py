import pytest

import scripted


@pytest.fixture
def model(tmp_path):
    """Answers `xyz` to anything."""
    return scripted.write(tmp_path / "xyz", ["x", "y", "z", "</s>"])
