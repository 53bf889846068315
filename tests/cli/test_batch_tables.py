"""`citric batch` on tables, JSON arrays and pipes, and with a table as its output."""

import csv
import io
import json

import pytest

import citric_rs
import scripted
from citric_rs import RequestError
from citric_rs.jobs.inputs import Input
from citric_rs.jobs.rows import REPLY_FIELDS
from citric_rs.jobs.template import Template

TABLE = [
    ["id", "prompt", "max_tokens"],
    ["007", 'say "a", b; c\t| d', "1"],
    ["2", "é🍋\n\nlime ", ""],
    ["3", "a", "2"],
]
RECORDS = [dict(zip(TABLE[0], row, strict=True)) for row in TABLE[1:]]


def saved(rows=TABLE, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def cells(path, separator=","):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=separator))


@pytest.fixture
def notes():
    return []


@pytest.fixture
def read(tmp_path, notes):
    def run(data, name="in.csv", template=None, **settings):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        template = template and Template(template)
        return list(
            Input(tmp_path / name, notes.append, REPLY_FIELDS, template=template, **settings)
        )

    return run


def prompts(rows):
    assert [row.problem for row in rows if row.problem] == []
    return [row.prompt or row.fields["prompt"] for row in rows]


FORMS = {
    "all quoted": lambda it: saved(delimiter=it, quoting=csv.QUOTE_ALL),
    "LF": lambda it: saved(delimiter=it, lineterminator="\n").removesuffix("\n"),
    "CR": lambda it: saved(delimiter=it).replace("\r\n", "\r"),
    "BOM": lambda it: saved(delimiter=it).encode("utf-8-sig"),
    "UTF-16": lambda it: saved(delimiter=it).encode("utf-16"),
    "sep=": lambda it: f"sep={it}\r\n{saved(delimiter=it)}",
    "empty rows": lambda it: saved(
        [blank for row in TABLE for blank in ([], [""] * 3, [" "], row)], delimiter=it
    ),
    "empty columns": lambda it: saved([["", *row, "", ""] for row in TABLE], delimiter=it),
    "rows that end in a separator": lambda it: saved(
        [TABLE[0], *([*row, ""] for row in TABLE[1:])], delimiter=it
    ),
    "header": lambda it: saved([[" id", "PROMPT ", "Max Tokens"], *TABLE[1:]], delimiter=it),
    "title": lambda it: saved([["Survey, 2024; v2"], [], *TABLE], delimiter=it),
    "padded title": lambda it: saved([["Prompt", "", ""], *TABLE], delimiter=it),
    "joined": lambda it: "\ufeff".join(saved([TABLE[0], row], delimiter=it) for row in TABLE[1:]),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_reads_the_same_however_it_was_saved(read, notes, form):
    for separator in ",;\t|^":
        for name in ("in.csv", "IN.TSV", "in.txt", "in"):
            notes.clear()
            rows = read(FORMS[form](separator), name)
            assert [row.fields for row in rows] == RECORDS, (separator, name)
            assert prompts(rows) == [it["prompt"] for it in RECORDS]
            assert [row.index for row in rows] == [0, 1, 2]
            assert ["title above" in it for it in notes] == [True] * ("title" in form)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("in.csv", ' Prompt \nwell, then\n""\n"a\n""b"""\n', ["well, then", 'a\n"b"']),
        ("in.csv", 'a\n"b\nc"\n', ["a", "b\nc"]),
        ("in.csv", "id:prompt\n1:a\n", ["a"]),
        ("in.csv", "sep=#\nid#prompt\n1#a,b\n", ["a,b"]),
        ("in.csv", "sep=;\na\nb\n", ["a", "b"]),
        ("in.csv", 'id, prompt\n1, a\n2, "b, c"\n', ["a", "b, c"]),
        ("in.csv", "prompt,seed\na\nb\nc,1\n", ["a", "b", "c"]),
        ("in.tsv", 'id\tprompt\n1\t"a" or b\n2\t"c\n3\td\n', ['"a" or b', '"c', "d"]),
        ("in.csv", "id,prompt\n", []),
    ],
)
def test_the_prompts_of_odd_tables(read, name, text, expected):
    assert prompts(read(text, name)) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.csv", "Once upon a time, there was\nWell, what is it?\n"),
        ("in.csv", "Prompt: a poem\nAnswer: a song\n"),
        ("in.csv", "a\nBe quick, prompt, and kind\nb\nc\n"),
        ("in.csv", "Who are you?\nWell, why is it so?\nBe quick, prompt, and kind\nHi, there\n"),
        ("in.txt", "Be quick, prompt, and kind\nHello, wide, world\n"),
        ("in.txt", "prompt:a poem\nprompt:a song\n"),
        ("in.txt", "prompt\nswift\n"),
        ("in.txt", 'Be quick, prompt, and kind\n"a"\n'),
        ("in", "[INST] a\n[INST] b\n"),
    ],
)
def test_lines_of_prose_stay_whole(read, notes, name, text):
    assert prompts(read(text, name)) == text.splitlines()
    assert ["each line is a prompt" in it for it in notes] == [True] * name.endswith(".csv")


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("IN.CSV", "id;question\n1;a, b\n2;c\n", "no column `prompt`.*'id', 'question'"),
        ("in.csv", "Survey\n\nid,question\n1,a\n2,b\n", "is a table.*'id', 'question'"),
        ("in.csv", "id,question\n1,a, b\n2,c\n3,d, e, f\n", "is a table"),
        ("in.csv", "id, question\n1, Why is that?\n", "is a table"),
        ("in.tsv", "1\ta\n2\tb\n", "is a table.*--format text"),
        ("in.csv", "Survey\nprompt\na\n", "line 2 .* delete the title"),
        ("in.csv", "prompt,Prompt\na,b\n", 'two columns named "prompt"'),
        ("in.csv", 'id,prompt\n1,"a\n2,b\n', "line 2 .* must end with one"),
        ("in.csv", 'id,prompt\n1,a\n2,"say \\"b\\" now"\n', 'line 3 .* written ""'),
        ("in.csv", 'a\n"b\nc\n', "line 2 .* never closed"),
        ("in.csv", "id,prompt\n1,café\n".encode("cp1252"), "line 2 .* not UTF-8.*--encoding"),
        ("in.json", '[{"prompt": "a"},\n{"prompt"', "not valid JSON.* line 2"),
        ("in.xlsx", b"PK\3\4", "save it as CSV"),
    ],
)
def test_what_would_be_misread_is_refused(read, name, data, cause):
    with pytest.raises(RequestError, match=cause):
        read(data, name)


