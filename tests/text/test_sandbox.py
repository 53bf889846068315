"""A template from a file can neither reach the host nor run or grow without end."""

import tracemalloc

import pytest

from citric_rs import ModelError
from citric_rs.chat import sandbox
from citric_rs.chat.prompt import render_chat

MESSAGES = [{"role": "user", "content": "a lime"}]
BIG = "{% set big = 'a\\n' * 200000 %}"


def sixty_times(start, step):
    opening = "{% set ns = namespace(x=" + start + ") %}{% for _ in range(60) %}"
    return opening + step + "{% endfor %}{{ ns.x }}"


def render(template, messages=MESSAGES):
    return render_chat(template, {"messages": messages})


@pytest.mark.parametrize(
    "template",
    [
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
        "{{ raise_exception.__globals__['sandbox'] }}",
        "{{ '{0.__globals__[json]}'.format(strftime_now) }}",
        "{{ messages | attr('__class__') }}",
        "{{ (messages | map('string')).gi_frame.f_globals }}",
        "{{ messages.append(1) }}",
        "{{ lipsum.__globals__ }}",
    ],
)
def test_the_host_is_out_of_reach(template):
    with pytest.raises(ModelError, match="cannot be run"):
        render(template)


@pytest.mark.parametrize("tag", ["include", "extends"])
def test_no_file_is_read(tag, tmp_path):
    (tmp_path / "note").write_text("private")
    with pytest.raises(ModelError, match="other files"):
        render(f"{{% {tag} '{tmp_path}/note' %}}")


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
    ],
)
def test_an_endless_template_is_stopped(template):
    with pytest.raises(ModelError, match="not ended after 2 seconds"):
        render(template)


@pytest.mark.parametrize(
    "template",
    [
        "{{ 'a' * 10 ** 9 }}",
        "{{ 10 ** 9 * [0] }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a'.ljust(10 ** 9) }}",
        "{{ 'a' | center(10 ** 9) }}",
        "{{ 'a\\nb' | indent(10 ** 9) }}",
        "{{ [1] | tojson(indent=10 ** 9) }}",
        "{{ '%1000000000d' % 1 }}",
        "{{ '%*d' | format(10 ** 9, 1) }}",
        "{{ '{:{}}'.format(1, 10 ** 9) }}",
        "{{ (1).to_bytes(10 ** 9) }}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{% macro f() %}{{ f(varargs, varargs) }}{% endmacro %}{{ f() }}",
        "{{ " + "(" * 2000 + "1" + ")" * 2000 + " }}",
        "a" * (sandbox.MOST_SOURCE + 1),
        BIG + "{{ big | replace('a', big) }}",
        BIG + "{{ big.replace('a', big) }}",
        BIG + "{{ big.join(big) }}",
        BIG + "{{ big | map('upper') | join(big) }}",
        BIG + "{{ [big] | map('replace', 'a', big) | list }}",
        BIG + "{{ ('{0}' * 9999).format(big) }}",
        BIG + "{% for _ in range(9999) %}{{ big }}{% endfor %}",
        "{% for _ in range(99999) %}" + "a" * 9999 + "{% endfor %}",
        sixty_times("'a'", "{% set ns.x = ns.x ~ ns.x %}"),
        sixty_times("'a'", "{% set ns.x = ns.x + ns.x %}"),
        sixty_times("'a'", "{% set ns.x %}{{ ns.x }}{{ ns.x }}{% endset %}"),
        sixty_times("3", "{% set ns.x = ns.x * ns.x %}"),
        sixty_times("'a' * 999", "{% set ns.x = [ns.x, ns.x] %}"),
        sixty_times("'a' * 999", "{% set ns.x = dict(a=ns.x, b=ns.x) %}"),
    ],
    ids=lambda template: template[-60:],
)
def test_a_template_that_would_fill_memory_is_stopped_first(template):
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match="cannot be run"):
            render(template)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()


def test_ordinary_uses_of_the_priced_operations_work():
    template = """{{ '%s: %02d' % ('a', 1) }} {{ '{}: {:>3}'.format('b', 2) }} {{ '-' * 3 }}
        {{- 2**8 * 0.5 }} {{ ', '.join(['c', 'd']) | replace('c', 'e') }} {{ 'f\\ng' | indent(2) }}
        {%- for key, value in {'h': (1, 2)}.items() %} {{ key ~ value | join('+') }}{% endfor %}"""
    assert render(template) == "a: 01 b:   2 ---128.0 e, d f\n  g h1+2"


def test_the_published_templates_lay_out_a_very_long_chat(shared):
    turns = [{"role": role, "content": "word " * 200} for role in ["user", "assistant"] * 150]
    for file in shared.glob("data/chat-templates/*.jinja"):
        variables = {"messages": turns[:-1], "bos_token": "<s>", "eos_token": "</s>"}
        assert render_chat(file.read_text(), variables).count("word") == 299 * 200, file.name
