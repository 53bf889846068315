"""The texts that perplexity is measured on, from the hub or from a folder."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from citric_rs.errors import ModelError, RequestError
from citric_rs.support import extras, text_files

_C4_DOCUMENTS, _C4_WINDOWS = 1100, 256


@dataclass(frozen=True)
class Corpus:
    text: str
    most_windows: int | None = None


def corpus(name: str, folder: Path | None = None) -> Corpus:
    """`wikitext2` or `c4`, joined as QTEA joins them, or else a text or JSON Lines file."""
    if name == "wikitext2":
        return Corpus("\n\n".join(_wikitext_rows(folder)))
    if name == "c4":
        file = (
            find(folder, "c4/*validation*.json*")
            if folder
            else _download("allenai/c4", "en/c4-validation.00000-of-00008.json.gz")
        )
        return Corpus(" ".join(islice(text_files.texts(file), _C4_DOCUMENTS)), _C4_WINDOWS)
    file = Path(name).expanduser()
    if not file.exists():
        raise RequestError(f"{name!r} is neither wikitext2, c4 nor a file")
    if text_files.is_json_lines(file):
        return Corpus("\n\n".join(text_files.texts(file)))
    return Corpus(text_files.read(file))


def find(folder: Path, pattern: str) -> Path:
    if not (files := sorted(folder.glob(pattern))):
        raise RequestError(
            f"{folder} has no {pattern}; add it, or leave --data-dir out to download the data"
        )
    return files[0]


def _wikitext_rows(folder: Path | None) -> list[str]:
    if folder:
        # The published rows keep their newlines, but a blank line is an empty row.
        lines = text_files.lines(find(folder, "wikitext2/test.txt"))
        return [line if line.strip() else "" for line in lines]
    with extras.needing("eval"):
        from pyarrow import parquet
    file = _download("Salesforce/wikitext", "wikitext-2-raw-v1/test-00000-of-00001.parquet")
    return list(parquet.read_table(file)["text"].to_pylist())


def _download(repo: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repo, name, repo_type="dataset"))
    except Exception as error:  # The client's transport errors share no narrower base.
        raise unreachable(repo, error) from error


def unreachable(name: str, error: Exception) -> ModelError:
    reason = str(error).strip().partition("\n")[0]
    return ModelError(
        f"cannot get the data of {name} ({reason}); check the network, or use --data-dir"
    )