def test_a_cell_has_a_limit(read):
    assert prompts(read(f"id,prompt\n1,{'a' * 200_000}")) == ["a" * 200_000]
    with pytest.raises(RequestError, match=r"line 2 .* over 16,777,216 characters"):
        read(f"id,prompt\n1,{'a' * 17_000_000}")


def test_flags_settle_what_a_file_leaves_open(read, notes):
    assert prompts(read("id,prompt\n1,café\n".encode("cp1252"), encoding="cp1252")) == ["café"]
    assert prompts(read("id,prompt\n1,a\n", format="text")) == ["id,prompt", "1,a"]
    assert prompts(read("id,question\n1,a\n", "in")) == ["id,question", "1,a"]
    assert "Each whole line is taken for a prompt" in notes[0]


def test_a_row_that_does_not_fit_the_header_fails_alone(read):
    rows = read("id,prompt,note\n1,well, then,a\n2,well, then,\n3,,\n4,a,\n5,b,\n6,c,\n")
    assert [(row.line, row.problem and row.problem[:20]) for row in rows[:4]] == [
        (2, "the row has a cell t"),
        (3, "the row has a cell t"),
        (4, "the row has nothing "),
        (5, None),
    ]


def test_no_column_is_lost(read):
    (row,) = read(",Note,note,Prompt,Messages\n0,a,b,c,d\n")
    assert row.fields == {"column_1": "0", "Note": "a", "note_3": "b", "prompt": "c"} | {
        "Messages": "d"
    }


