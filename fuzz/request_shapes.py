"""Turns a fuzzer's bytes into patterns, schemas and bodies, some of them huge or deep."""

from citric_rs.server.bodies import ChatBody, TextBody
from citric_rs.server.embeddings import EmbeddingsBody
from citric_rs.server.messages.body import MessagesBody
from citric_rs.server.responses.body import ResponsesBody

COUNTS = [0, 1, 2, 3, 5, 12, 30, 100, 250, 600, 1000, 3000, 30_000, 100_000, 10**6]
NUMBERS = [*COUNTS, -1, -2, 0.5, -0.1, 1e-9, 1e-300, 1e308, 99_991, 2**20]
NUMBERS += [2**31, 2**32, 2**63, 2**64, 10**400]
WORDS = ["", "a", "b", "name", "$ref", "auto", "none", "required", "text", "é🍋", "<s>", "\0", "\n"]
WORDS += ['"', "\\", "#", "%json {", "9" * 5000, "\ud800", "user", "assistant", "tool", "function"]
ATOMS = ["a", "b", "ab", " ", "é", ".", r"\w", r"\d", r"\s", r"\W", "[ab]", "[^a]", r"[\s\S]", ""]
ATOMS += [r"\p{L}", r"\x{1F34B}", "^", "$", "(?i)", "(?x)", "(?s)", "[", "]", "(", ")", "\\", "/"]
TYPES = ["object", "array", "string", "integer", "number", "boolean", "null"]
FORMATS = ["date", "time", "date-time", "duration", "email", "ipv6", "uri", "uuid4", "path"]
BOUNDS = ["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"]
BOUNDS += ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"]
REFERENCES = ["#", "#/$defs/a", "#/$defs/b", "#/properties/a", "#/allOf/0", "#a", "a", "//[", "#/"]
KEYWORDS = ["type", "properties", "patternProperties", "required", "items", "allOf", "anyOf"]
KEYWORDS += ["$ref", "$defs", "$id", "$schema", "format", "pattern", "enum", "propertyNames"]
FIELDS = sorted({*ChatBody.model_fields, *TextBody.model_fields, "user", "unknown"})
CALL = {"name": "a", "call_id": "a", "arguments": "{}"}
USE = {"type": "tool_use", "id": "a", "name": "a", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "a"}]}
MESSAGES = {
    "system": "a",
    "messages": [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, USE]},
        {"role": "user", "content": [RESULT]},
    ],
    "tools": [{"name": "a", "input_schema": {"properties": {"a": {}}, "required": []}}],
    "tool_choice": {"type": "auto"},
    "thinking": {"type": "enabled", "budget_tokens": 1},
    "max_tokens": 4,
}
RESPONSES = {
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
        {"type": "function_call", **CALL},
        {"type": "function_call_output", "call_id": "a", "output": "a"},
    ],
    "tools": [{"type": "function", "name": "a", "parameters": {"properties": {"a": {}}}}],
    "tool_choice": {"type": "function", "name": "a"},
    "text": {"format": {"type": "json_schema", "schema": {}}},
    "reasoning": {"effort": "low"},
    "max_output_tokens": 4,
}
# A good body for each route, and the fields that the route knows.
ROUTES = [
    ("/v1/embeddings", {"input": [[1, 2], [3]], "dimensions": 4}, EmbeddingsBody.model_fields),
    ("/v1/responses", RESPONSES, ResponsesBody.model_fields),
    ("/v1/messages", MESSAGES, MessagesBody.model_fields),
    ("/v1/messages/count_tokens", MESSAGES, MessagesBody.model_fields),
]


