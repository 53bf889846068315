"""A fast CPU engine for ternary and 4-bit language models."""

from citric_rs._core import __version__
from citric_rs.errors import CitricError, ContextOverflowError, ModelError, RequestError
from citric_rs.llm import LLM
from citric_rs.loading import load
from citric_rs.outputs import Chunk, Completion, Info, Logprob, Stats, ToolCall

__all__ = [
    "LLM",
    "Chunk",
    "CitricError",
    "Completion",
    "ContextOverflowError",
    "Info",
    "Logprob",
    "ModelError",
    "RequestError",
    "Stats",
    "ToolCall",
    "__version__",
    "load",
]