def test_a_template_takes_fields_as_text(read):
    template = '{first name}: {Review} {"a": {"b": 1}} {{review}}'
    expected = ['{review}: \\1 {0} {"a": {"b": 1}} {review}']
    assert prompts(read("First_Name;review\n{review};\\1 {0}\n", template=template)) == expected
    assert prompts(read("review\nwell, then\n", template="<{review}>")) == ["<well, then>"]
    assert prompts(read("a\n", "in.txt", template="<{prompt}>")) == ["<a>"]
    good, bad = read('{"a": [1, "é"], "b": null}\n{"a": 1}', "in.jsonl", template="{a}{b}")
    assert good.prompt == '[1, "é"]' and 'no field "b"' in bad.problem
    with pytest.raises(RequestError, match=r"no column 'reveiw'.*'id', 'review'"):
        read("id,review\n1,a\n", template="{id} {reveiw}")
    with pytest.raises(RequestError, match="names no column"):
        Template("{{review}}")


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_has_a_row_for_each_item(read, indent):
    for name in ("in.json", "in"):
        *good, bad = read(json.dumps([*RECORDS, "a", 5], indent=indent), name)
        assert [row.fields for row in good] == [*RECORDS, {"prompt": "a"}]
        assert bad.line == 5 and "must be an object" in bad.problem


def test_a_pipe_may_hold_any_form(citric, model, tmp_path):
    results = [("x", "length"), ("xyz", "stop"), ("xy", "length")]
    expected = [[*TABLE[0], "text", "finish_reason", "error", "reasoning"]]
    expected += ([*row, *result, "", ""] for row, result in zip(TABLE[1:], results, strict=True))
    forms = saved(delimiter=";"), json.dumps(RECORDS), "\n".join(map(json.dumps, RECORDS))
    for index, text in enumerate(forms):
        citric("batch", "-", "-o", tmp_path / f"{index}.csv", "-m", model, stdin=text)
        assert cells(tmp_path / f"{index}.csv") == expected
    printed = citric("batch", "-", "-o", "-", "-m", model, stdin="Hello, world\n").stdout
    assert json.loads(printed)["prompt"] == "Hello, world"


def test_a_column_in_the_template_is_the_prompt_and_no_parameter(citric, model, monkeypatch):
    seen, astream = [], citric_rs.LLM.astream

    def record(llm, prompt, **params):
        seen.append((prompt, params.get("temperature"), params["top_p"]))
        return astream(llm, prompt, **params)

    monkeypatch.setattr(citric_rs.LLM, "astream", record)
    command = "batch", "-", "-o", "-", "-m", model, "--template", "{temperature} {text}", "--chat"
    printed = citric(*command, stdin="Temperature;Text;Top P\n-5;cold;0,5\n").stdout
    assert seen == [([{"role": "user", "content": "-5 cold"}], None, 0.5)]
    assert json.loads(printed)["input_text"] == "cold"


def test_no_cell_is_a_formula(citric, tmp_path):
    model = scripted.write(tmp_path / "model", ["=1+1", "</s>"])
    formulas = ["+a", "-a", "@a", " =a", "\ta", "\n=a", "\uff1da", "-1+a"]
    rows = [{"prompt": "a", "=name": it} for it in [*formulas, "-1.5", "a;=b"]]
    citric("batch", "-", "-o", tmp_path / "out.csv", "-m", model, stdin=json.dumps(rows))
    header, *body = cells(tmp_path / "out.csv")
    assert header[1] == "'=name" and {row[2] for row in body} == {"'=1+1"}
    assert [row[1] for row in body] == [*(f"'{it}" for it in formulas), "-1.5", "a;=b"]


