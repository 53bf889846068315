"""Puts tiny random models through llama.cpp's converter and quantiser, and compares the logits.

It needs llama.cpp's source, and its `llama-quantize` and Python package `llama_cpp`.
"""

import importlib
import json
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

import citric_rs
import tables
from peers import output_of

sys.path.append(str(Path(__file__).parents[1] / "tests"))
tiny_models, tiny_configs, tiny_experts = (
    importlib.import_module(f"tiny_{name}") for name in ("models", "configs", "experts")
)

EXISTING = click.Path(exists=True, resolve_path=True, path_type=Path)
IDS = tiny_models.tokens(70)
TOLERANCE = 1e-4
GELU_TOLERANCE = 2e-3
"""From llama.cpp, which looks GELU up in a table of halves."""

# Tiny models carry no tokenizer, and no multi-token head, so the converter leaves those out.
CONVERT = f"""
import runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
from conversion import base, gemma, gpt_oss, lfm2, lfm3, llama, maple, minicpm, mistral3, phi, qwen
def set_vocab(self):
    self.gguf_writer.add_tokenizer_model("none")
    self.gguf_writer.add_vocab_size({tiny_models.VOCAB})
def replace_in(model):
    model.set_vocab = set_vocab
    list(map(replace_in, model.__subclasses__()))
replace_in(base.TextModel)
qwen.Qwen3_5TextModel.no_mtp = qwen.Qwen3_5MoeTextModel.no_mtp = True
sys.argv[:2] = [sys.argv[1] + "/convert_hf_to_gguf.py"]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@dataclass(frozen=True)
class Case:
    family: str
    changes: dict[str, Any]
    types: tuple[str, ...] = ()
    is_rotated: bool = False
    is_published: bool = False
    """Whether the converter gets the published form, and not the one that `transformers` saves."""

    def build(self) -> Any:
        if self.family == "maple":
            return tiny_models.maple(**self.changes)
        tiny = tiny_models.build(self.family, **self.changes)
        if self.family == "gpt-oss" and self.is_published:
            tiny_experts.store_as_mxfp4(tiny)
        return tiny


WIDE = {"hidden_size": 256, "intermediate_size": 512}
HYBRID = WIDE | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "rms_norm_eps": 1e-6}
# GGUF's Gemma 3 has no keys for the layer pattern or the score scale, so those stay as published.
GEMMA3 = {"num_hidden_layers": 7, "sliding_window_pattern": 6, "query_pre_attn_scalar": 32}
# llama.cpp does not read YaRN's `beta_fast` from the file.
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
# Nor does it read `truncate`.
GPT_OSS = {"rope_scaling": YARN | {"truncate": True}, "swiglu_limit": 7.0}
MINISTRAL3 = {
    "rope_parameters": YARN
    | {"original_max_position_embeddings": 32, "factor": 64.0, "rope_theta": 1e4}
    | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
}
WIDE_EXPERTS = WIDE | {"moe_intermediate_size": 256}
CASES = {
    "Llama 3": Case("llama3", {}),
    "Gemma 3": Case("gemma3", GEMMA3),
    "Gemma 4": Case("gemma4", {}),
    "Qwen2": Case("qwen2", {}),
    "Qwen3": Case("qwen3", {}),
    "Bonsai": Case("qwen3", WIDE | {"rope_scaling": YARN}, ("Q2_0", "Q1_0")),
    "Qwen3.5": Case("qwen3.5", HYBRID, ("Q4_K_M",)),
    "Bonsai 2, tied": Case("qwen3.5", HYBRID, ("Q2_0",), is_rotated=True),
    "Bonsai 2": Case("qwen3.5", HYBRID | {"tie_word_embeddings": False}, is_rotated=True),
    "Qwen3-MoE": Case("qwen3-moe", WIDE_EXPERTS, ("Q4_K_M", "IQ4_XS", "Q3_K_M", "Q2_K", "IQ3_S")),
    "Qwen3.5-MoE": Case("qwen3.5-moe", HYBRID),
    "Maple": Case("maple", WIDE_EXPERTS, ("TQ2_0",), is_published=True),
    "Gemma 4 E2B": Case("gemma4", {"use_double_wide_mlp": True}),
    "Gemma 4 12B": Case("gemma4-12b", {}, is_published=True),
    "Gemma 4 26B-A4B": Case("gemma4-moe", {}),
    "gpt-oss": Case("gpt-oss", GPT_OSS),
    "gpt-oss, MXFP4 experts": Case("gpt-oss", GPT_OSS, is_published=True),
    "LFM2": Case("lfm2", {}),
    "LFM2-MoE": Case("lfm2-moe", {}),
    "LFM3": Case("lfm3", {}),
    "Ministral 3": Case("ministral3", MINISTRAL3),
    "Phi-4-mini": Case("phi3", {}),
    "BitCPM": Case("minicpm", {}, is_published=True),
    "Granite": Case("granite", {}),
    "SmolLM3": Case("smollm3", {}),
}


@click.command(help=__doc__)
@click.argument("source", type=EXISTING)
@click.argument("quantize", type=EXISTING)
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)))
def main(source: Path, quantize: Path, names: Sequence[str]) -> None:
    rows, failures = [], []
    for name in names or CASES:
        case = CASES[name]
        tiny = case.build()
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            floats = convert(source, tiny, folder, case)
            for kind in ("F32", *case.types):
                file, expanded = floats, folder / "expanded.gguf"
                if kind != "F32":
                    file = folder / "quantised.gguf"
                    output_of(quantize, floats, file, kind)
                # llama.cpp rounds the inputs of a quantised matrix, so it runs the same values as
                # floats.
                output_of(quantize, "--allow-requantize", file, expanded, "F32")
                with citric_rs.load(file, weights="f32") as llm:
                    found = llm.logits(IDS)
                is_original = kind == "F32" and not case.is_rotated
                witnesses = [llama_logits(expanded), *[tiny.logits(IDS)] * is_original]
                own = [tiny_models.relative_error(found, logits) for logits in witnesses]
                rows.append([name, kind, *(f"{error:.0e}" for error in own), ""][:4])
                limits = [GELU_TOLERANCE if "gemma" in case.family else TOLERANCE, TOLERANCE]
                if not all(error < limit for error, limit in zip(own, limits, strict=False)):
                    failures.append(f"{name} in {kind}")
    tables.show(["Model", "Type", "From llama.cpp", "From transformers"], rows, 2)
    if failures:
        raise SystemExit(f"too far from a witness: {', '.join(failures)}")


def convert(source: Path, tiny: Any, folder: Path, case: Case) -> Path:
    oracle = tiny.oracle
    if case.is_published:
        tiny.save(folder)
    else:
        oracle.save_pretrained(folder)
    # The converter counts Gemma's tokens here.
    vocab = {str(token): token for token in range(tiny_models.VOCAB)}
    (folder / "tokenizer.json").write_text(
        json.dumps({"model": {"vocab": vocab}, "added_tokens": []})
    )
    if case.is_rotated:
        (folder / "hadamard_packing.json").write_text(json.dumps(rotation_manifest(oracle)))
    file = folder / "model.gguf"
    output_of(sys.executable, "-c", CONVERT, source, folder, "--outtype", "f32", "--outfile", file)
    return file


def rotation_manifest(oracle: Any) -> dict[str, Any]:
    """Declares that the model's matrices, but for the recurrence's gates, are stored rotated."""
    widths = {
        name: weight.shape[1]
        for name, weight in oracle.named_parameters()
        if weight.ndim == 2 and not name.endswith(("proj_a.weight", "proj_b.weight"))
    }
    rng, is_tied = np.random.default_rng(0), oracle.config.tie_word_embeddings
    roles = {True: "inverse-after-lookup", False: "fold-before-matmul"}
    return {
        "schema_version": 3 if is_tied else 2,
        "tied_output": is_tied,
        "kind": "hadamard-weight-fold",
        "status": "requires-matching-runtime",
        "transform": {
            "name": "normalized-signed-sylvester-walsh-hadamard",
            "block_size": 256,
            "sign_mode": "explicit",
        },
        "signs": {width: rng.choice([-1, 1], width).tolist() for width in set(widths.values())},
        "tensors": [{"name": name, "axis": -1, "role": roles["embed" in name]} for name in widths],
    }


def llama_logits(file: Path) -> NDArray[np.float32]:
    """A token at a time, with a cache of floats."""
    llama = importlib.import_module("llama_cpp")
    model = llama.llama_model_load_from_file(bytes(file), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_threads = settings.n_threads_batch = 1
    settings.type_k = settings.type_v = llama.GGML_TYPE_F32
    settings.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
    context = model and llama.llama_init_from_model(model, settings)
    rows = []
    for id_ in IDS:
        token = (llama.llama_token * 1)(id_)
        if not context or llama.llama_decode(context, llama.llama_batch_get_one(token, 1)):
            raise SystemExit(f"llama.cpp cannot run {file}")
        rows.append(llama.llama_get_logits_ith(context, -1)[: tiny_models.VOCAB])
    llama.llama_free(context)
    llama.llama_model_free(model)
    return np.array(rows, np.float32)


if __name__ == "__main__":
    main()
