import random
from functools import cache

import pytest

import tiny_models
from citric_rs import _core


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    @cache
    def save(family):
        return tiny_models.build(family).save(tmp_path_factory.mktemp(family))

    return save


@pytest.fixture
def load(tiny_folder, citric_cache):
    """Starts engines on tiny models, and closes them after the test."""
    engines = []

    def start(family="llama", **options):
        checkpoint = _core.Checkpoint(tiny_folder(family))
        options = {"cache_dir": citric_cache, "threads": 1} | options
        engines.append(_core.Engine(checkpoint, **options))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


@pytest.fixture(scope="session")
def text():
    """Random token ids, the same for the same seed."""
    return lambda seed, length: random.Random(seed).choices(range(tiny_models.VOCAB), k=length)
