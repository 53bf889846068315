"""The compiled module against its stub, and how it treats bad arguments."""

import ast
import select
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from citric_rs import RequestError, _core

STUB = ast.parse(Path(_core.__file__).with_name("_core.pyi").read_text())


def public(names):
    return {name for name in names if not name.startswith("_")}


def declared(kind, body=STUB.body):
    return {node.name: node for node in body if isinstance(node, kind)}


def keys_of(typed_dict):
    body = declared(ast.ClassDef)[typed_dict].body
    return {node.target.id for node in body if isinstance(node, ast.AnnAssign)}


def parameters(function):
    """A definition's parameters and defaults, without annotations or `self`."""
    arguments = function.args
    for argument in filter(None, [*arguments.args, *arguments.kwonlyargs, arguments.kwarg]):
        argument.annotation = None
    arguments.posonlyargs = []
    arguments.args = [
        argument for argument in arguments.args if argument.arg not in ("self", "cls")
    ]
    return ast.unparse(arguments)


def assert_same_signature(stub, compiled):
    source = f"def f{compiled.__text_signature__.replace('$', '')}: ..."
    assert parameters(ast.parse(source).body[0]) == parameters(stub), stub.name


def test_the_stub_declares_exactly_what_the_module_has():
    functions = declared(ast.FunctionDef)
    classes = {name: node for name, node in declared(ast.ClassDef).items() if not node.bases}
    assert public(dir(_core)) == functions.keys() | classes.keys()
    for name, function in functions.items():
        assert_same_signature(function, getattr(_core, name))
    for name, node in classes.items():
        compiled, methods = getattr(_core, name), declared(ast.FunctionDef, node.body)
        assert public(dir(compiled)) == public(methods) | keys_of(name)
        for method in methods.values():
            if method.name == "__new__":
                assert_same_signature(method, compiled)
            elif "property" in map(ast.unparse, method.decorator_list):
                assert not callable(getattr(compiled, method.name))
            else:
                assert_same_signature(method, getattr(compiled, method.name))


def test_the_dictionaries_have_the_stubs_keys(load, tiny_folder):
    engine = load(head="sketch")
    checkpoint = _core.Checkpoint(tiny_folder("llama"))
    found = {
        "Config": checkpoint.config(),
        "Cpu": _core.cpu(),
        "KernelCheck": _core.check_kernels()[0],
        "MatrixCheck": _core.Checkpoint(tiny_folder("citric")).check_matrices()[0],
        "Info": engine.info(),
        "Stats": engine.submit([5]).stats(),
        "Usage": engine.usage(),
        "HeadComparison": engine.compare_heads([5]),
        "SketchWork": engine.compare_heads([5])["work"][0],
    }
    assert {name: set(value) for name, value in found.items()} == {
        name: keys_of(name) for name, node in declared(ast.ClassDef).items() if node.bases
    }
    assert set(checkpoint.preview()) == keys_of("Info") - {"threads", "kv_budget"}


def test_importing_the_module_leaves_numpy_out():
    code = "import sys, citric_rs._core; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    "option",
    [{"weights": "q3"}, {"head": "fast"}, {"kv": "f8"}, {"threads": 0}, {"kv_budget": -1}],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(load, option):
    with pytest.raises(RequestError, match=f"^{next(iter(option))} must be"):
        load(**option)


@pytest.mark.parametrize(
    "param",
    [
        {"max_tokens": -1},
        {"seed": 2**64},
        {"seed": -1},
        {"logit_bias": {-1: 1.0}},
        {"top_p": 2},
        {"stop_tokens": [2**40]},
        {"speculate": -1},
        {"logprobs": -1},
    ],
    ids=str,
)
def test_a_bad_parameter_is_refused_by_name(load, param):
    with pytest.raises(RequestError, match=f"^{next(iter(param))} "):
        load().submit([5], **param)


def test_an_unknown_or_mistyped_parameter_is_not_ignored(load):
    with pytest.raises(RequestError, match="unknown field `temprature`"):
        load().submit([5], temprature=1.0)
    with pytest.raises(TypeError):
        load().submit([5], temperature="1")


@pytest.mark.parametrize("token", [-1, 259, 2**40])
def test_a_token_out_of_range_is_named(load, token):
    engine = load()
    for call in [engine.submit, engine.logits, engine.score]:
        with pytest.raises(RequestError, match=f"token id {token},.* 259 ids"):
            call([5, token])


def test_scores_and_first_logits_come_from_the_logits(load, text):
    engine, ids = load(), text(0, 300)
    logits = engine.logits(ids).astype(np.float64)
    logprobs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    score = engine.score(ids)
    assert score.dtype == np.float32
    np.testing.assert_allclose(score, logprobs[np.arange(299), ids[1:]], atol=1e-4)
    best = np.argsort(-logits[-1])[:5].tolist()
    first = engine.submit(ids, max_tokens=3, first_logits=5).result().first_logits
    assert first == [(token, logits[-1, token]) for token in best]


def test_a_doorbell_is_readable_while_it_has_keys(load):
    doorbell, request = _core.Doorbell(), load().submit([5], max_tokens=3)
    request.result()
    assert select.select([doorbell], [], [], 0)[0] == []
    request.notify(doorbell, 7)
    assert select.select([doorbell], [], [], 0)[0] == [doorbell]
    assert (doorbell.wait(), doorbell.wait(0)) == ([7], [])
    assert select.select([doorbell], [], [], 0)[0] == []


def test_the_profile_is_taken_once(load):
    engine = load()
    engine.set_profiling(True)
    engine.submit([5], max_tokens=3).result()
    assert sum(seconds > 0 for _, seconds in engine.take_profile()) > 2
    assert sum(seconds for _, seconds in engine.take_profile()) == 0
