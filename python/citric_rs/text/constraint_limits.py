"""Refuses the schemas and patterns that `llguidance` cannot compile in bounded time and memory.

It has limits of its own, but recurses, copies and expands in places that none of them covers.
"""

import heapq
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from citric_rs.errors import RequestError
from citric_rs.text.schemas import COMBINATIONS, ITEM_SCHEMAS, NAMED_SCHEMAS

MOST_SIZE = 500_000
MOST_DEPTH = 1000
"""Of subschemas within each other, through `$ref`. The compiler recurses that deep."""
MOST_REQUIRED_CHARACTERS = 1 << 18
"""The matcher holds all the text that is dictated next, however little of it is generated."""
MOST_OPTIONAL_PARTS = 256
"""In a row, in a pattern. The lexer's work grows as their square."""
MOST_BRANCHES = 15_000
"""Of the patterns that one string must match, multiplied. The lexer tries each combination."""

# What things add to the size. A character of a pattern adds 1.
_SUBSCHEMA_SIZE = 8
_OPERATOR_SIZE = 16
_CASELESS_CLASS_SIZE = 1000
_COMBINATION_SIZE = 30

_PATTERN_PART = re.compile(
    r"""(?P<open>\((?:\?P?<[^>]{0,200}>|\?[a-zA-Z-]{0,20}:?)?)
    | (?P<repeat>[?*+]|\{\s*(?P<least>\d{0,20})[\d\s,]{0,40}\})\??
    | (?P<anchor>[$^]|\\[Az])
    | (?P<set>\[\^?\]?|\\[pP]\{[^}]{0,60}\}|\\[pP].|\\[dswDSW]|\.)
    | (?P<text>[^][(){}|?*+\\.^$]+(?=[^][(){}|?*+\\.^$]))  # Its last character may be repeated.
    | \\[xuU]\{\w{0,9}\} | \\. | .""",
    re.VERBOSE | re.DOTALL,
)
_CLASS_PART = re.compile(r"\\.|\[\^?\]?|.", re.DOTALL)


def _too_large() -> RequestError:
    return RequestError(
        f"the constraint is too large: its size is over the limit of {MOST_SIZE}. Use fewer "
        "tools, properties, alternatives or parts of patterns"
    )


@dataclass(frozen=True)
class Cost:
    size: int = 0
    """Roughly the compiler's work."""
    required: int = 0
    """The most characters that may have to be written, as when each repeat has its least count."""
    options: int = 1
    """The alternatives at the top. Each gets a copy of what they are joined with."""
    branches: Mapping[str | None, int] = field(default_factory=dict)
    """The most that any string has within each property, and under None within any part."""

    @property
    def weight(self) -> int:
        """Roughly a matcher's memory, in units of 32 bytes. Dictated text takes a state a byte."""
        return self.size + 16 * self.required

    @property
    def most_branches(self) -> int:
        return max(self.branches.values(), default=1)

    def __post_init__(self) -> None:
        if self.size > MOST_SIZE:
            raise _too_large()
        if self.required > MOST_REQUIRED_CHARACTERS:
            raise RequestError(
                f"the constraint can require over {MOST_REQUIRED_CHARACTERS} characters, which is "
                "the limit; lower its least counts and lengths"
            )


@dataclass
class _Group:
    """A group of a pattern, as far as it has been read."""

    required: int = 0
    is_optional: bool = False
    optional_run: int = 0
    """The optional parts that it ends with."""

    def then(self, part: "_Group") -> "_Group":
        run = self.optional_run + max(part.optional_run, part.is_optional)
        if run > MOST_OPTIONAL_PARTS:
            raise RequestError(
                f"the pattern has over {MOST_OPTIONAL_PARTS} optional parts in a row, which is the "
                "limit; use a count, such as a{0,1000}"
            )
        return _Group(
            self.required + part.required,
            self.is_optional and part.is_optional,
            run if part.is_optional else part.optional_run,
        )

    def otherwise(self, branch: "_Group") -> "_Group":
        return _Group(
            max(self.required, branch.required),
            self.is_optional or branch.is_optional,
            max(self.optional_run, branch.optional_run),
        )


