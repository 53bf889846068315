"""The sampling that a model's makers recommend, under the names of our parameters."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

logger = logging.getLogger(__name__)

# The values that the engine takes. A bad one would otherwise fail every request that relies on it.
_RANGES: dict[str, Callable[[float], bool]] = {
    "temperature": lambda value: 0 <= value < 1e6,
    "top_k": lambda value: 0 <= value < 2**31 and value == int(value),
    "top_p": lambda value: 1e-6 <= value <= 1,
    "min_p": lambda value: 0 <= value <= 1,
    "repetition_penalty": lambda value: 1e-6 <= value < 1e6,
}

_GGUF_NAMES = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}


def from_generation_config(config: Mapping[str, Any]) -> dict[str, Any]:
    greedy = {"temperature": 0} if config.get("do_sample") is False else {}
    return _usable({**config, **greedy})


def from_gguf(metadata: Mapping[str, Any]) -> dict[str, Any]:
    keys = {name: f"general.sampling.{_GGUF_NAMES.get(name, name)}" for name in _RANGES}
    return _usable({name: metadata.get(key) for name, key in keys.items()})


def _usable(given: Mapping[str, Any]) -> dict[str, Any]:
    usable = {}
    for name, is_in_range in _RANGES.items():
        value = given.get(name)
        if name == "top_k" and value == -1:  # Other engines' way to write "off".
            value = 0
        if type(value) in (int, float) and value is not None and is_in_range(value):
            # GGUF stores 0.95 as a float32, which is 0.949999988.
            usable[name] = int(value) if name == "top_k" else float(f"{value:.7g}")
        elif value is not None:
            logger.warning("the model's files recommend %s=%.40r, which is not valid", name, value)
    return usable
