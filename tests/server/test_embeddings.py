"""`/v1/embeddings`, through OpenAI's client."""

import numpy as np
import openai
import pytest

import citric_rs
import scripted
import tiny_models

TEXTS = ["a lime", "two limes", "é🍋"]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    tiny = tiny_models.build("llama", vocab_size=len(scripted.TOKENS), num_hidden_layers=1)
    folder = tiny.save(tmp_path_factory.mktemp("embedder"))
    scripted.backend().save(str(folder / "tokenizer.json"))
    with citric_rs.load(folder, threads=1, context=64) as loaded:
        yield loaded


def vectors(response):
    assert [it.index for it in response.data] == list(range(len(response.data)))
    return np.array([it.embedding for it in response.data], np.float32)


# Left to itself, the client asks for base64 and decodes it.
@pytest.mark.parametrize("fields", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_every_form_of_input_gives_the_librarys_vectors(fields, serve, llm):
    create, expected = serve(llm).client.embeddings.create, llm.embed(TEXTS)
    ids = [llm.tokenize(text) for text in TEXTS]
    for given, count in (TEXTS, 3), (ids, 3), (TEXTS[0], 1), (ids[0], 1):
        response = create(model="any", input=given, user="me", **fields)
        np.testing.assert_array_equal(vectors(response), expected[:count])
        tokens = sum(map(len, ids[:count]))
        assert (response.usage.prompt_tokens, response.usage.total_tokens) == (tokens, tokens)


def test_many_texts_keep_their_order(serve, llm):
    texts = [f"lime number {number}" for number in range(200)]
    response = serve(llm).client.embeddings.create(model="any", input=texts)
    np.testing.assert_array_equal(vectors(response), llm.embed(texts))


def test_fewer_dimensions_are_the_first_at_length_one(serve, llm):
    response = serve(llm).client.embeddings.create(model="any", input=TEXTS, dimensions=8)
    first = llm.embed(TEXTS)[:, :8]
    expected = first / np.linalg.norm(first, axis=1, keepdims=True)
    np.testing.assert_allclose(vectors(response), expected, rtol=1e-6)


def test_refusals_name_their_cause(serve, llm):
    create = serve(llm).client.embeddings.create
    for fields, named in [
        ({"input": []}, "empty"),
        ({"input": ["a", ""]}, "index 1: .*empty"),
        ({"input": ["a", "q" * 99]}, "index 1: .*too long"),
        ({"input": [[10**6]]}, "out of range"),
        ({"input": ["a"] * 2049}, "over 2048 texts"),
        ({"dimensions": 10**6}, "at most the model's"),
        ({"encoding_format": "int8"}, "encoding_format"),
    ]:
        with pytest.raises(openai.BadRequestError, match=named):
            create(**{"model": "any", "input": "a"} | fields)


def test_too_many_tokens_are_refused(serve, saying):
    with pytest.raises(openai.BadRequestError, match="over 300000 tokens"):
        serve(saying(["x"])).client.embeddings.create(model="any", input=[[5] * 4000] * 76)
