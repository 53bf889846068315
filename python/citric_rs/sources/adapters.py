"""A PEFT adapter's folder: finding it, and what its config says."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from citric_rs.errors import ModelError
from citric_rs.sources import hub
from citric_rs.support import side_files
from citric_rs.support.converters import shown

WEIGHTS = hub.ADAPTER_WEIGHTS
MERGE_IT = "merge it with PEFT's merge_and_unload, and load the result"

# The type of each key that is read. Any key outside these tables must be empty or false.
_READ_KEYS: dict[str, type | tuple[type, ...]] = {
    "base_model_name_or_path": str,
    "revision": str,
    "lora_alpha": (int, float),
    "alpha_pattern": dict,
    "use_rslora": bool,
    "use_dora": bool,
    "target_modules": (list, str),
}
# These concern training, or the tensors show what they say.
_OTHER_KEYS = (
    *("auto_mapping", "bias", "ensure_weight_tying", "eva_config", "exclude_modules"),
    *("inference_mode", "layers_pattern", "layers_to_transform", "lora_dropout", "megatron_core"),
    *("modules_to_save", "peft_version", "qalora_group_size", "r", "rank_pattern"),
)
_ALLOWED_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": (None, "LORA"),
    "task_type": (None, "CAUSAL_LM", "FEATURE_EXTRACTION"),
    # The other ways to start an adapter, such as PiSSA's, also change the base model.
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal"),
}
_HUB_NAME = re.compile(r"[\w-][\w.-]*/(?:meta-)?([\w.-]+?)(?:-unsloth)?(?:-bnb-4bit)?")


def resolve(adapter: str | os.PathLike[str]) -> Path:
    try:
        return hub.resolve(adapter)
    except ModelError as error:
        raise ModelError(f"the adapter cannot be had: {error}") from error


def folder_of(path: Path) -> Path | None:
    """The adapter that `path` is, if any. A folder with a whole model beside one is that model."""
    if path.is_dir():
        folder, weights = path, [*path.glob("*.safetensors"), *path.glob("*.gguf")]
    else:
        folder, weights = path.parent, [path]
    has_config = os.path.isfile(folder / hub.ADAPTER_CONFIG)  # noqa: PTH113
    return folder if has_config and all(it.name.startswith("adapter") for it in weights) else None


@dataclass(frozen=True)
class Adapter:
    folder: Path
    config: Mapping[str, Any]

    @classmethod
    def open(cls, path: Path) -> Self:
        """Refuses whatever cannot be merged, as far as the config shows it."""
        folder = path if path.is_dir() else path.parent
        file = folder / hub.ADAPTER_CONFIG
        if not file.is_file() or path.suffix == ".gguf":
            raise ModelError(
                f"{path} is not a PEFT adapter; give a folder with {file.name} and {WEIGHTS}"
            )
        config = side_files.read_json(file)
        _refuse_unsupported(file, config)
        if not (folder / WEIGHTS).is_file():
            raise ModelError(f"{folder} has no {WEIGHTS}; save it with safe_serialization=True")
        return cls(folder, config)

    def resolve_base(self) -> Path:
        name = self.config.get("base_model_name_or_path")
        way_out = f"name the base as the model, with adapter={str(self.folder)!r}"
        if not name:
            raise ModelError(f"the adapter {self.folder} does not name its base model; {way_out}")
        try:
            revision = None if os.path.exists(name) else self.config.get("revision")  # noqa: PTH110
            return hub.resolve(name, revision)
        except ModelError as error:
            raise ModelError(
                f"the adapter's base model {name} cannot be had ({error}); {way_out}"
            ) from error

    def check_base(self, model: str | os.PathLike[str]) -> None:
        """A model and its fine-tunes have the same shapes, so only hub names tell them apart."""
        names = (self.config.get("base_model_name_or_path") or "", os.fspath(model))
        own, given = map(_bare_name, names)
        if own and given and own != given:
            raise ModelError(
                f"the adapter {self.folder} is for another model: {names[0]}, not {names[1]}. "
                "Load the adapter as the model; or to merge it anyway, give the model as a folder"
            )

    def scale(self, module: str, rank: int) -> float:
        """The factor on a module's `B @ A`."""
        patterns = self.config.get("alpha_pattern") or {}
        fitting = (it for key, it in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = next(fitting, self.config.get("lora_alpha", 8))
        return float(alpha / (rank**0.5 if self.config.get("use_rslora") else rank))

    def targets_in_every_layer(self) -> list[str]:
        """How the names of the modules end that it must cover, as far as that is known."""
        targets = self.config.get("target_modules")
        is_partial = self.config.get("layers_to_transform") is not None
        if not isinstance(targets, list) or is_partial or self.config.get("exclude_modules"):
            return []
        return [f".{target}" for target in targets]


def _bare_name(name: str) -> str | None:
    """A hub name without what mirrors change in it. None for a path."""
    match = _HUB_NAME.fullmatch(name.lower())
    return match[1] if match and not os.path.exists(name) else None  # noqa: PTH110


def _refuse_unsupported(file: Path, config: Mapping[str, Any]) -> None:
    # Another method has many unknown keys, and its name says more than any of them.
    for key, value in sorted(config.items(), key=lambda item: item[0] != "peft_type"):
        if key in _READ_KEYS:
            if not _is_valid(key, value):
                raise ModelError(f"{file} has {key}={shown(value)}, which is not valid; mend it")
        elif not _is_supported(key, value):
            raise ModelError(f"{file} has {key}={shown(value)}, which is not supported; {MERGE_IT}")


def _is_supported(key: str, value: Any) -> bool:
    if key in _ALLOWED_VALUES:
        return value in _ALLOWED_VALUES[key]
    return key in _OTHER_KEYS or not value


def _is_valid(key: str, value: Any) -> bool:
    if not isinstance(value, _READ_KEYS[key]):
        return value is None and key != "lora_alpha"
    if not isinstance(value, dict):
        return True
    try:
        return all(re.compile(f"({it})") and type(value[it]) in (int, float) for it in value)
    except re.error:
        return False
