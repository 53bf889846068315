"""The flags that several commands share."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import click

import citric_rs
from citric_rs.sources.source import Source

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

Callback = Callable[..., None]


@dataclass
class ModelChoice:
    """What `-m` and the load flags ask for."""

    name: str | None
    options: dict[str, Any]
    """Keyword arguments of `load`; only those that the user gave."""

    def with_argument(self, name: str | None) -> "ModelChoice":
        """Takes the model from a positional argument, if there is one."""
        if name is not None and self.name not in (None, name):
            raise click.UsageError(f"two models were given: {name} and -m {self.name}")
        return self if name is None else ModelChoice(name, self.options)

    @property
    def model(self) -> str:
        return DEFAULT_MODEL if self.name is None else self.name

    def source(self) -> Source:
        names = ("revision", "checkpoint", "pre_tokenizer", "adapter")
        return Source.open(self.model, *map(self.options.get, names))

    def load(self, **defaults: Any) -> citric_rs.LLM:
        return citric_rs.load(self.model, **(defaults | self.options))


def byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d{1,30}(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", text.upper())
    if match is None:
        raise click.BadParameter(f"{text!r} is no size; write one like 500MB or 2GiB")
    power = "KMGT".index(match[2]) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


_LOAD_FLAGS: dict[str, Any] = {
    "--weights": {
        "type": click.Choice(["auto", "q4", "q8", "f32"]),
        "help": "What float weights become.",
    },
    "--head": {"type": click.Choice(["auto", "sketch", "exact"]), "help": "The vocabulary head."},
    "--sketch-candidates": {
        "type": click.IntRange(1),
        "metavar": "N",
        "help": "A fixed shortlist for the sketch, which can miss the right token.",
    },
    "--kv": {"type": click.Choice(["auto", "int8", "f16"]), "help": "The KV cache's type."},
    "--kv-budget": {"type": byte_count, "metavar": "SIZE", "help": "The KV cache's limit."},
    "--storage": {
        "type": click.Choice(["auto", "memory", "mapped"]),
        "help": "Hold the weights in memory, or map them from the cache.",
    },
    "--draft": {
        "metavar": "MODEL",
        "help": "A smaller model of the same vocabulary or a draft head, to draft with; or none.",
    },
    "--threads": {"type": click.IntRange(1), "metavar": "N", "help": "Default: physical cores."},
    "--context": {"type": click.IntRange(1), "metavar": "N", "help": "Default: the model's own."},
    "--adapter": {"metavar": "LORA", "help": "A PEFT folder or hub name, to merge into the model."},
    "--checkpoint": {"metavar": "FILE", "help": "A QTEA file to lay over the model."},
    "--revision": {"help": "A branch, tag or commit on the hub."},
    "--pre-tokenizer": {"metavar": "NAME", "help": "Overrides a GGUF file's tokenizer.ggml.pre."},
}


def model_options(command: Callback) -> Callback:
    """Adds `-m` and the load flags, and passes them on as one `choice`."""

    @functools.wraps(command)
    def gather(model: str | None, **arguments: Any) -> None:
        flags = {name: arguments.pop(name) for name in map(_parameter_name, _LOAD_FLAGS)}
        command(choice=ModelChoice(model, given(flags)), **arguments)

    decorated: Callback = gather
    for flag, settings in reversed(_LOAD_FLAGS.items()):
        decorated = click.option(flag, **settings)(decorated)
    return model_option(decorated)


model_option = click.option(
    "-m",
    "--model",
    metavar="MODEL",
    help=f"A hub name, owner/repo:Q4_K_M, path or alias. Default: {DEFAULT_MODEL}.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def given(values: dict[str, Any]) -> dict[str, Any]:
    """Drops the flags that were left out, so that the library's own defaults apply."""
    return {name: value for name, value in values.items() if value not in (None, ())}


def _parameter_name(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")
