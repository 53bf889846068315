"""Jinja's sandbox, which keeps a template from the host, with limits on its time and memory.

Templates come with downloads. Every value that one makes is weighed, and every loop and call looks
at the clock. The few operations whose result can dwarf their operands are priced beforehand, and
any filter or method that is not listed here is refused.
"""

import json
import re
import string
import time
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, Sequence, ValuesView
from contextvars import ContextVar
from functools import lru_cache, wraps
from types import BuiltinFunctionType
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, runtime, sandbox, utils, visitor

MOST_SOURCE = 1 << 17

_FILTERS = """abs capitalize count d default dictsort e escape first float format indent int items
    join last length list lower map max min reject rejectattr replace reverse safe select selectattr
    sort string title tojson trim unique upper"""
_METHODS = """capitalize casefold copy count endswith find format get index isalnum isalpha isdigit
    islower isnumeric isspace isupper items join keys lower lstrip partition removeprefix
    removesuffix replace rfind rpartition rsplit rstrip split splitlines startswith strip title
    upper values"""
_SEARCHES = {"lstrip", "rfind", "rpartition", "rsplit", "rstrip", "strip", "trim"}
_CONTAINERS = (list, tuple, set, ItemsView, KeysView, ValuesView)


def render(source: str, variables: Mapping[str, Any]) -> str:
    """Renders as `transformers` does. Passing a limit is a `jinja2.TemplateRuntimeError`."""
    if len(source) > MOST_SOURCE:
        _stop(f"it has more than {MOST_SOURCE} characters")
    token = _meter.set(_Meter(_size(dict(variables), most=1 << 32)))
    try:
        return _compile(source).render(variables)
    finally:
        _meter.reset(token)


class _Meter:
    """What one rendering may spend, which grows with the size of its input."""

    def __init__(self, given: int) -> None:
        self._most = (1 << 20) + 8 * given
        self._left = 64 * self._most
        # Gemma 4's template takes five seconds over a thousand short messages.
        self._seconds = min(2 + given / 2000, 60)
        self._deadline = time.thread_time() + self._seconds

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            _stop("it makes far more text than it was given")
        if time.thread_time() > self._deadline:
            _stop(f"it has not ended after {self._seconds:.0f} seconds")

    def weigh(self, value: Any) -> int:
        return self.foresee(_size(value, self._most))

    def foresee(self, size: int) -> int:
        if size > self._most:
            _stop(f"it makes a value of more than {self._most} characters")
        self.spend(size)
        return size


_meter: ContextVar[_Meter] = ContextVar("meter")


def _stop(reason: str) -> NoReturn:
    raise jinja2.exceptions.SecurityError(reason)


