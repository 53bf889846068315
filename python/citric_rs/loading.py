"""From a model's name to an `LLM`."""

from __future__ import annotations

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from citric_rs import _core, environment, hub, progress, seeds, templates
from citric_rs.errors import ModelError
from citric_rs.llm import LLM
from citric_rs.params import flag, integer

if TYPE_CHECKING:
    from citric_rs.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def load(
    model: str | os.PathLike[str],
    *,
    weights: Literal["auto", "q4", "q8", "f32"] = "auto",
    head: Literal["auto", "sketch", "exact"] = "auto",
    kv: Literal["auto", "int8", "f16"] = "auto",
    kv_budget: int | None = None,
    prefix_cache: bool = True,
    threads: int | None = None,
    context: int | None = None,
    revision: str | None = None,
    chat_template: str | None = None,
    pre_tokenizer: str | None = None,
    sketch_candidates: int | None = None,
    checkpoint: None = None,
) -> LLM:
    """Loads a model, downloading and packing it on first use.

    Args:
        model: A hub name, `owner/repo:file.gguf`, a folder, a file, or one of the aliases
            `gemma3t`, `gemma`, `gemma4` and `bitnet`. An existing path wins over a name.
        weights: What float weights become. "auto" keeps ternary values exactly and makes the
            rest 4-bit; "f32" is the unrounded reference mode.
        head: Whether to score the vocabulary with a sketch first, or all of it exactly.
        kv: The number type of the KV cache.
        kv_budget: The most bytes for the KV cache; by default a share of the free memory.
        prefix_cache: Whether requests reuse the work on prefixes seen before.
        threads: By default CITRIC_THREADS, or the physical cores that this process may use.
        context: The most tokens of prompt and reply; by default the model's own limit.
        revision: A branch, tag or commit of the hub repository.
        chat_template: Jinja source to use in place of the model's template.
        pre_tokenizer: Overrides `tokenizer.ggml.pre` of a GGUF file.
        sketch_candidates: How many tokens the sketch passes on for exact scoring.
        checkpoint: Not supported; anything but None is refused.
    """
    if checkpoint is not None:
        raise ModelError("QTEA checkpoints are not supported by this version; leave it out")
    options = {
        "weights": weights,
        "head": head,
        "kv": kv,
        "kv_budget": kv_budget,
        "prefix_cache": prefix_cache,
        "threads": environment.threads() if threads is None else threads,
        "context": context,
        "sketch_candidates": sketch_candidates,
    }
    for name in ("kv_budget", "threads", "context", "sketch_candidates"):
        if options[name] is not None:
            options[name] = integer(name, options[name])
    flag("prefix_cache", prefix_cache)

    path = hub.resolve(model, revision)
    llm = _open(path, options, chat_template, pre_tokenizer)
    _return_freed_memory()
    logger.info("loaded %s: %s", path, llm.info)
    return llm


def _open(
    path: Path, options: dict[str, Any], chat_template: str | None, pre_tokenizer: str | None
) -> LLM:
    source = _core.Checkpoint(path)
    config = source.config()

    # The engine loads without the GIL, which leaves it to the tokenizer.
    with ThreadPoolExecutor(1, "citric-tokenizer") as executor, progress.bars() as report:
        text = executor.submit(_load_tokenizer, path, source, pre_tokenizer)

        def seed_prompts() -> list[list[int]]:
            tokenizer, template = text.result()
            prompts = [] if tokenizer is None else seeds.prompts(tokenizer, template)
            return [ids for ids in prompts if max(ids) < config["vocab_size"]]

        engine = _core.Engine(
            source,
            cache_dir=environment.cache_dir(),
            seed_prompts=seed_prompts,
            progress=report,
            **options,
        )
        try:
            tokenizer, template = text.result()
        except BaseException:
            engine.close()
            raise
    return LLM(engine, tokenizer, chat_template or template, config["stop_tokens"])


def _load_tokenizer(
    path: Path, source: _core.Checkpoint, pre_tokenizer: str | None
) -> tuple[Tokenizer | None, str | None]:
    """A model's tokenizer and its chat template."""
    from citric_rs import gguf_vocab, tokenizer

    if (metadata := source.metadata()) is not None:
        found = gguf_vocab.from_metadata(metadata, pre_tokenizer=pre_tokenizer)
    elif pre_tokenizer is not None:
        raise ModelError(f"pre_tokenizer is for GGUF files, and {path} is not one")
    else:
        config = source.config()
        # Gemma needs BOS, although some of its tokenizer files do not add it.
        bos = config["bos_token"] if config["architecture"].startswith("gemma") else None
        found = tokenizer.from_folder(path if path.is_dir() else path.parent, bos=bos)
    if found is None:
        return None, None
    return found, templates.choose(found, (metadata or {}).get("general.architecture", ""))


def _return_freed_memory() -> None:
    """Parsing Gemma's tokenizer frees 200 MB in small pieces, which glibc would keep."""
    with suppress(ImportError, OSError, AttributeError, TypeError):  # Some other C library.
        import ctypes

        ctypes.CDLL(None).malloc_trim(0)
