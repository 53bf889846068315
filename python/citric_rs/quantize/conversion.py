"""From a float model to a packed folder, one layer at a time."""

import hashlib
import os
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from citric_rs import __version__, _core
from citric_rs.errors import ModelError, RequestError
from citric_rs.evaluate import perplexity
from citric_rs.evaluate.scorers import open_scorer
from citric_rs.quantize import calibration as texts
from citric_rs.quantize import folder, methods, passes, ternary
from citric_rs.sources.source import Name, Source
from citric_rs.support import environment
from citric_rs.support.converters import integer
from citric_rs.support.progress import Progress, silent
from citric_rs.support.tensor_files import Tensor

_HELD_OUT_WINDOWS = 4
_PIECE_ROWS = 2048


@dataclass(frozen=True)
class Report:
    source_bytes: int
    bytes: int
    bits_per_weight: float
    """Of the decoder's matrices, scales included."""
    perplexity_before: float
    perplexity_after: float
    """Through the kernels, on windows that calibration did not see."""
    kl: float
    """The mean KL divergence from the source's predictions on those windows, in nats."""


def convert(
    model: Name,
    output: Name,
    *,
    weights: Literal["mixed", "q4", "q8", "qtea", "ternary"],
    bits: float | None = None,
    calibration: Name | None = None,
    windows: int | None = None,
    window_tokens: int = 512,
    revision: str | None = None,
    threads: int | None = None,
    progress: Progress = silent,
) -> Report:
    """Writes a self-contained packed model. The same call again resumes an interrupted one.

    Args:
        model: Floats in safetensors, or an F16, BF16 or Q8_0 GGUF file, named as for `load`.
        output: A folder that does not exist yet, or is empty.
        weights: The method.
        bits: The most bits a weight: for "mixed" 2.5 to 4.5, by default 4.25, and for "ternary" up
            to 3.4, by default one trit.
        calibration: A text or JSON Lines file. By default the model samples its own text.
        windows: How many windows of `window_tokens` to calibrate on. By default 128, more for a
            wide model, and as few as 48 if the file has no more.
    """
    _check(weights, bits, windows, window_tokens)
    output = Path(output).expanduser().resolve()
    folder.refuse_existing(output)
    source = Source.open(model, revision)
    tensors = _float_tensors(source, os.fspath(model))
    matrices = list(filter(passes.is_calibrated, source.weights.matrices()))
    if weights == "ternary" and max(matrix.shape[1] for matrix in matrices) > ternary.MOST_COLUMNS:
        raise ModelError(
            f"ternary matrices have at most {ternary.MOST_COLUMNS} columns; use mixed or q4"
        )
    threads = threads or environment.threads() or _core.cpu()["threads"]
    length = min(window_tokens, source.weights.config()["context"])
    count = (windows or texts.usual_windows(source, length)) + _HELD_OUT_WINDOWS
    given = None
    if calibration is not None:
        fewest = (windows or texts.FEWEST_WINDOWS) + _HELD_OUT_WINDOWS
        given = texts.from_file(source, Path(calibration).expanduser(), fewest, count, length)
        count = len(given)

    windows = count - _HELD_OUT_WINDOWS
    facts = {"weights": weights, "bits": bits, "windows": windows, "window_tokens": length}
    identity = facts | {
        "model": source.weights.fingerprint(),
        "calibration": hashlib.sha256(repr(given).encode()).hexdigest(),
        "citric-rs version": f"{__version__}, format {folder.VERSION}",
    }
    with folder.building(output, identity) as target, threadpool_limits(threads):
        ids = given or target.remember(
            "samples", lambda: texts.from_samples(source, count, length, threads, progress)
        )
        runner = _core.LayerRunner(
            source.weights, cache_dir=environment.cache_dir(), threads=threads
        )
        shapes = {matrix.role: matrix.shape for matrix in matrices}
        workers = _core.Workers(threads)
        openers = texts.openers(source, windows)
        job = methods.Job(runner, workers, ids[:windows], openers, shapes, bits, target, progress)
        setup, written = methods.METHODS[weights](job), {matrix.name for matrix in matrices}
        _write_layers(runner, setup.layers, target, progress)
        if setup.head:
            target.write("head", _named(runner.head.name, setup.head()))
            written.add(runner.head.name)
        del setup
        target.write("shared", list(_shared(tensors, written)))
        target.finish(source, facts)
    return _report(source, output, ids[windows:], threads, progress)


