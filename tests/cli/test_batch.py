"""`citric batch`."""

import fcntl
import json
import os
import subprocess
import sys
import time

import pytest

import citric_rs
import scripted
import tiny_models
from citric_rs.jobs import output as outputs
from citric_rs.jobs.answering import Job
from citric_rs.jobs.layouts import JsonLines
from citric_rs.jobs.rows import Row


def lines(rows):
    return "".join(
        f"{row if isinstance(row, str) else json.dumps(row, ensure_ascii=False)}\n" for row in rows
    )


@pytest.fixture
def answer(citric, model, tmp_path):
    def run(data, *flags, name="in.jsonl"):
        (tmp_path / name).write_bytes(data)
        (tmp_path / "out").unlink(missing_ok=True)
        citric("batch", tmp_path / name, "--output", tmp_path / "out", "-m", model, *flags)
        return [json.loads(line) for line in (tmp_path / "out").read_bytes().splitlines()]

    return run


def test_rows_keep_their_order_fields_and_own_parameters(answer):
    rows = [
        {"id": 1, "prompt": "a", "text": "mine"},
        {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1.0, "tags": ["é"]},
        {"prompt": "a", "regex": "li(me)+?s", "max_tokens": 2},
    ]
    first, second, third = answer(lines(rows).encode(), "--stop", "z")
    assert first == {
        "id": 1,
        "prompt": "a",
        "input_text": "mine",
        "text": "xy",
        "finish_reason": "stop",
    }
    assert second == rows[1] | {"text": "x", "finish_reason": "length"}
    assert third["text"].startswith("li")


def test_a_bad_row_gets_its_line_number_and_the_rest_go_on(answer):
    rows = [
        "{oops",
        "",
        [1],
        {"id": 4},
        {"prompt": "a", "top_p": 7},
        {"prompt": "a" * 5000},
        {"messages": "hi"},
        {"prompt": 3},
        "[",
    ]
    *bad, good = answer(lines(rows).encode() + b'{"prompt": "\xff"}\n{"prompt": "a"}')
    assert [record["line"] for record in bad] == [1, 3, 4, 5, 6, 7, 8, 9, 10]
    assert bad[2]["id"] == 4 and "top_p" in bad[3]["error"] and "context" in bad[4]["error"]
    assert "JSON array" in bad[7]["error"] and good["text"] == "xyz"


@pytest.mark.parametrize("name", ["in.jsonl", "in.txt", "in"])
def test_files_as_people_save_them_give_the_same_results(name, answer):
    prompts = ["a lime", "é\u2028🍋 ", "x"]
    text = lines(prompts if name == "in.txt" else [{"prompt": prompt} for prompt in prompts])
    flags = "-t", 9, "-n", 6
    clean = answer(text.encode(), *flags, name=name)
    assert [record["prompt"] for record in clean] == prompts
    messy = "\r\n" + text.replace("\n", "\r\n \r\n")
    for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"):
        assert answer(messy.encode(encoding), *flags, name=name) == clean


def test_an_existing_output_is_never_lost(citric, model, tmp_path):
    file, output = tmp_path / "in.txt", tmp_path / "out.jsonl"
    file.write_text("a\nb\n")
    assert (
        "top_p" in citric("batch", file, "-o", output, "-m", model, "--top-p", 7, status=1).stderr
    )
    citric("batch", file, "-o", output, "-m", model, "--system", "be brief")
    written = output.read_bytes()
    assert "--resume" in citric("batch", file, "-o", output, "-m", model, status=1).stderr
    assert "names the input" in citric("batch", file, "-o", file, "--resume", status=2).stderr
    file.write_text("a\nc\n")
    assert "line 2" in citric("batch", file, "-o", output, "-m", model, "--resume", status=1).stderr
    assert output.read_bytes() == written


def test_an_output_that_another_job_is_writing_is_left_alone(citric, model, tmp_path):
    (file := tmp_path / "in.txt").write_text("a\n")
    command = "batch", file, "-o", tmp_path / "out", "-m", model, "--resume"
    with (tmp_path / "out").open("a") as other:
        # The lock that 0.1.0 takes.
        fcntl.flock(other, fcntl.LOCK_EX)
        assert "another job" in citric(*command, status=1).stderr
    with outputs.opened(tmp_path / "out", JsonLines(), resume=True) as held:
        held.skip_finished(iter([]))
        assert "another job" in citric(*command, status=1).stderr
    assert "has 1 rows" in citric(*command).stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.txt", "out", "xyz"]
    assert "no plain file" in citric("batch", file, "-o", os.devnull, "--resume", status=1).stderr


