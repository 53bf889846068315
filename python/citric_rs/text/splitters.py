"""How byte-level vocabularies cut text into words before they merge the words' bytes.

`tokenizers` calls this step the pre-tokenizer.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Splitter:
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before it left."""
    nfc: bool = False
    ignore_merges: bool = False
    """Whether a word that is itself a token is taken whole."""
    add_bos: bool = False
    """For files that do not say."""


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_CASED_WORDS = f"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+|" + _SIGNS + r"|\s+(?!\S)|\s+"
_LLAMA3 = _WORDS + r"|\p{N}{1,3}|" + _SIGNS + r"[\r\n]*|" + _SPACES
_QWEN2 = _WORDS + r"|\p{N}|" + _SIGNS + r"[\r\n]*|" + _SPACES
_MARKED_WORDS = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+"
_QWEN35 = _MARKED_WORDS + r"|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES
_TEKKEN = _CASED_WORDS + r"|\p{N}|" + _SIGNS + r"[\r\n/]*|" + _SPACES
_GPT4O = rf"{_CASED_WORDS}{_CONTRACTION}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_MINICPM5 = _WORDS + r"|\p{N}+|" + _SIGNS + r"[\r\n]*|" + _SPACES

_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
# DeepSeek's list has the letters with a case, except in these ranges.
_CASED_LETTERS = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^"
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\ua7ff\uab30-\uab68"
    "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001dfff]]"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?{_CASED_LETTERS}+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _ASIAN,
    r"\p{N}+",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, r"\p{N}")
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_FALCON = (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")

_NAMES = {
    "llama-bpe llama3 llama-v3 falcon3 falcon_e falcon-h1 lfm2 midm-2.0": Splitter(
        (_LLAMA3,), ignore_merges=True, add_bos=True
    ),
    "dbrx smaug-bpe": Splitter((_LLAMA3,)),
    "qwen2 deepseek-r1-qwen": Splitter((_QWEN2,), nfc=True),
    "qwen35": Splitter((_QWEN35,), nfc=True),
    "megrez kormo stablelm2": Splitter((_QWEN2,)),
    "tekken pixtral": Splitter((_TEKKEN,), ignore_merges=True, add_bos=True),
    "gpt-4o llama4": Splitter((_GPT4O,)),
    "minicpm5": Splitter((r"\p{N}{1,3}", _MINICPM5), ignore_merges=True),
    "smollm refact starcoder command-r minerva-7b": Splitter((r"\p{N}", _GPT2)),
    "gpt-2 phi-2 mpt olmo mellum trillion": Splitter((_GPT2,)),
    "deepseek-llm": Splitter(_DEEPSEEK_LLM),
    "deepseek-coder": Splitter(_DEEPSEEK_CODER),
    "deepseek-v3": Splitter(_DEEPSEEK_V3),
    "falcon": Splitter(_FALCON),
}

BY_NAME = {name: splitter for names, splitter in _NAMES.items() for name in names.split()}
"""By the values of `tokenizer.ggml.pre`."""
