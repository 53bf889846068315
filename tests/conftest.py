import os
from pathlib import Path

import pytest

from citric_rs import hub

SHARED = Path(__file__).resolve().parents[2] / "shared"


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
def smollm_135m(citric_cache):
    """The folder of the smallest real chat model, downloaded on first use."""
    return hub.resolve("HuggingFaceTB/SmolLM2-135M-Instruct")
