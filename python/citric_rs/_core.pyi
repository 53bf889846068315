"""The compiled engine: token ids in, token ids out.

Failures raise the classes of `citric_rs.errors`. Every call that waits releases the GIL and
answers Ctrl-C. All objects may be shared between threads. An engine that is closed, or that
was inherited through `fork`, raises `CitricError` at once.
"""

from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from typing import Any, ClassVar, Literal, TypedDict, final, type_check_only

import numpy as np
from numpy.typing import NDArray

__version__: str

@type_check_only
class Config(TypedDict):
    architecture: str
    vocab_size: int
    hidden_size: int
    context: int
    bos_token: int | None
    has_experts: bool
    is_draft_head: bool
    has_head: bool
    needs_bos: bool
    stop_tokens: list[int]

@type_check_only
class Cpu(TypedDict):
    isa: str  # the one in use: CITRIC_ISA, or the best
    available: list[str]
    threads: int  # the default number of workers
    available_memory: int | None  # bytes

@type_check_only
class KernelCheck(TypedDict):
    isa: str
    kernel: str
    error: float
    tolerance: float

@type_check_only
class Info(TypedDict):
    architecture: str
    vocab_size: int
    hidden_size: int
    context: int
    isa: str
    threads: int
    head: Literal["sketch", "exact"]
    head_reason: str
    kv: str
    kv_budget: int
    bits_per_weight: float
    bytes_per_token: int
    weight_bytes: int
    mapped: bool
    parameters: int
    matrix_weights: int  # that a token meets in the decoder's matrices: no embedding, no head

@type_check_only
class Stats(TypedDict):
    prompt_tokens: int
    cached_tokens: int  # of the prompt, found in the prefix cache
    generated_tokens: int  # without the stop token
    steps: int  # passes of the model that yielded tokens, the prompt's last among them
    drafted_tokens: int
    accepted_tokens: int
    refined_rows: int
    rescored_rows: int
    fallback_positions: int
    prefill_seconds: float  # from leaving the queue to the first token
    decode_seconds: float  # from the first token to the last

@type_check_only
class Usage(TypedDict):
    running: int
    waiting: int
    kv_bytes: int  # held by running requests and by the prefix cache
    kv_cached_bytes: int  # the part that only the prefix cache holds
    kv_peak_bytes: int
    steps: int
    preemptions: int

@type_check_only
class SketchWork(TypedDict):
    refined_rows: int  # of the head, read at four bits
    rescored_rows: int  # scored exactly
    fallback_positions: int  # left to the exact head

@type_check_only
class HeadComparison(TypedDict):
    positions: int
    greedy_misses: int  # positions where the two heads pick different tokens
    sampled_misses: int  # the same at temperature 0.7 and top_k 40
    full_misses: int  # at temperature 1, over the whole vocabulary
    nucleus_misses: int  # the same with top_p 0.95
    work: tuple[SketchWork, ...]  # for each of those four

@type_check_only
class MatrixCheck(TypedDict):
    name: str
    error: float  # relative to dense maths on the same rounded activations
    rounding_error: float  # relative to dense maths on unrounded ones

def default_params() -> dict[str, Any]:
    """Each of the `params` of `Engine.submit`, with its default."""

def cpu() -> Cpu:
    """Describes this machine."""

def check_kernels() -> list[KernelCheck]:
    """Compares each kernel that this CPU can run with the plain reference."""

def limits(threads: int | None = None) -> dict[str, Any]:
    """Measures `read_bytes_per_second` and `macs_per_second` on this machine."""

def cache_line_seconds() -> float:
    """Measures how long a cache line takes from one core to another. It needs two idle cores."""

def gguf_metadata(path: str | PathLike[str]) -> dict[str, Any]:
    """The keys and values of any GGUF file, even one that holds only a vocabulary."""

def float_tensors(path: str | PathLike[str]) -> list[Matrix]:
    """The tensors of any safetensors file of floats. All but the matrices make one row."""

def row_bytes(form: str, cols: int) -> int:
    """The bytes of a row's codes in a packed form, named as their tensor ends: `q4_0`, say."""

def pack_blocks(
    form: str, scales: NDArray[np.float32], levels: NDArray[np.int8]
) -> NDArray[np.uint8]:
    """`q4_0` or `q8_0` rows, from scales `[rows, blocks]` and levels `[rows, 32 * blocks]`."""

