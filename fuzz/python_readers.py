"""Fuzzes the readers that are written in Python. Any error but the package's own is a finding."""

import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["citric_rs"]):
    import citric_rs
    from citric_rs import _core
    from citric_rs.chat.format import ChatFormat
    from citric_rs.chat.prompt import encode_chat
    from citric_rs.sources import qtea_checkpoint  # noqa: F401
    from citric_rs.text import gguf_vocab

with zipfile.ZipFile("packed.pt" if sys.argv[1] == "qtea" else "none.zip", "a") as sound:
    MEMBERS = {name: sound.read(name) for name in sound.namelist()}


def qtea(choice, contents):
    """Checksums would turn most changes away, so the input may also stand for one member."""
    if choice % 8 == 0:
        Path("input.pt").write_bytes(contents)
    else:
        names = list(MEMBERS)
        changed = names[0 if choice < 128 else choice % len(names)]
        if choice >= 128:
            contents = contents[: len(MEMBERS[changed])] + MEMBERS[changed][len(contents) :]
        with zipfile.ZipFile("input.pt", "w") as archive:
            for name, data in (MEMBERS | {changed: contents}).items():
                archive.writestr(name, data)
    with citric_rs.load("base", checkpoint="input.pt", weights="q8", threads=1) as llm:
        llm.generate([0, 1], max_tokens=2, seed=0)


def vocabulary(_, contents):
    Path("input.gguf").write_bytes(contents)
    if tokenizer := gguf_vocab.from_metadata(_core.gguf_metadata("input.gguf")):
        ids = tokenizer.encode("ab <s> aé")
        if tokenizer.chat_template:
            messages = [{"role": "user", "content": "a <s"}]
            ids += encode_chat(
                ChatFormat.of(tokenizer.chat_template, tokenizer), tokenizer, messages
            )
        for id_ in ids:
            tokenizer.piece(id_)


def main():
    read = {"qtea": qtea, "vocabulary": vocabulary}[sys.argv.pop(1)]
    if MEMBERS:
        Path("seeds/pickle").write_bytes(b"\1\0" + next(iter(MEMBERS.values())))

    def test(data):
        with suppress(citric_rs.CitricError):
            read(data[0] if data else 0, data[2:])

    atheris.Setup(sys.argv, test)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
