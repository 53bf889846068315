"""How each family of models writes a call to a tool: what marks one, and how to enforce one."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from citric_rs.errors import RequestError
from citric_rs.text.constraints import check_grammar_length, schema_source

if TYPE_CHECKING:
    from citric_rs.text.tokenizer import Tokenizer

Schema = Mapping[str, Any]

# What models write before a call in JSON, in place of their opener.
_LEADS = ("", "[", "```", "```[", "```json", "```json[", "<tools>", "<function_call>")


class Lark:
    """A grammar that is being written."""

    def __init__(self, tokenizer: "Tokenizer") -> None:
        self.tokenizer = tokenizer
        self._rules: list[str] = []
        self._written = self._read = 0

    def rule(self, body: str) -> str:
        self._written += len(body)
        check_grammar_length(self._written)
        self._rules.append(f"rule_{len(self._rules)}: {body}")
        return f"rule_{len(self._rules) - 1}"

    def json(self, schema: Schema) -> str:
        source = schema_source(schema)
        self._read += len(repr(schema))
        check_grammar_length(self._read)
        return self.rule(f"%json {source}")

    def marker(self, text: str) -> str:
        """A control token, or else plain text."""
        token = self.tokenizer.control_id(text)
        return _literal(text) if token is None else f"<[{token}]>"

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Form:
    opener: str | None = None
    """Without one, calls take up a whole reply."""
    closer: str | None = None
    others: tuple[str, ...] = ()
    """Further control tokens that belong to a call."""
    ends: tuple[str, ...] = ()
    """Control tokens with which the model hands over to the tool."""
    separator: str | None = None
    """What stands between two enforced calls, if the template can show more than one."""

    def unmarked_starts(self, tools: Collection[str]) -> list[str]:
        """How a reply begins, white space aside, if it is all calls and has no opener."""
        objects = [f'{{"name":"{name}",' for name in tools] if self.opener else ["{"]
        named = [f"[{name}(" for name in tools]
        named += [f"call:{name}{{" for name in tools] + [f"<function={name}>" for name in tools]
        return [lead + start for lead in _LEADS for start in objects] + named

    def rule(self, lark: Lark, name: str, parameters: Schema) -> str:
        raise NotImplementedError

    def grammar(
        self,
        tokenizer: "Tokenizer",
        tools: Sequence[Schema],
        *,
        several: bool,
        answer: Schema | None = None,
    ) -> str:
        """Calls of `tools`, or else an `answer` in JSON if there is one."""
        lark = Lark(tokenizer)
        empty = {"properties": {}, "additionalProperties": False}
        functions = (tool["function"] for tool in tools)
        calls = (
            self.rule(lark, it["name"], {"type": "object", **(it.get("parameters") or empty)})
            for it in functions
        )
        start = call = lark.rule(" | ".join(map(lark.rule, calls)))
        if several and self.separator is not None:
            start += f" ({_literal(self.separator) if self.separator else ''} {call})*"
        return lark.source(start if answer is None else f"{start} | {lark.json(answer)}")


class Qwen(Form):
    opener, closer, separator = "<tool_call>", "</tool_call>", "\n"

    def rule(self, lark: Lark, name: str, parameters: Schema) -> str:
        head, tail = _literal(f'\n{{"name": {_literal(name)}, "arguments": '), _literal("}\n")
        opener, closer = lark.marker(self.opener), lark.marker(self.closer)
        return f"{opener} {head} {lark.json(parameters)} {tail} {closer}"


class Llama3(Form):
    ends = ("<|eom_id|>",)

    def rule(self, lark: Lark, name: str, parameters: Schema) -> str:
        head = _literal(f'{{"name": {_literal(name)}, "parameters": ')
        return f'{head} {lark.json(parameters)} "}}"'


class Gemma4(Form):
    """Like JSON, but keys are bare and strings stand unescaped between control tokens."""

    QUOTE = '<|"|>'
    opener, closer, separator = "<|tool_call>", "<tool_call|>", ""
    others, ends = (QUOTE,), ("<|tool_response>",)

    _NOTES = frozenset(("description", "title", "default", "examples"))
    _MOST_KEYS = 200
    """The rule for an object grows as the square of its optional keys."""

    def rule(self, lark: Lark, name: str, parameters: Schema) -> str:
        arguments = self._value(lark, parameters, parameters)
        opener, closer = lark.marker(self.opener), lark.marker(self.closer)
        return f"{opener} {_literal(f'call:{name}')} {arguments} {closer}"

    def _value(self, lark: Lark, schema: Any, root: Schema) -> str:
        """Plain schemas get the model's own notation. JSON serves for all the others."""
        if not isinstance(schema, Mapping):
            return lark.json({"allOf": [schema]})
        quote, keys = lark.marker(self.QUOTE), schema.keys() - self._NOTES - {"type"}
        match schema:
            case _ if lark.tokenizer.control_id(self.QUOTE) is None:
                pass
            case {"type": "string"} if not keys:
                return lark.rule(rf"{quote} /(.|\n)+/? {quote}")
            case {"type": "string", "enum": [*words]} if (
                keys == {"enum"} and words and all(isinstance(word, str) and word for word in words)
            ):
                return lark.rule(f"{quote} ({' | '.join(map(_literal, words))}) {quote}")
            case {"type": "array", "items": items} if keys == {"items"}:
                item = self._value(lark, items, root)
                return lark.rule(f'"[" ({item} ("," {item})*)? "]"')
            case {"type": "object", "properties": {**properties}} if (
                keys <= {"properties", "required", "additionalProperties", "$defs"}
                and len(properties) <= self._MOST_KEYS
                and isinstance(required := schema.get("required", []), list)
                and all(isinstance(key, str) and key in properties for key in required)
                and all(re.fullmatch(r"[\w-]+", str(key)) for key in properties)
            ):
                pairs = {
                    lark.rule(f"{_literal(f'{key}:')} {self._value(lark, value, root)}"): key
                    in required
                    for key, value in sorted(properties.items(), key=lambda item: str(item[0]))
                }
                return lark.rule(f'"{{" {_listed(pairs)} "}}"')
        needed = ("$defs", "definitions") if "$ref" in repr(schema) else ()
        return lark.json({key: root[key] for key in needed if key in root} | dict(schema))


def _listed(rules: Mapping[str, bool]) -> str:
    """The rules in order with commas between, each left out at will unless it is required."""
    later = [f'("," {rule}){"" if required else "?"}' for rule, required in rules.items()]
    starts = []
    for index, (rule, required) in enumerate(rules.items()):
        starts.append(" ".join([rule, *later[index + 1 :]]))
        if required:
            return f"({' | '.join(starts)})"
    return f"({' | '.join(starts)})?" if starts else ""


def _form(template: str) -> Form | None:
    if Gemma4.opener in template:
        return Gemma4()
    if Qwen.opener in template and "<function=" not in template:
        return Qwen()
    if '"parameters"' in template and "ipython" in template:
        return Llama3()
    return None


def form_of(template: str) -> Form:
    """The form that a chat template teaches its model."""
    if form := _form(template):
        return form
    raise RequestError(
        "tools need a chat template that writes calls as Qwen, Llama 3 or Gemma 4 does, and this "
        "model's does not; choose such a model, or use json_schema"
    )


def shows_one_call(template: str) -> bool:
    """Whether a turn with a call has room for nothing else: no text, and no second call."""
    form = _form(template)
    return form is not None and form.separator is None