def pattern_cost(pattern: str) -> Cost:
    """Reads the syntax only as far as costs need. `llguidance` finds the mistakes."""
    size = Cost(len(pattern)).size
    flags = "".join(re.findall(r"\(\?([a-zA-Z]{1,20})[-:)]", pattern))
    if "x" in flags:
        pattern = "".join(pattern.split())
    # The branches before the last `|`, the parts since then but the last, and that last part.
    nothing = _Group(is_optional=True)
    branches, before, last = _Group(), nothing, None
    outer: list[tuple[_Group, _Group]] = []
    branch_count = 2
    for part, classes in _pattern_parts(pattern):
        is_operator = part["open"] or part["repeat"]
        branch_count += part[0] == "|" or bool(part["repeat"])
        size += _OPERATOR_SIZE * bool(is_operator)
        size += classes * (_CASELESS_CLASS_SIZE if "i" in flags else _OPERATOR_SIZE)
        if size > MOST_SIZE:
            raise _too_large()
        if part["repeat"] and last:
            least = int(part["least"] or part[0][0] == "+")
            required = Cost(size, last.required * max(least, 1)).required
            last = _Group(required, last.is_optional or least == 0, last.optional_run)
            continue
        before, last = before.then(last) if last else before, None
        if part["open"]:
            outer.append((branches, before))
            branches, before = _Group(), nothing
        elif part[0] == ")" and outer:
            last = branches.otherwise(before)
            branches, before = outer.pop()
        elif part[0] == "|":
            branches, before = branches.otherwise(before), nothing
        else:
            last = nothing if part["anchor"] else _Group(required=len(part["text"] or "."))
    whole = branches.otherwise(before.then(last) if last else before)
    return Cost(size, whole.required, branches={None: min(branch_count, MOST_BRANCHES)})


def _pattern_parts(pattern: str) -> Iterator[tuple[re.Match[str], int]]:
    """Each part, and the number of character classes in it."""
    end = 0
    while part := _PATTERN_PART.match(pattern, end):
        end, classes, depth = part.end(), int(bool(part["set"])), int(part[0][0] == "[")
        while depth and (inner := _CLASS_PART.match(pattern, end)):
            end = inner.end()
            depth += (inner[0][0] == "[") - (inner[0] == "]")
            classes += inner[0][0] == "[" or inner[0] in (r"\p", r"\P", r"\w", r"\W", r"\S", r"\D")
        yield part, classes


def schema_cost(schema: dict[str, Any]) -> Cost:
    """`schema` comes from `schemas.rewrite`."""
    definitions = {f"#/$defs/{name}": it for name, it in schema.get("$defs", {}).items()}
    definitions["#"] = schema
    costs: dict[str, Cost] = {}
    total = Cost()
    for name in _leaves_first(definitions):
        costs[name] = _cost(definitions[name], costs)
        total = Cost(total.size + costs[name].size, costs[name].required)
    return total


def _leaves_first(definitions: dict[str, Any]) -> list[str]:
    """The names, each after those that it refers to unless they form a cycle. Checks the depth."""
    nesting, references = {}, {}
    for name, definition in definitions.items():
        found = list(_descendants(definition, 1))
        nesting[name] = max((depth for _, depth in found), default=1)
        references[name] = [node["$ref"] for node, _ in found if node.get("$ref") in definitions]

    order, depths, in_cycles = [], dict[str, int](), 0
    path, seen = [("#", iter(references["#"]))], {"#"}
    while path:
        name, rest = path[-1]
        if unseen := next((it for it in rest if it not in seen), None):
            seen.add(unseen)
            path.append((unseen, iter(references[unseen])))
            continue
        path.pop()
        order.append(name)
        if all(it in depths for it in references[name]):
            depths[name] = nesting[name] + max((depths[it] for it in references[name]), default=0)
        else:
            # The compiler's path through a cycle may take in every definition that leads to one.
            in_cycles += nesting[name]
    if in_cycles + max(depths.values(), default=0) > MOST_DEPTH:
        raise RequestError(
            f"the schema is too deep: through $ref it nests over {MOST_DEPTH} subschemas, which is "
            "the limit; flatten it"
        )
    return order


