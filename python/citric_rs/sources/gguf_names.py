"""What the names of a repository's GGUF files say: their types, and the parts of a split file."""

import re
from collections.abc import Iterable

DEFAULT_TYPE = "Q4_K_M"

_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")
# Vision projectors, draft heads and importance matrices lie beside models, in the same format.
_NO_MODEL = re.compile(r"mmproj|^mtp[-/]|(^|/)imatrix[^/]*$|\.imatrix\.gguf$", re.IGNORECASE)


def parts(file: str) -> list[str]:
    """All the parts of the file that `file` is, or is a part of."""
    if not (part := _PART.fullmatch(file)):
        return [file]
    stem, count = part["stem"], max(int(part["count"]), 1)
    return [f"{stem}-{index:05}-of-{count:05}.gguf" for index in range(1, count + 1)]


def models(names: Iterable[str]) -> list[str]:
    """The GGUF models among `names`, each by its first part."""
    ggufs = (name for name in names if name.endswith(".gguf") and not _NO_MODEL.search(name))
    return sorted({parts(name)[0] for name in ggufs})


def of_type(names: Iterable[str], gguf_type: str) -> list[str]:
    """The models of that type. Q4_K is not Q4_K_M, nor F16 BF16."""
    word = rf"(?<![a-z0-9]){re.escape(gguf_type)}(?![a-z0-9_])"
    found = [name for name in models(names) if re.search(word, name, re.IGNORECASE)]
    # In `model-F16-Q4_0.gguf`, the last type is the file's.
    last = rf"{word}(-\d+-of-\d+)?\.gguf$"
    return [name for name in found if re.search(last, name, re.IGNORECASE)] or found