@pytest.mark.parametrize(("name", "separator"), [("out.csv", ","), ("out.TSV", "\t")])
def test_a_table_that_was_cut_anywhere_resumes(citric, model, tmp_path, name, separator):
    rows = [RECORDS[1] | {"line": "mine"}, {"line": "too"}, RECORDS[0] | {"logprobs": 0}]
    (file := tmp_path / "in.json").write_text(json.dumps(rows))
    command = "batch", file, "-o", (output := tmp_path / name), "-m", model, "--resume"
    citric(*command)
    header, *body = cells(output, separator)
    first, second, third = (dict(zip(header, row, strict=True)) for row in body)
    assert (first["input_line"], second["input_line"]) == ("mine", "too")
    assert "needs either" in second["error"] and len(json.loads(third["token_logprobs"])) == 1

    whole = output.read_bytes()
    after_newlines = (at + 1 for at, byte in enumerate(whole) if byte == ord("\n"))
    for length in (1, 20, whole.index("🍋".encode()) + 1, len(whole) - 1, *after_newlines):
        output.write_bytes(whole[:length])
        assert "3 rows, 1 of them errors" in citric(*command).stderr
        assert output.read_bytes() == whole

    for foreign in (b"my,table", whole.replace(b"lime", b"plum"), whole.replace(b'"2"', b'"2')):
        output.write_bytes(foreign)
        assert "another job's output" in citric(*command, status=1).stderr
        assert output.read_bytes() == foreign


def test_a_job_that_0_1_0_began_on_a_table_ends_as_it_began(citric, model, tmp_path):
    lines = ["id,prompt", ",", '1,"a, b"']
    (file := tmp_path / "in.csv").write_text("\n".join(lines))
    records = [{"prompt": line, "text": "xyz", "finish_reason": "stop"} for line in lines]
    whole = [f"{json.dumps(record)}\n" for record in records]
    (output := tmp_path / "out.csv").write_text("".join(whole[:2]))
    citric("batch", file, "-o", output, "-m", model, "--resume")
    assert output.read_text() == "".join(whole)


def test_choices_are_scored_as_the_library_scores_them(citric, model, tmp_path):
    (file := tmp_path / "in.csv").write_text(f"text,choice,seed\na,mine,s\nx,,\n{'a' * 5000},,\n")
    command = "batch", file, "-m", model, "--template", "b{text}", "--choice", "x", "--choice", "y"
    with citric_rs.load(model) as llm:
        expected = [llm.classify(prompt, ["x", "y"]) for prompt in ("ba", "bx")]
        answered = llm.classify([{"role": "user", "content": "ba"}], ["x", "y"])

    first, second, bad = map(json.loads, citric(*command, "-o", "-").stdout.splitlines())
    own = {"text": "a", "seed": "s", "input_choice": "mine"}
    assert first == own | {"choice": "x", "probabilities": expected[0]}
    assert (second["choice"], second["probabilities"]) == ("y", expected[1])
    assert "context" in bad["error"]
    chat = citric(*command, "-o", "-", "--chat").stdout.splitlines()[0]
    assert json.loads(chat)["probabilities"] == answered

    for output in (tmp_path / "out.jsonl", tmp_path / "out.csv"):
        citric(*command, "-o", output)
        whole = output.read_bytes()
        output.write_bytes(whole[:-9])
        citric(*command, "-o", output, "--resume")
        citric(*command, "-o", output, "--resume", "--choice", "z", status=1)
        assert output.read_bytes() == whole
    assert cells(output)[:2] == [
        [*own, "choice", "error", "p(x)", "p(y)"],
        [*own.values(), "x", "", *map(str, expected[0].values())],
    ]
    assert "leave --temperature out" in citric(*command, "-o", "-", "-t", 0, status=2).stderr
    assert "two or more" in citric(*command[:-2], "-o", "-", status=2).stderr
