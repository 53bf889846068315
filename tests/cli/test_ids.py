"""`citric ids`: Citric's protocol."""

import re
import subprocess
import sys
from subprocess import PIPE

import pytest

import scripted
from scripted import EOS, ID

REPLY = [str(id_) for id_ in (ID["x"], ID["y"], ID["z"], EOS)]
TIMING = (
    r"prefill {} tok in [\d.]+ ms \([\d.]+ tok/s\), decode {} tok x {} streams in [\d.]+ ms: "
    r"[\d.]+ tok/s per stream, [\d.]+ tok/s aggregate\n"
)


def test_one_request_prints_its_ids_and_the_stop_id(citric, model):
    result = citric("ids", model, 10, 1, 5, TEMP="/tmp")
    assert result.stdout.split() == REPLY
    top5 = rf"top5: {ID['x']}\(22\.\d+\)( \d+\(0\.00\)){{4}}\n"
    assert re.fullmatch(top5 + TIMING.format(2, 3, 1), result.stderr)
    assert citric("ids", "-m", model, 2, 1).stdout.split() == REPLY[:2]


def test_each_line_is_answered_before_the_next_is_read(model):
    command = [sys.executable, "-m", "citric_rs", "ids", model, "-"]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, text=True) as engine:

        def ask(line):
            print(line, file=engine.stdin, flush=True)
            return [line.strip() for line in iter(engine.stdout.readline, "END\n")]

        assert engine.stderr.readline() == "ready\n"
        assert ask("9 1") == REPLY
        assert ask("9") == ask("") == ask("0 1") == []
        assert ask(f"1 {ID['y']}") == [str(ID["z"])]
        engine.stdin.close()
        assert engine.wait() == 0


def test_a_bad_line_is_reported_and_ended(citric, model):
    result = citric("ids", model, "-", stdin="1 999999\n1 x\n1 1\n", status=1)
    assert result.stdout.split() == ["END", "END", REPLY[0], "END"]
    assert "999999 is out of range" in result.stderr
    assert "found 'x'" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "variables", "cause"),
    [
        ([], {}, "usage"),
        ([5], {}, "usage"),
        ([5, -1], {}, "-1"),
        ([5, 1], {"BATCH": "33"}, "BATCH"),
        ([5, 1], {"REP": "high"}, "REP"),
    ],
)
def test_bad_usage_exits_with_1(citric, model, arguments, variables, cause):
    assert cause in citric("ids", model, *arguments, status=1, **variables).stderr


def test_batch_prints_one_stream_and_times_all(citric, model):
    result = citric("ids", model, 10, 1, BATCH="4", SPEC="3", THREADS="1")
    assert result.stdout.split() == REPLY
    assert re.search(TIMING.format(4, 3, 4), result.stderr)


def test_sampling_is_seeded_and_bounded(citric, model):
    def sample(**variables):
        return citric("ids", model, 4, 1, TEMP="100", **variables).stdout.split()

    assert sample() == sample() != sample(SEED="5")
    assert sample(TOPK="1") == REPLY


def test_rep_counts_each_occurrence_in_the_last_64_ids(citric, model):
    def follows(*prompt):
        return int(citric("ids", model, 1, *prompt, REP="1.3", TEMP="1").stdout)

    # The logit of x is 22.6 and all others are 0, so one division leaves it far ahead.
    assert follows(ID["x"], 1) == ID["x"]
    assert follows(*[ID["x"]] * 30, 1) != ID["x"]
    assert follows(*[ID["x"]] * 30, *[1] * 64) == ID["x"]


def test_the_diagnostic_variables(citric, smollm, smollm_135m):
    prompt = smollm.tokenize("The quick brown fox")
    asked = {"PPL": "", "PROF": "0", "SKETCHCHECK": "1"}
    report = citric("ids", smollm_135m, 4, *prompt, **asked).stderr
    assert "perplexity over 3 tokens: " in report
    assert re.search(r"attention +[\d.]+ ms +[\d.]+%", report)
    assert "at 0 of 8 positions" in report
    assert "not in use" in citric("ids", smollm_135m, 1, 1, EXACT="", SKETCHCHECK="").stderr


def test_the_bare_variables_apply_nowhere_else(citric, tmp_path):
    model = scripted.write(tmp_path, ["x", "</s>"])
    assert citric("-m", model, "hi", TEMP="100", THREADS="bad").stdout == "x\n"
