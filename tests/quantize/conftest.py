import pytest

import scripted
import tiny_models


@pytest.fixture(scope="session")
def tiny():
    """Wide enough for several groups of columns, the last of them short."""
    return tiny_models.build(
        "llama", vocab_size=len(scripted.TOKENS), hidden_size=192, intermediate_size=300
    )


@pytest.fixture(scope="session")
def base(tiny, tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("base"))
    scripted.backend().save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="session")
def prose(tmp_path_factory):
    file = tmp_path_factory.mktemp("text") / "prose.txt"
    file.write_text(
        "".join(f"line {n * n} has a lime, é and {n % 7} more\n" for n in range(300)), "utf-8"
    )
    return file
