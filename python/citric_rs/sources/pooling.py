"""How a model's files say that a text becomes one vector."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from citric_rs.errors import ModelError
from citric_rs.support import side_files

# For each of sentence-transformers' modes, the weights of the last states of `n` tokens.
_WEIGHTS: dict[str, Callable[[int], list[float]]] = {
    "lasttoken": lambda n: [1.0],
    "cls": lambda n: [1.0] + [0.0] * (n - 1),
    "mean": lambda n: [1 / n] * n,
    "mean_sqrt_len_tokens": lambda n: [n**-0.5] * n,
    "weightedmean": lambda n: [2 * place / (n * (n + 1)) for place in range(1, n + 1)],
}
# Older files have a flag for each mode, and some of those have longer names.
_FLAG = "pooling_mode_"
_FLAGGED_MODES = {"cls_token": "cls", "mean_tokens": "mean", "weightedmean_tokens": "weightedmean"}
_GGUF_MODES = {"0": "lasttoken", "1": "mean", "2": "cls", "3": "lasttoken", "4": "rank"}


@dataclass(frozen=True)
class Pooling:
    mode: str = "lasttoken"
    adds_end_token: bool = False
    """Whether the files ask for an end token that the tokenizer does not add by itself."""
    fault: str | None = None
    """Why the model cannot embed. That is no reason not to load it."""

    def check(self) -> None:
        if self.fault is not None:
            raise ModelError(self.fault)
        if self.mode not in _WEIGHTS:
            raise ModelError(
                f"the model's files ask for the pooling {self.mode!r}, which is not supported; "
                f"choose a model with one of {', '.join(_WEIGHTS)}"
            )

    def weights(self, tokens: int) -> list[float]:
        """The embedding is the sum of as many of the last hidden states, times these."""
        return _WEIGHTS[self.mode](tokens)


def from_gguf(metadata: Callable[[str], Mapping[str, Any] | None]) -> Pooling:
    """`metadata` gives the file's keys that start with a text."""

    def value(key: str, default: Any = None) -> Any:
        return (metadata(key) or {}).get(key, default)

    number = str(value(f"{value('general.architecture')}.pooling_type", 0))
    return Pooling(_GGUF_MODES.get(number, number), value("tokenizer.ggml.add_eos_token") is True)


def from_folder(folder: Path) -> Pooling:
    try:
        # A tokenizer.json has the end token in its own rules.
        is_whole = (folder / "tokenizer.json").exists()
        config = {} if is_whole else side_files.read_json(folder / "tokenizer_config.json")
        return Pooling(_mode(folder), config.get("add_eos_token") is True)
    except ModelError as error:
        return Pooling(fault=str(error))


def _mode(folder: Path) -> str:
    modules = _modules(folder / "modules.json")
    if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise ModelError(
            f"{folder / 'modules.json'} has a {min(others)} module, which is not supported; "
            "choose a model that only pools and normalises its hidden states"
        )
    file = folder / modules.get("Pooling", "1_Pooling") / "config.json"
    config = side_files.read_json(file)
    flags = (key.removeprefix(_FLAG) for key in config if key.startswith(_FLAG) and config[key])
    modes = config.get("pooling_mode") or [_FLAGGED_MODES.get(flag, flag) for flag in flags]
    if not modes and (config or "Pooling" in modules):
        raise ModelError(f"{file} is missing, or names no pooling; download the model again")
    return ("+".join(map(str, modes)) if isinstance(modes, list) else str(modes)) or Pooling.mode


def _modules(file: Path) -> dict[str, str]:
    """The folder of each of sentence-transformers' steps, by the name of its class."""
    try:
        listed = json.loads(side_files.read_text(file) or "[]")
        return {it["type"].rpartition(".")[2]: str(it["path"]) for it in listed}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ModelError(f"{file} is not a valid list of modules; download it again") from error