def _check(weights: str, bits: float | None, windows: int | None, window_tokens: int) -> None:
    if weights not in methods.METHODS:
        raise RequestError(f"weights must be one of {', '.join(methods.METHODS)}, not {weights!r}")
    if bits is not None:
        if weights not in methods.BIT_RANGES:
            raise RequestError(
                f"bits is for ternary and mixed weights; {weights} has a fixed size, "
                "so leave it out"
            )
        least, most = methods.BIT_RANGES[weights]
        if not least <= bits <= most:
            raise RequestError(
                f"bits must be from {least} to {most} for {weights} weights, not {bits}; "
                "ternary goes lowest, then come mixed and q8"
            )
    too_few = windows is not None and integer("windows", windows) < 1
    if too_few or integer("window_tokens", window_tokens) < 2:
        raise RequestError("calibration needs at least one window, of at least two tokens")


def _float_tensors(source: Source, name: str) -> list[_core.Matrix]:
    if source.adapter is not None:
        raise ModelError(
            f"{name} is an adapter; load it as it is, which merges and packs it, or "
            "convert the result of PEFT's merge_and_unload"
        )
    if source.weights.config()["has_experts"]:
        raise ModelError(
            f"{name} is a mixture of experts, of which each sees too little text to "
            "be calibrated; load it as it is, which packs it, or use a GGUF file"
        )
    tensors = source.weights.float_tensors()
    if tensors is None:
        raise ModelError(
            f"{name} is quantised already; convert its float original, in safetensors or as an "
            "F16, BF16 or Q8_0 GGUF file"
        )
    return tensors


def _report(
    source: Source, output: Path, windows: passes.Windows, threads: int, progress: Progress
) -> Report:
    with (
        open_scorer(source.path, threads=threads) as before,
        open_scorer(output, threads=threads) as after,
    ):
        found = perplexity.measure(after, windows, perplexity.logprobs(before, windows), progress)
    summary = after.source.weights.summary()
    return Report(
        source_bytes=source.weights.summary()["file_bytes"],
        bytes=summary["file_bytes"],
        bits_per_weight=summary["bits_per_weight"],
        perplexity_before=found["against_perplexity"],
        perplexity_after=found["perplexity"],
        kl=found["kl"],
    )


def _write_layers(
    runner: _core.LayerRunner, worker: passes.Pass, target: folder.PartialFolder, progress: Progress
) -> None:
    first, states = target.saved_states()
    for stream, its in zip(worker.streams, states, strict=False):
        stream.restart(first, its)
    for layer in range(first, len(runner)):
        progress("Quantising", layer, len(runner))
        done = worker.quantise(layer).items()
        tensors = [tensor for name, rounded in done for tensor in _named(name, rounded.tensors)]
        del done
        # The format calls a layer's file a block.
        target.write(f"block-{layer:03}", tensors)
        if runner.can_start_at(layer + 1):
            target.save_states(layer + 1, [stream.states() for stream in worker.streams])
    progress("Quantising", len(runner), len(runner))


def _named(name: str, parts: Mapping[str, NDArray[Any]]) -> list[Tensor]:
    return [Tensor.of(name.removesuffix("weight") + end, array) for end, array in parts.items()]


def _shared(tensors: Sequence[_core.Matrix], written: Container[str]) -> Iterator[Tensor]:
    """All that no other file holds: vectors as they are, and matrices at 8 bits."""
    for tensor in tensors:
        rows, cols = tensor.shape
        if rows == 1:
            yield Tensor.of(tensor.name, np.ravel(tensor.read()))
        elif tensor.name not in written:
            name = tensor.name.removesuffix("weight") + "q8_0"
            yield Tensor(name, "U8", (rows, _core.row_bytes("q8_0", cols)), _q8_0_pieces(tensor))


def _q8_0_pieces(matrix: _core.Matrix) -> Iterator[NDArray[np.uint8]]:
    for start in range(0, matrix.shape[0], _PIECE_ROWS):
        yield matrix.read_q8_0(start, start + _PIECE_ROWS)
