"""A user's JSON schema, rewritten as the schema that `llguidance` should enforce.

Every reference is resolved here, and what it names moves to one flat `$defs`. Objects are closed to
keys that they do not declare. Keywords that are only notes are dropped.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from citric_rs.errors import RequestError

MOST_CHARACTERS = 2 << 20
MOST_NESTING = 120
MOST_URI_CHARACTERS = 2048

# Keywords by what they hold. Those of a combination describe the same value as their parent.
COMBINATIONS = ("allOf", "anyOf", "oneOf")
ITEM_SCHEMAS = ("items", "prefixItems", "additionalItems")
NAMED_SCHEMAS = ("properties", "patternProperties")
_OBJECT_RULES = (*NAMED_SCHEMAS, "required", "additionalProperties", "minProperties")
_STRUCTURE = frozenset((*COMBINATIONS, *ITEM_SCHEMAS, *_OBJECT_RULES, "$ref"))
_DROPPED = frozenset(
    (
        *("$defs", "definitions", "$id", "id", "$anchor", "$comment", "x-guidance"),
        *("title", "description", "default", "examples", "deprecated", "contentSchema"),
    )
)

# llguidance's formats let through 29 February of any year, the year 0 and a 60th second, which
# validators refuse. These patterns narrow them.
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DATE = rf"({_YEAR}-((0[13-9]|1\d)-\d\d|02-([01]\d|2[0-8]))|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_TIME = r"\d\d:\d\d:[0-5]"
_FORMATS: dict[str, dict[str, str]] = {
    "date": {"format": "date", "pattern": f"^{_DATE}"},
    "time": {"format": "time", "pattern": f"^{_TIME}"},
    "date-time": {"format": "date-time", "pattern": f"^{_DATE}[tT]{_TIME}"},
    **{it: {"format": it} for it in ("duration", "email", "hostname", "ipv4", "ipv6", "uri")},
    "uuid": {"format": "uuid"},
    # Pydantic's names for the versions.
    **{f"uuid{it}": {"format": "uuid", "pattern": f"^.{{14}}{it}.{{4}}[89ab]"} for it in "1345678"},
}


class _Closing(Enum):
    """Which objects of a subschema may be closed. Two closed objects with other keys conflict."""

    ALL = auto()
    INNER = auto()
    """Other subschemas describe the same value, but not the values within it."""
    NONE = auto()


def rewrite(schema: Mapping[str, Any]) -> dict[str, Any]:
    try:
        text = json.dumps(schema, allow_nan=False, default=_as_dict, ensure_ascii=False)
    except RecursionError:
        raise _too_nested() from None
    except (TypeError, ValueError) as error:
        raise RequestError(f"a schema must hold only JSON values: {error}") from error
    if len(text) > MOST_CHARACTERS:
        raise _too_long()
    return _Rewriter(json.loads(text)).rewritten()


def _as_dict(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)


def _too_long() -> RequestError:
    return RequestError(f"the schema is too large, at over {MOST_CHARACTERS} characters; cut it")


def _too_nested() -> RequestError:
    return RequestError(f"the schema's JSON is nested over {MOST_NESTING} deep; flatten it")


class _References:
    """Finds what each `$ref` of one document names. Nothing is ever fetched."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._id_key = "id" if "draft-04" in str(root.get("$schema")) else "$id"
        self._named: dict[tuple[str, str], Any] = {("file:///", ""): root}
        self._bases: dict[int, str] = {}
        self._index(root, "file:///", 1)

    def target(self, node: dict[str, Any]) -> Any:
        reference = node["$ref"]
        try:
            uri, fragment = _resolved(self._bases[id(node)], reference)
            if not fragment.startswith("/"):
                return self._named[uri, fragment]
            found = self._named[uri, ""]
            for step in unquote(fragment).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                found = found[int(key) if isinstance(found, list) else key]
        except (LookupError, TypeError, ValueError):
            raise RequestError(
                f"the schema's $ref {reference!r:.200} names nothing in that schema"
            ) from None
        return found

    def _index(self, value: dict[str, Any] | list[Any], base: str, depth: int) -> None:
        if depth > MOST_NESTING:
            raise _too_nested()
        if isinstance(value, dict):
            if isinstance(value.get(self._id_key), str):
                base, fragment = _resolved(base, value[self._id_key])
                self._named.setdefault((base, fragment), value)
            if isinstance(value.get("$anchor"), str):
                self._named.setdefault((base, value["$anchor"]), value)
            if isinstance(value.get("$ref"), str):
                self._bases[id(value)] = base
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, dict | list):
                self._index(item, base, depth + 1)


def _resolved(base: str, reference: str) -> tuple[str, str]:
    """The absolute URI, and the fragment."""
    if len(base) + len(reference) > MOST_URI_CHARACTERS:
        raise RequestError(f"a $ref or $id of the schema has over {MOST_URI_CHARACTERS} characters")
    try:
        uri, fragment = urldefrag(reference)
        return urljoin(base, uri), fragment
    except ValueError as error:
        raise RequestError(f"the schema's URI {reference!r} is not valid: {error}") from None