def pack_trits(digits: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """`trit5` rows, from each weight's sign plus one."""

@final
class Checkpoint:
    """A model folder or file. Opening it reads headers only."""

    def __new__(
        cls, path: str | PathLike[str], overlay: str | PathLike[str] | None = None
    ) -> Checkpoint:
        """`overlay` is a safetensors file of QTEA or float tensors to replace the model's own."""

    @staticmethod
    def open_draft(path: str | PathLike[str]) -> Checkpoint:
        """Also opens a draft head, which is no model of its own."""

    def multi_token_head(self) -> Checkpoint | None:
        """The draft head in the model's own files."""

    def trace_draft(self, head: Checkpoint, tokens: list[int], draft: list[int]) -> list[float]:
        """The head's logits after `tokens` and after each of `draft`, in the reference mode."""

    END_TOKENS: ClassVar[list[str]]
    """The spellings of the tokens that usually end a turn or a text."""

    @staticmethod
    def check_support(start: bytes) -> None:
        """Raises if a `config.json`, or the start of a GGUF file, shows a model that cannot run."""

    def fingerprint(self) -> str:
        """Changes when the files or the config do."""

    def matrices(self) -> list[Matrix]:
        """The decoder's matrices, in the order of the layers."""

    def float_tensors(self) -> list[Matrix] | None:
        """Every tensor, if the model is plain floats or GGUF's Q8_0. A vector makes one row."""

    def gguf_header(self) -> bytes | None:
        """For a GGUF file, one with the same keys and values and no tensors."""

    def check_matrices(self, threads: int | None = None) -> list[MatrixCheck]:
        """Runs each matrix that is stored packed through its kernel and through dense maths."""

    def config(self) -> Config: ...
    def summary(self, weights: str = "auto") -> dict[str, Any]:
        """Parameters, stored types, file size and the memory that loading would take."""

    def preview(
        self,
        *,
        weights: str = "auto",
        head: str = "auto",
        kv: str = "auto",
        context: int | None = None,
    ) -> dict[str, Any]:
        """`Engine.info` without `threads` and `kv_budget`, if the sketch passes its check."""

    def metadata(self, prefix: str = "") -> dict[str, Any] | None:
        """A GGUF file's keys that start with `prefix`, and their values; None for other formats."""

@final
class Matrix:
    """A tensor in a file, whatever its form there."""

    @property
    def name(self) -> str:
        """In the file."""

    @property
    def role(self) -> str:
        """In the transformer, such as `layers.3.up`. Empty in `Checkpoint.float_tensors`."""

    @property
    def layer(self) -> int | None:
        """The index of the layer that it is in."""

    @property
    def is_auxiliary(self) -> bool:
        """Whether it is a small matrix that steers a layer, as a recurrence's gates do."""

    @property
    def writes_residual(self) -> bool:
        """Whether its results are added to the residual stream."""

    @property
    def shape(self) -> tuple[int, int]: ...
    def read(self, start: int = 0, stop: int = ...) -> NDArray[np.float32]:
        """The exact values of these rows."""

    def read_q8_0(self, start: int, stop: int) -> NDArray[np.uint8]:
        """These rows, rounded to the nearest Q8_0 blocks."""

_Multiply = Callable[[list[Matrix], NDArray[np.float32]], Iterable[NDArray[np.float32]]]

@final
class LayerRunner:
    """The transformer in floats, one layer at a time. For one thread at a time.

    Its matrix products are left to `multiply(matrices, inputs)`, which gives `inputs @ matrix.T`
    for each of the matrices, and may change `inputs`. After an exception, restart the stream.
    """

    def __new__(
        cls,
        checkpoint: Checkpoint,
        *,
        cache_dir: str | PathLike[str],
        weights: str = "f32",
        threads: int | None = None,
        context: int | None = None,
        seed_prompts: Callable[[], Sequence[Sequence[int]]] | None = None,
        progress: Callable[[str, int, int], object] | None = None,
    ) -> LayerRunner:
        """It packs the weights if need be, as an `Engine` with these `seed_prompts` would."""

    def __len__(self) -> int: ...
    @property
    def head(self) -> Matrix: ...
    @property
    def is_tied(self) -> bool:
        """Whether the head is also the embedding."""

    @property
    def residual_scale(self) -> float:
        """Multiplies whatever a layer adds to the residual stream."""

    @property
    def logit_scale(self) -> float:
        """Multiplies the logits, before any soft cap."""

    @property
    def logit_softcap(self) -> float | None: ...
    @property
    def norms_outputs(self) -> bool:
        """Whether attention and MLP pass through a norm before they join the residual stream."""

    def can_start_at(self, layer: int) -> bool:
        """Whether the layers from this one on need nothing but the residual stream."""

    def embed(self, windows: Sequence[Sequence[int]], multiply: _Multiply) -> Stream: ...
    def advance(self, stream: Stream, multiply: _Multiply) -> None:
        """Runs the stream's next layer. The last one ends with the final norm."""

    def advance_half(self, stream: Stream, multiply: _Multiply) -> None:
        """Runs only the layer's mixer or, if that is done, the rest of it."""

@final
class Stream:
    """Windows of tokens on their way through `LayerRunner`."""

    def states(self) -> NDArray[np.float32]:
        """A copy of the residual stream, `[tokens, hidden]`."""

    def restart(self, layer: int, states: NDArray[np.float32], halfway: bool = False) -> None:
        """Puts the stream in front of a layer, or behind its mixer, with these states."""

@final
class Workers:
    """Threads for the heavy arithmetic of conversion. All arrays must be contiguous."""

    def __new__(cls, threads: int | None = None) -> Workers: ...
    def to_bytes(self, weights: NDArray[np.float32]) -> ByteMatrix: ...
    def transpose(self, values: NDArray[np.float32]) -> NDArray[np.float32]: ...
    def search_trellis(
        self,
        bits: int,
        wanted: NDArray[np.float32],
        shares: NDArray[np.float32],
        costs: Sequence[float],
    ) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
        """For a block of each row: its stored codes, and the values that they stand for.

        All is in the order of the path, and in units of the levels. What is wanted at a place falls
        by `shares[place, earlier]` times each value that was chosen earlier. `costs` weigh the
        squared errors.
        """

@final
class ByteMatrix:
    """Weights that were rounded for the 8-bit kernel, whose products err by under a percent."""

    def apply(self, inputs: NDArray[np.float32]) -> NDArray[np.float32]:
        """`inputs @ weights.T`"""

    def add_to(
        self, inputs: NDArray[np.float32], sums: NDArray[np.float32], *, lower: bool = False
    ) -> None:
        """Adds that to `sums`. With `lower`, what lies above the diagonal may be left out."""

@final
class Scoring:
    """Log-probabilities that are being worked out. Dropping it cancels the work."""

    def wait(
        self, timeout: float | None = None
    ) -> list[tuple[float, list[tuple[int, float]]]] | None:
        """Takes the answer, which is like `Update.logprobs`; None if it does not come in time."""

@final
class Embedding:
    """A vector that is being worked out. Dropping it cancels the work."""

    def wait(self, timeout: float | None = None) -> list[float] | None:
        """Takes the answer; None if it does not come in time."""

@final
class Vocabulary:
    """A model's tokens, indexed for grammars."""

    def __new__(cls, pieces: Sequence[bytes | None], ends: Sequence[int]) -> Vocabulary:
        """`pieces` has each token's bytes, or None for a control token."""

    def compile(self, kind: str, source: str) -> Grammar:
        """`kind` is "json_schema", "regex" or "lark", in llguidance's dialects."""

@final
class Grammar:
    """A compiled constraint, which requests may share."""

@final
class Engine:
    """A loaded model and the threads that run it."""

    def __new__(
        cls,
        checkpoint: Checkpoint,
        *,
        cache_dir: str | PathLike[str],
        weights: str = "auto",
        head: str = "auto",
        kv: str = "auto",
        kv_budget: int | None = None,
        prefix_cache: bool = True,
        threads: int | None = None,
        context: int | None = None,
        step_tokens: int | None = None,
        sketch_candidates: int | None = None,
        storage: str = "auto",
        draft: Checkpoint | None = None,
        seed_prompts: Callable[[], Sequence[Sequence[int]]] | None = None,
        progress: Callable[[str, int, int], object] | None = None,
    ) -> Engine:
        """Loads the model.

        `step_tokens` is the most prompt tokens in one step. `seed_prompts()` starts the text
        that calibration samples, and is called only at a first load. It and
        `progress(stage, done, total)` are called on the calling thread, and an exception from
        either stops the load. No environment variable is read but CITRIC_ISA.
        """

    def info(self) -> Info: ...
    def capacity(self) -> int:
        """The most tokens of prompt and reply that both the context and `kv_budget` allow."""

    def usage(self) -> Usage:
        """The queues and the KV cache, once the current step is over."""

    def submit(
        self, prompt: Sequence[int], *, grammar: Grammar | None = None, **params: Any
    ) -> Request:
        """Checks a request, queues it and returns at once.

        `params` are the fields of `Params` in `rust/engine/src/params.rs`, which explains them.
        One that is None keeps its default. Only `stop_tokens` end a reply early: the model's own
        are not added.
        """

    def logits(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """The exact head's logits after each token, `[n, vocab]`."""

    def score(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """Each token's log-probability given those before it, `[n - 1]`."""

    def score_endings(
        self, context: Sequence[int], endings: Sequence[Sequence[int]], alternatives: int = 0
    ) -> Scoring:
        """Queues the scoring of each ending's tokens after `context`, which is computed once."""

    def embed(self, token_ids: Sequence[int], weights: Sequence[float]) -> Embedding:
        """Queues the weighted sum of the final norm's outputs for the last few tokens."""

    def compare_heads(self, token_ids: Sequence[int]) -> HeadComparison:
        """Picks a token after each position with both heads. Needs `head="sketch"`."""

    def set_profiling(self, enabled: bool) -> None: ...
    def take_profile(self) -> list[tuple[str, float]]:
        """Seconds by phase since profiling began or the last call."""

    def start_recording(self) -> None:
        """From now on one worker does all the items of each step, and times them."""

    def finish_recording(self) -> list[list[tuple[float, list[float]]]]:
        """For each step and phase, the seconds of the serial work before it and of each item."""

    def clear_cache(self) -> None:
        """Forgets the cached prefixes that no running request uses."""

    def close(self) -> None:
        """Fails the unfinished requests, then frees the model and its threads. Idempotent."""

@final
class Request:
    """A reply in progress. Dropping it cancels it. An unread reply holds up nothing."""

    def wait(self, timeout: float | None = None) -> Update | None:
        """Everything that is new since the last call; None if nothing comes in time.

        `timeout=0` polls. If the request failed, its tokens come first, then the error. After
        the end, each call gives an empty update with the same finish reason.
        """

    def result(self) -> Update:
        """Waits for the end without waking for each token, and gives all that is unread."""

    def stats(self) -> Stats:
        """The figures so far; final once an update has had a finish reason."""

    def cancel(self) -> None:
        """Ends the request at once; its work stops within a step. Harmless after the end."""

    def notify(self, doorbell: Doorbell, key: int) -> None:
        """Rings `doorbell` with `key` whenever `wait` has news, including news already there."""

@final
class Update:
    @property
    def token_ids(self) -> list[int]:
        """New tokens, never the stop token."""

    @property
    def logprobs(self) -> list[tuple[float, list[tuple[int, float]]]] | None:
        """For each new token, its log-probability and the best `(id, log-probability)` pairs.

        They are the model's own, before penalties, biases and temperature. The stop token has the
        last entry.
        """

    @property
    def first_logits(self) -> list[tuple[int, float]]:
        """In the first update, the best `(id, logit)` pairs after the prompt."""

    @property
    def finish_reason(self) -> Literal["stop", "length", "cancelled"] | None: ...
    @property
    def stop_token(self) -> int | None:
        """The token that ended the reply, when the reason is "stop"."""

@final
class Doorbell:
    """Tells one thread or event loop which of many requests have news.

    The engine rings it without taking the GIL. For asyncio, pass `fileno()` to
    `loop.add_reader` and call `wait(0)` in the callback.
    """

    def __new__(cls) -> Doorbell: ...
    def fileno(self) -> int:
        """A descriptor that is readable while keys are pending."""

    def wait(self, timeout: float | None = None) -> list[int]:
        """Takes the pending keys, each once; empty if none comes in time."""