def _descendants(node: Any, depth: int) -> Iterator[tuple[dict[str, Any], int]]:
    pending = [(node, depth)]
    while pending:
        node, depth = pending.pop()
        if isinstance(node, dict):
            yield node, depth
            keys = (*COMBINATIONS, *ITEM_SCHEMAS, *NAMED_SCHEMAS, "additionalProperties")
            pending += [(it, depth + 1) for key in keys for it in _subschemas(node, key)]


def _subschemas(node: dict[str, Any], key: str) -> list[Any]:
    if key not in node:
        return []
    if key in NAMED_SCHEMAS:
        return list(node[key].values()) if isinstance(node[key], dict) else []
    return node[key] if isinstance(node[key], list) else [node[key]]


def _cost(node: Any, known: dict[str, Cost], *, is_joined: bool = False) -> Cost:
    """A definition that `is_joined` with other keywords is copied; otherwise it is shared."""
    if not isinstance(node, dict):
        return Cost(_SUBSCHEMA_SIZE)
    is_joined = is_joined or len(node) > 1 + ("$defs" in node) + ("x-guidance" in node)
    parts = [_own_cost(node, known)]
    every = _subschemas(node, "allOf")
    parts += [_cost(it, known, is_joined=is_joined or len(every) > 1) for it in every]
    for key in node.keys() & {"anyOf", "oneOf"}:
        options = _within_size(
            _cost(it, known, is_joined=is_joined) for it in _subschemas(node, key)
        )
        parts.append(_either(options))
        if key == "oneOf":  # Each pair is compared, to see that no value fits both.
            _check_pairs(options)
            parts.append(Cost(parts[-1].options ** 2 // 100))
    if type(node.get("multipleOf")) in (int, float):
        parts.append(_multiple_cost(node["multipleOf"]))
    if "enum" in node:
        parts.append(_either(map(_constant_cost, _subschemas(node, "enum"))))
    if "const" in node:
        parts.append(_constant_cost(node["const"]))
    if target := known.get(node.get("$ref", "")):
        shared = Cost(required=target.required, branches={None: target.most_branches})
        parts.append(target if is_joined else shared)

    joint = parts[0]
    for part in parts[1:]:
        size = joint.size * part.options + part.size * joint.options
        joint = Cost(size, max(joint.required, part.required), joint.options * part.options)
    branches = _joint_branches(parts)
    combinations = max(branches.values(), default=1) - max(it.most_branches for it in parts)
    size = joint.size + _COMBINATION_SIZE * combinations
    return Cost(size, joint.required, joint.options, branches)


def _joint_branches(parts: Iterable[Cost]) -> dict[str | None, int]:
    joint: dict[str | None, int] = {}
    for part in parts:
        before, added = joint.get(None, 1), part.branches.get(None, 1)
        for key in {*part.branches, *(joint if added > 1 else ())}:
            factors = max(joint.get(key, 1), before), max(part.branches.get(key, 1), added)
            joint[key] = _branch_product(factors)
    return joint


def _check_pairs(costs: Iterable[Cost]) -> None:
    _branch_product(heapq.nlargest(2, (it.most_branches for it in costs)))


def _branch_product(factors: Iterable[int]) -> int:
    product = math.prod(factors)
    if product > MOST_BRANCHES:
        raise RequestError(
            f"the patterns or multiples that one value must fit have over {MOST_BRANCHES} "
            "combinations, which is the limit; merge them into one"
        )
    return product


def _within_size(costs: Iterable[Cost]) -> list[Cost]:
    """Stops as soon as they are too large together."""
    taken, size = [], 0
    for it in costs:
        taken.append(it)
        size += it.size
        if size > MOST_SIZE:
            raise _too_large()
    return taken


def _either(costs: Iterable[Cost]) -> Cost:
    options = _within_size(costs)
    branches: dict[str | None, int] = {}
    for option in options:
        branches |= {key: max(it, branches.get(key, 1)) for key, it in option.branches.items()}
    return Cost(
        sum(it.size for it in options),
        max((it.required for it in options), default=0),
        max(sum(it.options for it in options), 1),
        branches,
    )


def _multiple_cost(divisor: float) -> Cost:
    """The lexer may explore every remainder, so each counts as a branch."""
    _, digits, exponent = Decimal(repr(divisor)).normalize().as_tuple()
    # Zeros at the end cost less than other digits.
    remainders = int("".join(map(str, digits))) << 2 * min(max(int(exponent), 0), 5)
    if remainders > MOST_BRANCHES:
        raise RequestError(
            f"multipleOf has too many digits in {divisor!r:.40}; use a smaller or rounder number"
        )
    return Cost(_COMBINATION_SIZE * remainders, branches={None: remainders})


def _constant_cost(value: Any) -> Cost:
    text = repr(value)
    values = 1 if isinstance(value, str) else 1 + text.count(",") + text.count("[")
    return Cost(values * _SUBSCHEMA_SIZE // 2 + len(text) // 8, len(text))


def _own_cost(node: dict[str, Any], known: dict[str, Cost]) -> Cost:
    """Of the keywords for strings, arrays and objects."""

    def count(key: str) -> int:
        return node[key] if isinstance(node.get(key), int) else 0

    def names(key: str) -> list[str]:
        given = node.get(key)
        return [it for it in given if isinstance(it, str)] if isinstance(given, dict | list) else []

    def costs(*keys: str) -> list[Cost]:
        return _within_size(_cost(it, known) for key in keys for it in _subschemas(node, key))

    key_patterns, declared, required = map(names, ("patternProperties", "properties", "required"))
    own = [node["pattern"]] if isinstance(node.get("pattern"), str) else []
    each_pattern = _within_size(map(pattern_cost, [*own, *key_patterns]))
    _check_pairs(each_pattern)
    patterns = _either(each_pattern)
    items = _either(costs(*ITEM_SCHEMAS))
    values = dict(zip(declared, costs("properties"), strict=False))
    others = _either(costs("patternProperties", "additionalProperties"))

    keys = {*declared, *required}
    size = _SUBSCHEMA_SIZE + patterns.size + items.size + sum(it.size for it in values.values())
    # For each key, the compiler hashes the list of all that follow.
    size += sum(1 + len(key) // 8 for key in keys) + len(keys) ** 2 // 500
    # Each key may get a copy of the other keys' schema, and each pair of patterns is compared.
    size += others.size * (1 + len(keys) if key_patterns else 1 + len(keys - values.keys()))
    size += patterns.size * len(key_patterns) * 4
    if count("minProperties") or count("maxProperties"):
        size += len(keys - {*required}) ** 2 * 4

    text = {key: len(key) + values.get(key, others).required for key in keys}
    optional = max((text[key] for key in keys - {*required}), default=0)
    fields = sum(text[key] for key in {*required}) + max(optional, others.required)
    repeated = max(count("minItems"), 1) * (items.required + 1)
    extra = count("minProperties") * (others.required + patterns.required)
    most_required = max(patterns.required, count("minLength"), repeated, fields + extra)

    # A format is one more pattern, and a declared key may match one of the keys' patterns too.
    formats, matching = 2 if "format" in node else 1, others.most_branches if key_patterns else 1
    own_branches = _branch_product([patterns.most_branches, formats])
    branches: dict[str | None, int] = {
        key: _branch_product([it.most_branches, matching]) for key, it in values.items()
    }
    branches[None] = max(own_branches, items.most_branches, others.most_branches)
    return Cost(size, most_required, branches={key: it for key, it in branches.items() if it > 1})