def _size(value: Any, most: int) -> int:
    """About the length of `value` as text, or anything above `most`."""
    size, pending = 0, [value]
    while pending and size <= most:
        value = pending.pop()
        size += 1
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, int):
            size += (value.bit_length() // 16) ** 2  # Arithmetic takes the square of the length.
        elif isinstance(value, dict):
            pending += value.items()
        elif isinstance(value, _CONTAINERS):
            pending += value
    return size


def _weighed(value: Any) -> Any:
    _meter.get().weigh(value)
    return value


def _price(name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """Stops a filter, a method or an operator whose work is the product of its operands."""
    meter = _meter.get()
    given = meter.weigh(list(arguments))
    texts = [argument for argument in arguments if isinstance(argument, str)]
    count = max((it for it in arguments if isinstance(it, int)), default=1)
    if name in _SEARCHES:
        meter.spend(len(str(subject)) * max(map(len, texts), default=0) // 16)
    elif name == "replace":
        places = max((str(subject).count(str(it)) for it in arguments[:1]), default=0)
        meter.foresee(places * given)
    elif name == "join":
        meter.foresee(len(subject) * given)
    elif name == "indent":
        meter.foresee((len(str(subject).splitlines()) + 1) * (given + abs(count)))
    elif name == "%":
        _price_fields(re.findall(r"%(%|[-+ #.\d]*[*(]?)", str(subject)), given)
    elif name == "format":
        _price_fields([spec or "" for _, _, spec, _ in string.Formatter().parse(subject)], given)


def _price_fields(specifications: Sequence[str], given: int) -> None:
    if any(re.search(r"[*({]|\d{3}", specification) for specification in specifications):
        _stop("it formats a field that could be wider than 99")
    _meter.get().foresee(len(specifications) * (given + 99))


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    # Some filters are passed Jinja's context before their subject.
    at = int(hasattr(function, "jinja_pass_arg"))

    @wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        subject, rest = arguments[at], arguments[at + 1 :]
        if name == "join":
            subject = _weighed(list(subject))
        if name == "replace" and not rest:
            _stop("it gives `replace` its arguments by name")
        _price(name, subject, [*rest, *named.values()])
        return _weighed(function(*arguments[:at], subject, *rest, **named))

    return call


class _Environment(sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if isinstance(obj, str | int | float) or isinstance(value, BuiltinFunctionType):
            return attr in _METHODS.split()
        return super().is_safe_attribute(obj, attr, value)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if (safe := super().wrap_str_format(value)) is None:
            return None
        priced = _metered("format", lambda _, *arguments, **named: safe(*arguments, **named))
        return lambda *arguments, **named: priced(value.__self__, *arguments, **named)

    def call(
        self, context: runtime.Context, function: Any, /, *arguments: Any, **named: Any
    ) -> Any:
        given = [*arguments, *(it for name, it in named.items() if not name.startswith("_"))]
        owner = getattr(function, "__self__", None)
        if not isinstance(owner, str):
            _weighed(given)
        elif function.__name__ == "join" and arguments:
            arguments = (_weighed(list(arguments[0])),)
            _price("join", arguments[0], [owner])
        else:
            _price(function.__name__, owner, given)
        return _weighed(super().call(context, function, *arguments, **named))

    def call_binop(self, context: runtime.Context, operator: str, left: Any, right: Any) -> Any:
        meter = _meter.get()
        if operator == "%" and isinstance(left, str):
            _price("%", left, [right])
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            meter.foresee((left.bit_length() * abs(right) // 16) ** 2)
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            times, repeated = (left, right) if isinstance(left, int) else (right, left)
            if not isinstance(repeated, float):
                meter.foresee(abs(times) * meter.weigh(repeated))
        return _weighed(super().call_binop(context, operator, left, right))


class _Weighing(visitor.NodeTransformer):
    """Passes what the environment's hooks never see through the filter `_weighed`."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        def weighed(value: nodes.Expr) -> nodes.Filter:
            return nodes.Filter(value, "_weighed", [], [], None, None, lineno=node.lineno)

        if isinstance(node, nodes.Extends | nodes.Include | nodes.Import | nodes.FromImport):
            _stop("it reads other files")
        super().generic_visit(node)
        if isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [weighed(part) for part in node.nodes]
        elif isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(weighed(nodes.Const(0)), lineno=node.lineno))
        if isinstance(node, nodes.Tuple) and node.ctx != "load":
            return node
        made = nodes.Concat | nodes.List | nodes.Dict | nodes.Tuple | nodes.Compare | nodes.Test
        return weighed(node) if isinstance(node, made) else node


class _Namespace(utils.Namespace):
    def __repr__(self) -> str:
        # Namespaces can be made to hold each other after they were weighed.
        return "<Namespace>"


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""

    def pieces() -> Iterator[str]:
        for piece in json.JSONEncoder(ensure_ascii=ensure_ascii, **options).iterencode(value):
            meter.spend(len(piece))
            yield piece

    meter, indent = _meter.get(), options.get("indent")
    if options.keys() - {"indent", "separators", "sort_keys"}:
        _stop("tojson takes only indent, separators, sort_keys and ensure_ascii")
    if (abs(indent) if isinstance(indent, int) else len(indent or "")) > 99:
        _stop("it indents JSON by more than 99")
    return "".join(pieces())


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = _Environment(
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,
        extensions=[_GenerationTag, ext.loopcontrols],
    )
    filters = environment.filters | {"tojson": _to_json}
    environment.filters = {
        name: _metered("%" if name == "format" else name, filters[name])
        for name in _FILTERS.split()
    }
    # A filter that takes the context is not folded into a constant, which would go unweighed.
    environment.filters["_weighed"] = jinja2.pass_context(lambda _, value: _weighed(value))
    environment.globals = {"range": sandbox.safe_range, "dict": dict, "namespace": _Namespace}
    tree = _Weighing().visit(environment.parse(source))
    return environment.from_string(tree.set_environment(environment))