class Shapes:
    def __init__(self, data):
        self._bytes = iter(data)
        # All the repeats in one input multiply to at most this, or making it would take too long.
        self._growth_left = 10**6

    def pick(self, options):
        return options[next(self._bytes, 0) % len(options)]

    def times(self, item_size=1):
        count = self.pick(COUNTS) if self.pick([False, False, False, True]) else self.pick([1, 2])
        count = min(count, max(self._growth_left // (item_size + 1), 1))
        self._growth_left //= max(count, 1)
        return count

    def several(self, make):
        return [make() for _ in range(self.pick([1, 2, 3, 0]))]

    def pattern(self, depth=0):
        def inner():
            return self.pattern(depth + 1)

        match self.pick(range(7)) if depth < 5 else 0:
            case 0:
                return self.pick(ATOMS)
            case 1:
                return inner() + inner()
            case 2:
                return f"({inner()}|{inner()})"
            case 3:
                return f"({inner()}){self.pick('?*+')}"
            case 4:
                least, more = self.pick(COUNTS), self.pick(COUNTS)
                return f"({inner()}){{{least},{least + more}}}"
            case 5:
                part = inner()
                return part * self.times(len(part) // 4)
            case _:
                part, joint = inner(), self.pick(["|", ""])
                return joint.join(f"{part}{it}" for it in range(self.times(len(part) + 20)))

    def value(self, depth=0):
        match self.pick(range(7)) if depth < 3 else 0:
            case 0:
                return self.pick([None, True, False, *NUMBERS])
            case 1:
                word = self.pick(WORDS)
                return word * self.times(len(word))
            case 2:
                return self.several(lambda: self.value(depth + 1))
            case 3:
                return dict(self.several(lambda: (self.pick(WORDS), self.value(depth + 1))))
            case 4:
                item = self.value(depth + 1)
                return [item] * self.times(len(ascii(item)) // 4)
            case 5:
                item = self.value(depth + 1)
                return dict.fromkeys(map(str, range(self.times(len(ascii(item)) + 5))), item)
            case _:
                item = self.value(depth + 1)
                for _ in range(self.pick([1, 60, 110, 190, 210])):
                    item = [item]
                return item

    def schema(self, depth=0):
        schema = {}
        for _ in range(self.pick([0, 1, 2, 2, 3, 4]) if depth < 4 else 0):
            schema |= self._keywords(lambda: self.schema(depth + 1))
        return schema

    def _keywords(self, inner):
        def many(item):
            return [item] * self.times(len(ascii(item)) + 10)

        match self.pick(range(15)):
            case 0:
                return {"type": self.pick(TYPES)}
            case 1:
                properties = dict(self.several(lambda: (self.pick(WORDS), inner())))
                return {"type": "object", "properties": properties}
            case 2:
                properties = {f"k{at}": it for at, it in enumerate(many(inner()))}
                return {"properties": properties, "required": self.pick([[], list(properties)])}
            case 3:
                return {self.pick(["items", "additionalProperties", "propertyNames"]): inner()}
            case 4:
                key = self.pick(["allOf", "anyOf", "oneOf", "prefixItems"])
                return {key: self.several(inner) if self.pick([1, 0]) else many(inner())}
            case 5:
                return {self.pick(BOUNDS): self.pick(NUMBERS)}
            case 6:
                return {"type": "string", "pattern": self.pattern(2)}
            case 7:
                return {"format": self.pick(FORMATS)}
            case 8:
                return {self.pick(["const", "enum"]): self.value(1)}
            case 9:
                return {self.pick(["$ref", "$ref", "$id", "$anchor"]): self.pick(REFERENCES)}
            case 10:
                return {"$defs": {"a": inner(), "b": inner()}}
            case 11:
                patterns = (f"^{at}{self.pattern(4)}" for at in range(self.times(1000)))
                return {"patternProperties": dict.fromkeys(patterns, inner())}
            case 12:
                return self._chain(inner())
            case 13:
                pattern, key = self.pattern(3), self.pick(["allOf", "oneOf"])
                count = self.times(len(pattern) + 20)
                return {
                    key: [{"type": "string", "pattern": f"{pattern}{at}"} for at in range(count)]
                }
            case _:
                return {self.pick(KEYWORDS): self.value(1)}

    def _chain(self, last):
        """Definitions that each refer to the next, once or twice."""
        form, siblings = self.pick(range(5)), self.pick([{}, {"type": "object"}])
        definitions = {"0": last}
        for at in range(min(self.pick(COUNTS), self.times(100) * 30)):
            link = {"$ref": f"#/$defs/{at}", **siblings}
            definitions[str(at + 1)] = [
                link,
                {"type": "object", "properties": {"a": link, "b": link}, "required": ["a", "b"]},
                {"type": "array", "items": link, "minItems": 2},
                {"anyOf": [link, link]},
                {"allOf": [link, link]},
            ][form]
        return {"$defs": definitions, "$ref": f"#/$defs/{len(definitions) - 1}"}

    def message(self):
        call = {"id": "a", "function": {"name": "a", "arguments": self.value(1)}}
        fields = ["content", "role", "tool_calls", "function_call", "reasoning_content", "name"]
        return self.pick(
            [
                {"role": "user", "content": "a"},
                {"role": "user", "content": [{"type": "text", "text": self.value(2)}]},
                {"role": "assistant", "content": None, "tool_calls": [call]},
                {"role": "assistant", self.pick(fields): self.value(1)},
            ]
        )

    def field(self):
        match self.pick(range(6)):
            case 0:
                tools = self.several(
                    lambda: {"name": self.pick(WORDS), "parameters": self.schema(1)}
                )
                return {"tools": tools, "tool_choice": self.pick(["required", "auto", "a"])}
            case 1:
                return {"messages": self.several(self.message) * self.times(100)}
            case 2:
                return {"logit_bias": {str(self.pick(NUMBERS + WORDS)): self.pick(NUMBERS)}}
            case 3:
                allowed = {"mode": self.pick(WORDS), "tools": self.value(1)}
                return {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
            case _:
                return {self.pick(FIELDS): self.value()}

    def spoiled(self, value):
        """`value`, with one thing within it replaced or repeated."""
        if isinstance(value, dict | list) and value and self.pick([True, True, True, False]):
            key = self.pick(list(value) if isinstance(value, dict) else range(len(value)))
            value = value.copy()
            value[key] = self.spoiled(value[key])
            return value
        if isinstance(value, list) and self.pick([True, False]):
            return value * self.times(len(ascii(value)))
        return self.value(1)

    def routed_body(self):
        path, body, fields = self.pick(ROUTES)
        more = self.several(lambda: (self.pick(list(fields)), self.value(1)))
        return path, self.spoiled(body) if self.pick([True, False]) else body | dict(more)