class _Rewriter:
    """What is not a valid schema is passed on as it is, for `llguidance` to refuse."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._references = _References(root)
        self._names: dict[tuple[int, _Closing], str] = {}
        self._pending: list[tuple[str, Any, _Closing]] = []
        # References can make us read a part many times over.
        self._characters_left = 2 * MOST_CHARACTERS

    def rewritten(self) -> dict[str, Any]:
        root, definitions = self._schema(self._root, _Closing.ALL), {}
        while self._pending:
            name, target, closing = self._pending.pop()
            definitions[name] = self._schema(target, closing)
        return {**root, "$defs": definitions} if definitions else dict(root)

    def _spend(self, characters: int) -> None:
        self._characters_left -= 16 + characters
        if self._characters_left < 0:
            raise _too_long()

    def _copy(self, value: Any) -> Any:
        self._spend(len(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)))
        return value

    def _schema(self, node: Any, closing: _Closing) -> Any:
        if not isinstance(node, dict):
            return self._copy(node)
        self._spend(sum(map(len, node)))
        is_joint = _description_count(node) > 1
        parts = list(self._parts(node)) if is_joint and closing is not _Closing.NONE else [node]
        inner = _Closing.NONE if closing is _Closing.NONE or _overlap(parts) else _Closing.ALL
        beside = closing if not is_joint else _Closing.INNER if inner is _Closing.ALL else inner

        new: dict[str, Any] = {}
        for key, value in node.items():
            if key == "$ref":
                new[key] = f"#/$defs/{self._name(node, beside)}"
            elif key in COMBINATIONS:
                # A discriminator says that no value fits two of the options.
                is_disjoint = key == "oneOf" and "discriminator" in node and "anyOf" not in node
                new["anyOf" if is_disjoint else key] = self._each(value, beside)
            elif key in ITEM_SCHEMAS or key == "additionalProperties":
                new[key] = self._each(value, inner)
            elif key in NAMED_SCHEMAS and isinstance(value, dict):
                new[key] = {self._copy(name): self._schema(it, inner) for name, it in value.items()}
            elif key == "format" and isinstance(value, str):
                new = new | _FORMATS.get(value, {}) | new
            elif key not in _DROPPED and not (key == "propertyNames" and _is_any_string(value)):
                new[key] = self._copy(value)
        if closing is _Closing.ALL:
            _close(new, parts)
        return new

    def _each(self, value: Any, closing: _Closing) -> Any:
        if isinstance(value, list):
            return [self._schema(item, closing) for item in value]
        return self._schema(value, closing)

    def _name(self, node: dict[str, Any], closing: _Closing) -> str:
        """The place in `$defs` of what `node` refers to. It recalls the old name, for errors."""
        target = self._references.target(node)
        if (id(target), closing) not in self._names:
            old = re.sub(r"[^0-9A-Za-z]", "_", node["$ref"].rpartition("/")[2][:40])
            name = self._names[id(target), closing] = f"{old}.{len(self._names)}"
            self._pending.append((name, target, closing))
        return self._names[id(target), closing]

    def _parts(self, node: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """`node`, and all the subschemas that describe the same value."""
        pending, seen = [node], set()
        while pending:
            part = pending.pop()
            self._spend(0)
            if isinstance(part, dict) and id(part) not in seen:
                seen.add(id(part))
                self._spend(sum(4 + len(name) for name in _declared(part)))
                yield part
                for key in COMBINATIONS:
                    pending += reversed(_of_type(part, key, list))
                if "$ref" in part:
                    pending.append(self._references.target(part))


def _of_type(node: dict[str, Any], key: str, kind: type) -> Any:
    """The keyword's value, or an empty one if it is absent or malformed."""
    return node[key] if isinstance(node.get(key), kind) else kind()


def _description_count(node: dict[str, Any]) -> int:
    """How many descriptions of its value `node` joins, its own keywords being one."""
    is_own = any(key in node for key in (*_OBJECT_RULES, *ITEM_SCHEMAS, "const", "enum"))
    others = sum(key in node for key in ("anyOf", "oneOf", "$ref"))
    return is_own + others + len(_of_type(node, "allOf", list))


def _declared(node: dict[str, Any]) -> list[str]:
    required = (name for name in _of_type(node, "required", list) if isinstance(name, str))
    return [*_of_type(node, "properties", dict), *required]


def _overlap(parts: list[dict[str, Any]]) -> bool:
    """Whether two of the parts describe the structure of one inner value."""
    if len(parts) < 2:
        return False
    described: Counter[str | None] = Counter()
    for part in parts:
        described[None] += any(key in part for key in ITEM_SCHEMAS)
        for name, inner in _of_type(part, "properties", dict).items():
            described[name] += isinstance(inner, dict) and not _STRUCTURE.isdisjoint(inner)
    return max(described.values()) > 1


def _close(schema: dict[str, Any], parts: list[dict[str, Any]]) -> None:
    """Forbids undeclared keys, unless the parts declare none or have their own say about others."""
    names = dict.fromkeys((name for part in parts for name in _declared(part)), True)
    # Patterns leave room for the keys that they match, but only in the subschema that has them.
    says = ["additionalProperties", "const", "enum"] + ["patternProperties"] * (len(parts) > 1)
    if (
        any(_of_type(part, "properties", dict) for part in parts)
        and not any(key in part for part in parts for key in says)
        and all(_of_type(part, "minProperties", int) <= len(names) for part in parts)
        and isinstance(own := schema.get("properties", {}), dict)
    ):
        schema |= {"properties": own | names | own, "additionalProperties": False}


def _is_any_string(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return schema is True
    return schema.keys() <= _DROPPED | {"type", "format"} and (
        schema.get("type", "string") == "string" and str(schema.get("format")) not in _FORMATS
    )
