"""No file imports another that leads back to it."""

from pathlib import Path

import pytest

from import_graphs import circles, python_graph, rust_graph

ROOT = Path(__file__).parents[1]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_the_python_package_has_no_circle():
    graph = python_graph(ROOT / "python/citric_rs")
    assert "llm.py" in graph["loading.py"]
    assert circles(graph) == []


@pytest.mark.parametrize(
    ("text", "is_circle"),
    [
        ("import os", False),
        ("'from made.a import A'", False),
        ("import made.a", True),
        ("def late():\n    from made import a", True),
        ("if TYPE_CHECKING:\n    from made.a import A", True),
        ("from ..a import A", True),
    ],
)
def test_a_made_up_python_circle_is_found(tmp_path, text, is_circle):
    files = {
        "__init__.py": "from made.a import A",
        "a.py": "from made.inner import b",
        "inner/__init__.py": "",
        "inner/b.py": "from . import c",
        "inner/c.py": text,
    }
    found = circles(python_graph(write(tmp_path / "made", files)))
    assert found == [("a.py", "inner/b.py", "inner/c.py")] * is_circle


@pytest.mark.parametrize(
    ("text", "is_circle"),
    [
        ("use crate::Leaf;", False),
        ("use other::a::A;", False),
        ('// use crate::A;\nconst TEXT: &str = "crate::A";', False),
        ("#[cfg(test)]\nmod tests { use crate::A; fn f() { '}'; crate::A; } }", False),
        ("use crate::a::A;", True),
        ("use crate::{leaf::{self, Leaf}, A as Renamed};", True),
        ("use super::Alias;", True),
        ("fn f<'a>(a: &'a u8) { crate::A::new(); }", True),
        ("mod inline { use super::super::super::a::*; }", True),
    ],
)
def test_a_made_up_rust_circle_is_found(tmp_path, text, is_circle):
    files = {
        "lib.rs": "mod a; mod inner; mod leaf; pub use a::A; pub use leaf::Leaf;",
        "a.rs": "use crate::inner::B; pub struct A;",
        "leaf.rs": "pub struct Leaf;",
        "inner/mod.rs": "mod b; pub(crate) use b::B; pub use crate::A as Alias;",
        "inner/b.rs": f"{text}\npub struct B;",
    }
    assert circles(rust_graph(write(tmp_path, files))) == [("a.rs", "inner/b.rs")] * is_circle
