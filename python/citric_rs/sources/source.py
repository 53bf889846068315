"""A model's files, found and opened but not loaded."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from citric_rs import _core
from citric_rs.chat import templates
from citric_rs.errors import ModelError
from citric_rs.sources import adapters, hub, pooling, recommended
from citric_rs.support import side_files

if TYPE_CHECKING:
    from citric_rs.text.tokenizer import Tokenizer

Name = str | os.PathLike[str]


@dataclass(frozen=True)
class Source:
    path: Path
    """What the model's name stands for, which may be an adapter."""
    weights: _core.Checkpoint
    pre_tokenizer: str | None = None
    base: Path | None = None
    """The model that an adapter was merged into."""
    adapter: Path | None = None
    """That adapter's folder."""

    @classmethod
    def open(
        cls,
        model: Name,
        revision: str | None = None,
        checkpoint: Name | None = None,
        pre_tokenizer: str | None = None,
        adapter: Name | None = None,
    ) -> Source:
        """The arguments are those of `load`."""
        overlay = None if checkpoint is None else hub.resolve_checkpoint(checkpoint)
        path = hub.resolve(model, revision)
        is_adapter = adapters.folder_of(path) is not None
        if is_adapter + (adapter is not None) + (overlay is not None) > 1:
            raise ModelError(
                f"only one adapter or checkpoint can be laid over a model, and {model} would get "
                f"more; give one, or for an adapter, {adapters.MERGE_IT}"
            )
        if is_adapter or adapter is not None:
            from citric_rs.sources import lora

            found = adapters.Adapter.open(path if adapter is None else adapters.resolve(adapter))
            if not is_adapter:
                found.check_base(model)
            base = found.resolve_base() if is_adapter else path
            return cls(path, lora.merge(base, found), pre_tokenizer, base, found.folder)
        if overlay is None:
            return cls(path, _core.Checkpoint(path), pre_tokenizer)
        from citric_rs.sources import qtea_checkpoint

        return cls(path, qtea_checkpoint.lay_over(path, overlay), pre_tokenizer)

    @property
    def folder(self) -> Path:
        """Where the config is."""
        path = self.base or self.path
        return path if path.is_dir() else path.parent

    def read_tokenizer(self) -> tuple[Tokenizer | None, str | None]:
        """The model's tokenizer and its chat template."""
        from citric_rs.text import folder_vocab, gguf_vocab

        if (metadata := self.weights.metadata()) is not None:
            found = gguf_vocab.from_metadata(metadata, pre_tokenizer=self.pre_tokenizer)
        elif self.pre_tokenizer is not None:
            raise ModelError(f"pre_tokenizer is for GGUF files, and {self.path} is not one")
        else:
            config = self.weights.config()
            bos = config["bos_token"] if config["needs_bos"] else None
            read = partial(folder_vocab.from_folder, bos=bos, vocab_size=config["vocab_size"])
            # A fine-tune often brings a chat template and an end token of its own.
            found = (read(self.adapter) if self.adapter else None) or read(self.folder)
        if found is None:
            return None, None
        return found, templates.choose(found, (metadata or {}).get("general.architecture", ""))

    def is_base_model(self, tokenizer: Tokenizer | None, template: str | None) -> bool:
        """Whether the files show that the model was not trained to chat.

        The arguments are what `read_tokenizer` gave.
        """
        if tokenizer is None or template is None:
            return True
        if not templates.is_borrowed(template, tokenizer):
            return False
        if self.weights.metadata("general.") is not None:
            return True
        # Citric's own models are chat models, which it downloads without the tokenizer's config.
        is_citric = any((self.folder / name).is_file() for name in hub.CITRIC_WEIGHTS)
        return (self.folder / "tokenizer_config.json").is_file() and not is_citric

    def end_tokens(self, tokenizer: Tokenizer | None, template: str | None) -> list[int]:
        """The ids at which a reply ends, in chats laid out by `template`.

        Fine-tunes often leave their base model's id in the configs. Their own shows only as the
        tokenizer's EOS, or as the control token with which the template ends a turn.
        """
        config = self.weights.config()
        ends: set[int | None] = set(config["stop_tokens"])
        if tokenizer is not None:
            names = tokenizer.named_tokens.keys() & {"eos_token", "eot_token", "eom_token"}
            ends |= {tokenizer.token_id(tokenizer.named_tokens[name]) for name in names}
            written = (end for end in _core.Checkpoint.END_TOKENS if end in (template or ""))
            ends |= set(map(tokenizer.control_id, written))
        return sorted(id_ for id_ in ends if id_ is not None and id_ < config["vocab_size"])

    def recommended_sampling(self) -> dict[str, Any]:
        if (metadata := self.weights.metadata("general.sampling.")) is not None:
            return recommended.from_gguf(metadata)
        config = side_files.read_json(self.folder / "generation_config.json")
        return recommended.from_generation_config(config)

    def pooling(self) -> pooling.Pooling:
        if self.weights.metadata("general.architecture") is not None:
            return pooling.from_gguf(self.weights.metadata)
        return pooling.from_folder(self.folder)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """For work that cannot do without one."""
        found, _ = self.read_tokenizer()
        if found is None:
            raise ModelError(
                f"reading text needs a tokenizer; put a tokenizer.json in {self.folder}"
            )
        return found
