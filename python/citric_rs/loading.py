"""From a model's name to an `LLM`."""

from __future__ import annotations

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Literal

from citric_rs import _core
from citric_rs.llm import LLM
from citric_rs.sources import drafts, seeds
from citric_rs.sources.source import Source
from citric_rs.support import environment, progress
from citric_rs.support.converters import boolean, integer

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
    checkpoint: str | os.PathLike[str] | None = None,
    storage: Literal["auto", "memory", "mapped"] = "auto",
    draft: str | os.PathLike[str] | None = "auto",
    adapter: str | os.PathLike[str] | None = None,
) -> LLM:
    """Loads a model, downloading and packing it on first use.

    Args:
        model: A hub name, `owner/repo:Q4_K_M`, `owner/repo:file.gguf`, a folder, a file, or one of
            the aliases `gemma3t`, `gemma`, `gemma4` and `bitnet`. A path wins over a name.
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
        checkpoint: A QTEA file to lay over the model: a path, or `owner/repo:file.pt`.
        storage: Whether the weights are laid out in memory, or mapped from a file in the cache.
            "auto" maps a model that does not fit, and a large one if that is as fast.
        draft: What to draft tokens with, named as `model` is: a smaller model of the same
            vocabulary, or a draft head. "auto" takes the model's own multi-token head, if it has
            one. With None, drafts come from the text alone. No choice changes a token.
        adapter: A LoRA adapter from PEFT, as a folder or a hub name, to merge into the model.
            An adapter that is given as `model` is merged into the base model that it names.
    """
    options: dict[str, Any] = {
        "weights": weights,
        "head": head,
        "kv": kv,
        "kv_budget": kv_budget,
        "prefix_cache": prefix_cache,
        "threads": environment.threads() if threads is None else threads,
        "context": context,
        "sketch_candidates": sketch_candidates,
        "storage": storage,
    }
    for name in ("kv_budget", "threads", "context", "sketch_candidates"):
        if options[name] is not None:
            options[name] = integer(name, options[name])
    boolean("prefix_cache", prefix_cache)

    source = Source.open(model, revision, checkpoint, pre_tokenizer, adapter)
    options["draft"] = drafts.choose(source, draft)
    llm = _start(source, options, chat_template, os.fspath(model))
    _return_freed_memory()
    logger.info("loaded %s: %s", source.path, llm.info)
    return llm


def _start(source: Source, options: dict[str, Any], chat_template: str | None, name: str) -> LLM:
    config, sampling = source.weights.config(), source.recommended_sampling()
    if options["head"] == "auto" and config.get("has_head") is False:
        options["head"] = "exact"  # A sketch would be built for nothing.

    # The engine loads without the GIL, which leaves it to the tokenizer.
    with ThreadPoolExecutor(1, "citric-tokenizer") as executor, progress.bars() as report:
        text = executor.submit(source.read_tokenizer)

        def seed_prompts() -> list[list[int]]:
            return seeds.usable_prompts(*text.result(), config["vocab_size"])

        engine = _core.Engine(
            source.weights,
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
    return LLM(
        engine,
        tokenizer,
        chat_template or template,
        source.end_tokens(tokenizer, chat_template or template),
        tool_template=None if chat_template or tokenizer is None else tokenizer.tool_template,
        is_base_model=not chat_template and source.is_base_model(tokenizer, template),
        recommended_sampling=sampling,
        pooling=source.pooling(),
        name=name,
    )


def _return_freed_memory() -> None:
    """Parsing Gemma's tokenizer frees 200 MB in small pieces, which glibc would keep."""
    with suppress(ImportError, OSError, AttributeError, TypeError):  # Some other C library.
        import ctypes

        ctypes.CDLL(None).malloc_trim(0)
