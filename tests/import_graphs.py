"""Which source files import which, read from their text, and the circles among them."""

import ast
import re
from dataclasses import dataclass, field


def circles(graph):
    """The shortest circle through each import that lies on one, from its first file by name."""
    found = set()
    for file, imports in graph.items():
        for imported in imports - {file}:
            if way := _shortest_way(graph, imported, file):
                first = way.index(min(way))
                found.add((*way[first:], *way[:first]))
    return sorted(found)


def _shortest_way(graph, start, end):
    ways, seen = [[start]], {start}
    for way in ways:
        if way[-1] == end:
            return way
        ways += [[*way, file] for file in sorted(graph[way[-1]] - seen)]
        seen |= graph[way[-1]]
    return None


def python_graph(package):
    """Imports within functions and under `TYPE_CHECKING` count too."""
    files = {}
    for path in [*package.rglob("*.pyi"), *package.rglob("*.py")]:
        parts = path.relative_to(package.parent).with_suffix("").parts
        files[".".join(parts).removesuffix(".__init__")] = path

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                above = path.relative_to(package.parent).parts[: -node.level] if node.level else ()
                module = ".".join(filter(None, (*above, node.module)))
                for alias in node.names:
                    yield name if (name := f"{module}.{alias.name}") in files else module

    names = {module: path.relative_to(package).as_posix() for module, path in files.items()}
    return {
        names[module]: {names[it] for it in imported(path) if it in files}
        for module, path in files.items()
    }


_NOT_CODE = re.compile(
    r"""//[^\n]* | /\*.*?\*/ | \br(\#*)".*?"\1 | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])'""",
    re.DOTALL | re.VERBOSE,
)
_INLINE_MODULE = re.compile(r"(#\[cfg\((?:all\()?test\b[^\]]*\]\s*)?(?:pub\S*\s+)?\bmod (\w+)\s*\{")
_USE = re.compile(r"(\bpub(?:\([^)]*\))?\s+)?\buse\s+([\w{][^;]*);")
_PATH = re.compile(r"(?<![\w:])\w+(?:::\w+)+")


@dataclass
class _Module:
    file: str
    used: list = field(default_factory=list)
    """The paths in its code and in its private `use` lines."""
    names: dict = field(default_factory=dict)
    """The path behind each name that a `use` brings in."""


def rust_graph(sources):
    """An import leads to the file that defines the item, through any re-exports.

    A `mod` or `pub use` line is no import, and inline test modules are left out.
    """
    modules = {}
    for path in sources.rglob("*.rs"):
        file = path.relative_to(sources)
        parts = file.with_suffix("").parts
        place = parts[:-1] if parts[-1] in ("lib", "main", "mod") else parts
        _read_module(modules, place, file.as_posix(), _NOT_CODE.sub("", path.read_text("utf-8")))
    graph = {module.file: set() for module in modules.values()}
    for place, module in modules.items():
        graph[module.file] |= {_home(modules, place, path) for path in module.used} - {None}
    return graph


def _read_module(modules, place, file, code):
    while inline := _INLINE_MODULE.search(code):
        end = _closing_brace(code, inline.end())
        if not inline[1]:
            _read_module(modules, (*place, inline[2]), file, code[inline.end() : end])
        code = code[: inline.start()] + code[end + 1 :]
    module = modules[place] = _Module(file)
    for is_public, tree in _USE.findall(code):
        for path, name in _leaves(tree):
            module.names[name] = path
            if not is_public:
                module.used.append(path)
    module.used += [path.split("::") for path in _PATH.findall(_USE.sub("", code))]


def _closing_brace(code, start):
    depth = 1
    for brace in re.compile("[{}]").finditer(code, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    raise ValueError("a brace is never closed")


def _leaves(tree):
    """The paths of a `use` tree such as `a::{self, b::C as D}`, each with the name it binds."""
    prefixes, path, alias = [[]], [], None
    for word in [*re.findall(r"\bas \w+|\w+|[*{},]", tree), ","]:
        if word == "{":
            prefixes.append(prefixes[-1] + path)
            path = []
        elif word in ("}", ","):
            if path:
                whole = prefixes[-1] + ([] if path == ["self"] else path)
                yield whole, alias or whole[-1]
            path, alias = [], None
            if word == "}":
                prefixes.pop()
        elif word.startswith("as "):
            alias = word.removeprefix("as ")
        else:
            path.append(word)


def _home(modules, place, path):
    """The file that defines what `path` names in the module at `place`. None if another crate's."""
    for index, word in enumerate(path):
        if word == "crate":
            place = ()
        elif word == "super":
            place = place[:-1]
        elif (*place, word) in modules:
            place = (*place, word)
        elif word != "self":
            origin = modules[place].names.get(word)
            if origin and word not in ("*", origin[0]):
                return _home(modules, place, origin + path[index + 1 :])
            return modules[place].file if index else None
    return modules[place].file
