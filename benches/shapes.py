"""Loads and decodes published configs at full size, with random weights.

    python benches/shapes.py CONFIG.json... [--scratch FOLDER] [--head exact]

Each model is written as its makers publish it, run in a new process with an empty cache and again
with a full one, and deleted. The largest needs 22 GB of disk.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import click
import numpy as np
from numpy.typing import NDArray

import citric_rs

Config = dict[str, Any]
Head = Literal["auto", "exact"]
Tensor = tuple[str, tuple[int, ...], NDArray[Any]]
"""A name, a shape, and values to repeat until the shape is full."""

DTYPES = {"uint16": "BF16", "float32": "F32", "uint8": "U8"}
PROMPT_TOKENS, NEW_TOKENS = 32, 16
ANONYMOUS_LIMIT = 8e9


def shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """The tensors as `transformers` lays them out, with any for images and sound."""
    import torch
    import transformers

    keys = {key: value for key, value in config.items() if key != "quantization_config"}
    if "weight_bits" in keys:
        keys["model_type"] = "bitnet"
    parsed = transformers.AutoConfig.for_model(**keys)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(parsed)  # type: ignore[no-untyped-call]
    found = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    if parsed.tie_word_embeddings:
        del found["lm_head.weight"]
    return found


def tensors(config: Config) -> Iterator[Tensor]:
    has_masters, is_packed = "weight_bits" in config, "quantization_config" in config
    rng = np.random.default_rng(0)

    def stored(values: NDArray[Any]) -> NDArray[Any]:
        floats = values.astype(np.float32)
        return floats if has_masters else (floats.view(np.uint32) >> 16).astype(np.uint16)

    # A prime count, so that no two rows are alike.
    count = 4_000_037
    weights, ones = stored(rng.normal(0, 0.02, count)), stored(np.ones(count))
    four_trits = (rng.integers(0, 3, (count, 4)) @ [1, 4, 16, 64]).astype(np.uint8)
    for name, shape in shapes(config).items():
        if has_masters:
            name = name.replace("attn_sub_norm", "inner_attn_ln")
            name = name.replace("ffn_sub_norm", "ffn_layernorm")
        if is_packed and name.endswith("_proj.weight"):
            yield name, (shape[0] // 4, shape[1]), four_trits
            yield f"{name}_scale", (1,), stored(np.array([0.02]))
        else:
            yield name, shape, weights if len(shape) == 2 or name.endswith(".bias") else ones


def write(config: Config, folder: Path) -> int:
    """Returns the size of the weights' file."""
    (folder / "config.json").write_text(json.dumps(config))
    listed = list(tensors(config))
    header, end = {}, 0
    for name, shape, values in listed:
        start, end = end, end + math.prod(shape) * values.itemsize
        dtype = DTYPES[values.dtype.name]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for index, (_, shape, values) in enumerate(listed):
            values = values[index % len(values) :]
            for left in range(math.prod(shape), 0, -len(values)):
                file.write(values[:left].data)
        return file.tell()


def status(key: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(key))


def run(folder: Path, head: Head) -> dict[str, Any]:
    """Linux keeps no peak of anonymous memory, so a thread samples it."""
    anonymous = [0]

    def watch() -> None:
        while True:
            anonymous.append(status("RssAnon"))
            time.sleep(0.05)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    with citric_rs.load(folder, head=head) as llm:
        seconds, resident = time.perf_counter() - start, status("VmRSS")
        prompt = list(range(1000, 1000 + PROMPT_TOKENS))
        reply = llm.generate(prompt, max_tokens=NEW_TOKENS, ignore_eos=True, seed=0, speculate=0)
        if len(reply.token_ids) != NEW_TOKENS:
            raise SystemExit(f"{len(reply.token_ids)} tokens were decoded, not {NEW_TOKENS}")
        return dict(llm.info) | {
            "seconds": seconds,
            "resident": resident,
            "anonymous": max(*anonymous, status("RssAnon")),
            "rate": (NEW_TOKENS - 1) / reply.stats.decode_seconds,
        }


def run_apart(folder: Path, head: Head) -> dict[str, Any]:
    environment = os.environ | {"CITRIC_CACHE": str(folder / "cache")}
    command = [sys.executable, __file__, "--head", head, "--run", str(folder)]
    output = subprocess.check_output(command, env=environment)
    return dict(json.loads(output))


@click.command(help=__doc__)
@click.argument("configs", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--scratch", type=click.Path(exists=True, path_type=Path), help="For the models.")
@click.option("--head", type=click.Choice(["auto", "exact"]), default="auto", show_default=True)
@click.option("--run", "written", type=click.Path(path_type=Path), hidden=True)
def main(configs: tuple[Path, ...], scratch: Path | None, head: Head, written: Path | None) -> None:
    if written is not None:
        click.echo(json.dumps(run(written, head)))
        return
    click.echo(
        "| Shape | File, GB | Bits | Weights, GB | Resident, GB | Peak anonymous, GB "
        "| First load, s | Next load, s | Decode, tok/s |\n|---|" + "---:|" * 8
    )
    for path in configs:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            file_bytes = write(json.loads(path.read_text()), Path(folder))
            cold, warm = run_apart(Path(folder), head), run_apart(Path(folder), head)
        resident, anonymous = (max(cold[key], warm[key]) for key in ("resident", "anonymous"))
        click.echo(
            f"| {path.stem} | {file_bytes / 1e9:.2f} | {cold['bits_per_weight']:.2f} "
            f"| {cold['weight_bytes'] / 1e9:.2f} | {resident / 1e9:.2f} | {anonymous / 1e9:.2f} "
            f"| {cold['seconds']:.1f} | {warm['seconds']:.1f} | {warm['rate']:.1f} |"
        )
        if resident > 1.15 * cold["weight_bytes"] + 200e6 or anonymous > ANONYMOUS_LIMIT:
            raise SystemExit(f"{path.stem} takes too much memory")


if __name__ == "__main__":
    main()
