"""From a float model to a packed folder, one layer at a time."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from citric_rs import __version__, _core
from citric_rs.errors import ModelError, RequestError
from citric_rs.evaluate import perplexity
from citric_rs.evaluate.scorers import open_scorer
from citric_rs.quantize import allocation, folder, passes, qtea, ternary, uniform
from citric_rs.quantize import calibration as texts
from citric_rs.sources.source import Name, Source
from citric_rs.support import environment
from citric_rs.support.converters import integer
from citric_rs.support.progress import Progress, silent
from citric_rs.support.tensor_files import Tensor

_WEIGHTS = ("q4", "q8", "qtea", "ternary")
_LEAST_BITS, _MOST_BITS = 1.58, 3.4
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


def convert(
    model: Name,
    output: Name,
    *,
    weights: Literal["q4", "q8", "qtea", "ternary"],
    bits: float | None = None,
    calibration: Name | None = None,
    windows: int = 48,
    window_tokens: int = 512,
    revision: str | None = None,
    threads: int | None = None,
    progress: Progress = silent,
) -> Report:
    """Writes a self-contained packed model. The same call again resumes an interrupted one.

    Args:
        model: A float model in safetensors, named as for `load`.
        output: A folder that does not exist yet, or is empty.
        weights: The method.
        bits: For "ternary", the most bits a weight. By default each weight gets one trit.
        calibration: A text or JSON Lines file. By default the model samples its own text.
        windows: How many windows of `window_tokens` to calibrate on.
    """
    _check(weights, bits, windows, window_tokens)
    output = Path(output).expanduser().resolve()
    folder.refuse_existing(output)
    source = Source.open(model, revision)
    if source.adapter is not None:
        raise ModelError(
            f"{os.fspath(model)} is an adapter; load it as it is, which merges and packs it, or "
            "convert the result of PEFT's merge_and_unload"
        )
    if source.weights.config()["has_experts"]:
        raise ModelError(
            f"{os.fspath(model)} is a mixture of experts, of which each sees too little text to "
            "be calibrated; load it as it is, which packs it, or use a GGUF file"
        )
    tensors = source.weights.float_tensors()
    if tensors is None:
        raise ModelError(
            f"{os.fspath(model)} is quantised already, or a GGUF file; "
            "convert its float original in safetensors"
        )
    matrices = source.weights.matrices()
    if weights == "ternary" and max(matrix.shape[1] for matrix in matrices) > ternary.MOST_COLUMNS:
        raise ModelError(
            f"ternary matrices have at most {ternary.MOST_COLUMNS} columns; use qtea or q4"
        )
    threads = threads or environment.threads() or _core.cpu()["threads"]
    count, length = (
        windows + _HELD_OUT_WINDOWS,
        min(window_tokens, source.weights.config()["context"]),
    )
    given = (
        None
        if calibration is None
        else texts.from_file(source, Path(calibration).expanduser(), count, length)
    )

    facts = {"weights": weights, "bits": bits, "windows": windows, "window_tokens": length}
    job = facts | {
        "model": source.weights.fingerprint(),
        "calibration": hashlib.sha256(repr(given).encode()).hexdigest(),
        "citric-rs version": __version__,
    }
    with folder.building(output, job) as target, threadpool_limits(threads):
        ids = given or target.remember(
            "samples", lambda: texts.from_samples(source, count, length, threads, progress)
        )
        seen, held_out = ids[:windows], ids[windows:]
        runner = _core.LayerRunner(
            source.weights, cache_dir=environment.cache_dir(), threads=threads
        )
        worker: passes.Pass
        if weights == "qtea":
            worker = passes.Layerwise(runner, seen, qtea.quantise)
        elif weights == "ternary":
            plan = target.remember(
                "plan", lambda: allocation.plan(runner, matrices, seen, bits, progress)
            )
            widths = {role: tuple(its) for role, its in plan.items()}
            worker = passes.Compensating(runner, seen, partial(ternary.quantise, widths))
        else:
            worker = passes.Compensating(runner, seen, partial(uniform.quantise, int(weights[1])))
        _write_layers(runner, worker, target, progress)
        del worker
        target.write("shared", list(_shared(tensors, matrices)))
        target.finish(source.folder, facts)

    def held_out_perplexity(path: Path) -> float:
        with open_scorer(path, threads=threads) as scorer:
            return perplexity.measure(scorer, held_out, progress=progress)["perplexity"]

    summary = _core.Checkpoint(output).summary()
    return Report(
        source_bytes=source.weights.summary()["file_bytes"],
        bytes=summary["file_bytes"],
        bits_per_weight=summary["bits_per_weight"],
        perplexity_before=held_out_perplexity(source.path),
        perplexity_after=held_out_perplexity(output),
    )


def _check(weights: str, bits: float | None, windows: int, window_tokens: int) -> None:
    if weights not in _WEIGHTS:
        raise RequestError(f"weights must be one of {', '.join(_WEIGHTS)}, not {weights!r}")
    if bits is not None and weights != "ternary":
        raise RequestError(
            f"bits is for ternary weights; {weights} has a fixed size, so leave it out"
        )
    if bits is not None and not _LEAST_BITS <= bits <= _MOST_BITS:
        raise RequestError(
            f"bits must be from {_LEAST_BITS} to {_MOST_BITS}, not {bits}; above that, use q4"
        )
    if integer("windows", windows) < 1 or integer("window_tokens", window_tokens) < 2:
        raise RequestError("calibration needs at least one window, of at least two tokens")


def _write_layers(
    runner: _core.LayerRunner, worker: passes.Pass, target: folder.PartialFolder, progress: Progress
) -> None:
    first, states = target.saved_states()
    for stream, its in zip(worker.streams, states, strict=False):
        stream.restart(first, its)
    for layer in range(first, len(runner)):
        progress("Quantising", layer, len(runner))
        tensors = [
            Tensor.of(name.removesuffix("weight") + end, array)
            for name, rounded in worker.quantise(layer).items()
            for end, array in rounded.tensors.items()
        ]
        # Version 1 of the format calls a layer's file a block.
        target.write(f"block-{layer:03}", tensors)
        if runner.can_start_at(layer + 1):
            target.save_states(layer + 1, [stream.states() for stream in worker.streams])
    progress("Quantising", len(runner), len(runner))


def _shared(tensors: Sequence[_core.Matrix], matrices: Sequence[_core.Matrix]) -> Iterator[Tensor]:
    """All that no layer's file holds: vectors as they are, and other matrices at 8 bits."""
    written = {matrix.name for matrix in matrices if passes.is_calibrated(matrix)}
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