def test_rows_are_read_only_a_bounded_way_ahead(model):
    rows = (Row(index, index, {"prompt": "a"}) for index in range(10**9))
    with citric_rs.load(model) as llm:
        records = Job({}).answer(llm, rows)
        assert all(next(records)["text"] == "xyz" for _ in range(600))
        records.close()
    assert next(rows).index < 900


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A sampled job on random weights: its command, without an output, and an unbroken result."""
    folder = tmp_path_factory.mktemp("job")
    model = tiny_models.build("llama", vocab_size=len(scripted.TOKENS)).save(folder / "model")
    scripted.backend().save(str(model / "tokenizer.json"))
    rows = [
        {"id": n, "prompt": f"a {n % 50}", "max_tokens": 20 + n % 40} if n % 97 else "bad"
        for n in range(900)
    ]
    (folder / "in.jsonl").write_text(lines(rows))
    command = [
        sys.executable,
        "-m",
        "citric_rs",
        "batch",
        folder / "in.jsonl",
        "-m",
        model,
        "--output",
    ]
    subprocess.run([*command, folder / "whole"], check=True)
    return command, (folder / "whole").read_bytes()


def test_a_killed_job_resumes_to_the_file_of_an_unbroken_one(job, tmp_path):
    (command, whole), output = job, tmp_path / "out"
    with subprocess.Popen([*command, output]) as process:
        while not output.exists() or output.stat().st_size < len(whole) // 3:
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
    assert output.stat().st_size < len(whole)
    os.truncate(output, output.stat().st_size - 5)
    subprocess.run([*command, output, "--resume"], check=True)
    assert output.read_bytes() == whole


def test_two_ray_workers_give_the_same_file(job, tmp_path):
    command, whole = job
    flags = "--ray", "local", "--ray-workers", "2"
    subprocess.run(
        [*command, tmp_path / "out", *flags],
        check=True,
        env=os.environ | {"RAY_USAGE_STATS_ENABLED": "0"},
        timeout=300,
    )
    assert (tmp_path / "out").read_bytes() == whole


def test_one_column_without_a_header_is_a_prompt_a_line(answer):
    records = answer(b'a lime\r\nwell, then\r\n"say ""a"", b"\r\n"a" or "b"\r\n', name="in.csv")
    assert [it["prompt"] for it in records] == ["a lime", "well, then", 'say "a", b', '"a" or "b"']


def test_the_first_error_and_each_overriding_field_are_said_once(citric, model, tmp_path):
    (file := tmp_path / "in.jsonl").write_text(lines([{"question": "a"}] * 3))
    said = citric("batch", file, "-o", tmp_path / "bad", "-m", model).stderr
    assert said.count('line 1: the row needs either "prompt"') == said.count("needs") == 1
    file.write_text(lines([{"prompt": "a", "max_tokens": 9, "seed": None}] * 3))
    said = citric("batch", file, "-o", tmp_path / "good", "-m", model, "-n", 1).stderr
    assert said.count("overrides --max-tokens") == said.count("overrides") == 1


def test_a_dash_is_standard_output(citric, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.txt").write_text("é\n", "utf-8")
    result = citric("batch", "in.txt", "-o", "-", "-m", model)
    assert json.loads(result.stdout) == {"prompt": "é", "text": "xyz", "finish_reason": "stop"}
    assert not (tmp_path / "-").exists()
    assert "needs a file" in citric("batch", "in.txt", "-o", "-", "--resume", status=2).stderr


def test_parameters_may_be_spelled_as_a_table_exports_them(answer):
    nan = float("nan")
    rows = [
        {"max_tokens": "2", "temperature": " 0.5 ", "speculate": "auto"},
        {"max_tokens": "5.0", "ignore_eos": "TRUE"},
        {"max_tokens": "", "seed": nan, "stop": "", "messages": nan},
        {"logit_bias": json.dumps({scripted.ID["q"]: 100}), "max_tokens": 1, "stop": "5"},
        {"max_tokens": "five"},
    ]
    *good, bad = answer(lines({"prompt": "a"} | row for row in rows).encode())
    assert [record["text"] for record in good] == ["xy", "xyzx", "xyz", "q"]
    assert good[0]["max_tokens"] == "2" and "max_tokens" in bad["error"]


def test_the_output_is_valid_json_and_resumes(citric, model, tmp_path):
    file, output = tmp_path / "in.jsonl", tmp_path / "out"
    file.write_text('{"prompt": "a", "score": NaN, "more": [-Infinity, 1e999, "NaN"]}\n')
    citric("batch", file, "-o", output, "-m", model)
    citric("batch", file, "-o", output, "-m", model, "--resume")
    record = json.loads(output.read_text(), parse_constant=pytest.fail)
    assert (record["score"], record["more"]) == (None, [None, None, "NaN"])


def test_no_row_ends_the_job(answer):
    long, deep = "9" * 5000, "[" * 900 + "]" * 900
    odd = [
        long,
        f'"{long}"',
        deep,
        f'"{deep}"',
        f'{{"{long}": 1}}',
        '{"5": 1e999}',
        "[{}]",
        "1e308",
    ]
    names = ["prompt", "messages", "note", *vars(citric_rs.params.Params())]
    rows = [f'{{"prompt": "a", "{name}": {value}}}' for name in names for value in odd]
    records = answer(lines(rows).encode(), "-n", 1)
    assert len(records) == len(rows)
    assert "logit_bias" in records[names.index("logit_bias") * len(odd) + 4]["error"]


def test_a_stray_byte_fails_its_row_in_any_field(answer):
    bad, good = answer('{"prompt": "a", "name": "é"}\n{"prompt": "a"}'.encode("cp1252"))
    assert "not UTF-8" in bad["error"] and good["text"] == "xyz"
