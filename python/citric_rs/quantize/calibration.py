"""The text that a conversion is calibrated on: the user's, or the model's own samples."""

from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import numpy as np

import citric_rs
from citric_rs.chat.format import ChatFormat
from citric_rs.chat.prompt import encode_chat
from citric_rs.errors import RequestError
from citric_rs.sources import seeds
from citric_rs.sources.source import Source
from citric_rs.support import text_files
from citric_rs.support.progress import Progress

# Windows are spread over at most this many times their own length, however long the file is.
_SPREAD = 32
_CHUNK_CHARACTERS = 1 << 18


FEWEST_WINDOWS, _USUAL_WINDOWS = 48, 128
_OPENERS_PER_WINDOW, _MOST_OPENERS = 32, 512
_TOKENS_PER_COLUMN = 8
# A token carries about 16 bytes from layer to layer for each of its hidden dimensions.
_MOST_HIDDEN_VALUES = 1 << 28


def usual_windows(source: Source, length: int) -> int:
    """A matrix with more columns needs more text, or its fit learns the text by heart."""
    widest = max(matrix.shape[1] for matrix in source.weights.matrices())
    wanted = max(_TOKENS_PER_COLUMN * widest // length, _USUAL_WINDOWS)
    most = _MOST_HIDDEN_VALUES // source.weights.config()["hidden_size"] // length
    return max(min(wanted, most), FEWEST_WINDOWS)


def openers(source: Source, windows: int) -> list[int]:
    """Tokens to calibrate on at a text's first position, where the windows have too few.

    A model turns the token there into an attention sink, by a path that no other position takes. If
    rounding breaks that path for some token, every text that starts with it is ruined.
    """
    tokenizer, template = source.read_tokenizer()
    if tokenizer is None or tokenizer.bos is not None:
        return []
    vocab_size = source.weights.config()["vocab_size"]
    usual = [ids[0] for ids in seeds.usable_prompts(tokenizer, template, vocab_size)]
    others = np.random.default_rng(0).integers(vocab_size, size=_MOST_OPENERS).tolist()
    return [*usual, *others][: min(_OPENERS_PER_WINDOW * windows, _MOST_OPENERS)]


def from_file(source: Source, file: Path, fewest: int, most: int, length: int) -> list[list[int]]:
    """Disjoint windows, evenly spread and in the file's order."""
    tokenizer = source.tokenizer
    start = [] if tokenizer.bos is None else [tokenizer.bos]
    own = length - len(start)
    ids = list(islice(_tokens(source, file), _SPREAD * most * length))
    count = max(min(len(ids) // own, most), fewest)
    if len(ids) < count * own:
        raise RequestError(
            f"{file} has {len(ids):,} tokens, and {count} windows of {length} (those held out "
            f"among them) need {count * own:,}. Give more text, or lower --windows"
        )
    return [start + ids[index * (len(ids) // count) :][:own] for index in range(count)]


def _tokens(source: Source, file: Path) -> Iterator[int]:
    tokenizer = source.tokenizer
    if not text_files.is_json_lines(file):
        chunk = ""
        for line in text_files.lines(file):
            chunk += line
            if len(chunk) > _CHUNK_CHARACTERS:
                yield from tokenizer.encode(chunk, False)
                chunk = ""
        yield from tokenizer.encode(chunk, False)
        return
    _, template = source.read_tokenizer()
    for number, record in text_files.records(file):
        match record:
            case str(text) | {"text": str(text)} | {"prompt": str(text)}:
                yield from tokenizer.encode(text + "\n\n", False)
            case {"messages": list(messages)} if template is not None:
                yield from encode_chat(
                    ChatFormat.of(template, tokenizer),
                    tokenizer,
                    messages,
                    {"add_generation_prompt": False},
                )
            case _:
                raise RequestError(
                    f'{file}, line {number}, needs a "text", '
                    'or "messages" for a model with a chat template'
                )


def from_samples(
    source: Source, count: int, length: int, threads: int, progress: Progress
) -> list[list[int]]:
    """What the model writes at temperature 1, from fixed openings and seeds."""
    config = source.weights.config()
    prompts = seeds.usable_prompts(*source.read_tokenizer(), config["vocab_size"])
    prompts = [ids[-(length // 2) :] for ids in prompts]
    if not prompts:
        prompts = np.random.default_rng(0).integers(config["vocab_size"], size=(count, 1)).tolist()
    windows = [list(prompt) for prompt in islice(cycle(prompts), count)]
    with citric_rs.load(source.path, head="exact", threads=threads, prefix_cache=False) as llm:
        requests = [
            llm.engine.submit(
                prompt,
                max_tokens=length - len(prompt),
                temperature=1.0,
                top_k=0,
                seed=seed,
                speculate=0,
            )
            for seed, prompt in enumerate(windows)
        ]
        for window, request in zip(windows, requests, strict=True):
            while len(window) < length and (update := request.wait()):
                window += update.token_ids
                progress(
                    "Sampling text",
                    sum(its.stats()["generated_tokens"] for its in requests),
                    count * length,
                )
    return windows
