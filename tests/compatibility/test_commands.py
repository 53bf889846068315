"""Scripts written for 0.1.0's commands."""

import json
import shlex

import pytest

from scripted import BOS, EOS, ID

LOAD = "--weights q8 --head exact --kv f16 --kv-budget 4MiB --threads 1 --context 256"
SAMPLING = f"""--max-tokens 2 --temperature 0.5 --top-k 3 --top-p 0.9 --min-p 0.1 --seed 1
    --repetition-penalty 1.1 --presence-penalty 0.2 --frequency-penalty 0.3 --stop q --stop r
    --logit-bias '{{"{ID["x"]}": 1}}' --ignore-eos --logprobs 1 --speculate 4"""
BITS = {"auto": 4.5, "q4": 4.5, "q8": 8.5, "f32": 32}
SHORT_FORMS = ["-n 2 -t 0 --rep 1.1 --spec 0", "-n 2 --temp 0 --spec auto"]
CALLING = """--tools '[{"name": "f"}]' --tool-choice auto --parallel-tool-calls false
    --template-args '{"mood": "a"}'"""


@pytest.fixture
def sh(citric, xyz, caller, files, tmp_path, monkeypatch):
    """Runs a command line among the models, and gives its standard output."""
    for path in (xyz, *files.iterdir()):
        (tmp_path / path.name).symlink_to(path)
    (tmp_path / "caller").symlink_to(caller)
    (tmp_path / "in.txt").write_text("a\n")
    monkeypatch.chdir(tmp_path)
    return lambda line, **settings: citric(*shlex.split(line), **settings).stdout


def test_help_and_version(sh):
    assert sh("-h") == sh("--help") and sh("--version").startswith("citric, version ")


def test_run(sh, tmp_path):
    for line in [
        "-m xyz hi",
        f"run --model xyz {LOAD} --quiet --system 'Be brief.' two words",
        "-q --raw --fast -m xyz hi",
        "-m xyz hi -",
    ]:
        assert sh(line) == "xyz\n"
    assert sh("-m xyz", stdin="piped") == "xyz\n"
    for flag in ("-i", "--interactive"):
        assert sh(f"-m xyz {flag}", stdin="one\n/clear\ntwo\n") == "xyz\n" * 2
    for flags in (SAMPLING, *SHORT_FORMS):
        assert sh(f"-m xyz {flags} hi") == "xy\n"
    assert sh("-m xyz --ignore-eos hi") == "xyz" * 32 + "\n"
    (tmp_path / "schema.json").write_text('{"const": 1}')
    for flags in ("--regex 1", """--json-schema '{"const": 1}'""", "--json-schema schema.json"):
        assert sh(f"-m xyz {flags} hi") == "1\n"
    assert json.loads(sh(f"-m caller {CALLING} hi"))["arguments"] == {"a": 1}
    assert "perplexity" in sh("-m xyz --check") and "single stream" in sh("-m xyz --bench")
    sh("-m absent.gguf hi", status=1)
    sh("-m xyz --no-such-flag", status=2)


def test_batch(sh, tmp_path):
    def record(flags):
        (tmp_path / "out").unlink(missing_ok=True)
        assert sh(f"batch in.txt {flags}") == ""
        return json.loads((tmp_path / "out").read_text())

    plain = {"prompt": "a", "text": "xyz", "finish_reason": "stop"}
    assert record(f"--output out --model xyz {LOAD} --resume --chat") == plain
    assert record("-o out -m xyz --system 'Be brief.'") == plain
    for flags in (SAMPLING, *SHORT_FORMS):
        assert record(f"-o out -m xyz {flags}")["text"] == "xy"
    assert record("-o out -m xyz --logprobs 0")["token_logprobs"][0]["token_id"] == ID["x"]
    for flags in ("--regex 1", """--json-schema '{"const": 1}'"""):
        assert record(f"-o out -m xyz {flags}")["text"] == "1"
    called = record(f"-o out -m caller --chat {CALLING}")
    assert (called["reasoning"], called["tool_calls"][0]["name"]) == ("hm", "f")


def test_batch_on_ray(sh, tmp_path):
    pytest.importorskip("ray")
    sh("batch in.txt -o out -m xyz --ray local --ray-workers 1", RAY_USAGE_STATS_ENABLED="0")
    assert json.loads((tmp_path / "out").read_text())["text"] == "xyz"


@pytest.mark.parametrize(
    "command",
    [
        *("run hi", "batch in.txt -o out", "serve --port 0", "info", "check", "bench", "ids 1 1"),
        "eval --ppl text.txt --tasks ''",
    ],
)
def test_each_command_passes_on_the_flags_that_name_files(citric, sh, command):
    def refusal(flags):
        return citric(*shlex.split(f"{command} {LOAD} {flags}"), status=1).stderr

    assert "needs a hub name" in refusal("--model xyz --revision main")
    assert "absent.pt" in refusal("-m xyz --checkpoint absent.pt --pre-tokenizer gpt-2")


def test_each_choice_of_the_load_flags(sh):
    for weights, head, kv in [
        ("auto", "auto", "auto"),
        ("q4", "sketch", "int8"),
        ("q8", "exact", "f16"),
        ("f32", "exact", "f16"),
    ]:
        info = json.loads(sh(f"info float --weights {weights} --head {head} --kv {kv} --json"))
        assert info["bits_per_weight"] == pytest.approx(BITS[weights], abs=0.1)
        assert head in ("auto", info["head"]) and kv in ("auto", info["kv"])


def test_flags_that_name_files(sh):
    assert sh("-m float --checkpoint qtea.pt -t 0 -n 8 a") != sh("-m float -t 0 -n 8 a")
    assert sh("-m model.gguf --pre-tokenizer gpt-2 --regex 12 a") == "12\n"


def test_info_check_and_bench(citric, sh):
    assert "llama" in sh("info xyz")
    keys = """model path architecture vocab_size context isa threads head head_reason kv types
        bits_per_weight bytes_per_token parameters file_bytes memory_bytes available_isas
        available_memory"""
    assert json.loads(sh(f"info -m xyz {LOAD} --json")).keys() >= set(keys.split())
    checked = json.loads(sh(f"check xyz {LOAD} --json"))
    assert checked["ok"] and checked.keys() >= {"perplexity", "sketch", "kernels", "matrices"}
    timed = json.loads(
        sh(f"bench xyz {LOAD} --tokens 2 --prompt-tokens 8 --runs 1 --profile --json")
    )
    for name in ("decode", "speculation", "streams_8", "streams_16", "streams_32", "prompt"):
        assert timed["results"][name].keys() >= {"tokens_per_second", "share_of_limit", "profile"}
    # A shape takes a gigabyte, so each is only shown to be known.
    for shape in ("gemma3-1b-ternary", "gemma3-1b-q4", "bitnet-2b4t"):
        assert "not both" in citric("bench", "xyz", "-n", 2, "--shape", shape, status=2).stderr


def test_ids(citric, sh):
    answer = "".join(f"{id_}\n" for id_ in (ID["x"], ID["y"], ID["z"], EOS))
    assert sh(f"ids xyz 9 {BOS}") == answer
    assert sh(f"ids -m xyz {LOAD} -", stdin=f"9 {BOS}\n\n") == f"{answer}END\nEND\n"
    variables = {"THREADS": "1", "BATCH": "2", "TEMP": "0.1", "TOPK": "2", "REP": "1.1"}
    variables |= {"SEED": "3", "SPEC": "2", "SKETCH_K": "64"}
    variables |= {"PPL": "", "PROF": "", "SKETCHCHECK": ""}
    result = citric("ids", "xyz", 9, BOS, 5, **variables)
    assert result.stdout == answer
    for said in ("top5:", "x 2 streams", "profile:", "perplexity", "sketch head: another"):
        assert said in result.stderr
    assert "not in use" in citric("ids", "xyz", 1, BOS, EXACT="", SKETCHCHECK="").stderr


def test_convert(citric, sh):
    small = "--windows 2 --window-tokens 32 --threads 1 --calibration text.txt"
    for weights in ("q4", "q8", "qtea"):
        assert "perplexity" in sh(f"convert float --weights {weights} -o {weights} {small}")
    flags = f"--weights ternary --bits 3 --output three {small} --json"
    assert json.loads(sh(f"convert --model float {flags}"))["bits_per_weight"] <= 3
    line = "convert -m float --weights q4 -o other --revision main"
    assert "needs a hub name" in citric(*line.split(), status=1).stderr


def test_eval(sh, tmp_path):
    (tmp_path / "data" / "tasks").mkdir(parents=True)
    question = '{"goal": "a", "sol1": "b", "sol2": "c", "label": 0}\n'
    (tmp_path / "data" / "tasks" / "piqa-validation.jsonl").write_text(question * 2)
    flags = """--ppl text.txt --windows 2 --window-tokens 32 --against float --tasks piqa --limit 1
        --batch-size 2 --data-dir data --output results.json"""
    for backend in ("lut", "dequant"):
        assert "average" in sh(f"eval float {LOAD} --backend {backend} {flags}")
        results = json.loads((tmp_path / "results.json").read_text())
        assert results["backend"] == backend
        assert results["average_acc"] == results["tasks"]["piqa"]["acc"]
        found = results["perplexity"]["text.txt"]
        assert found["windows"] == 2 and found["kl"] < 0.01 < found["top_agreement"]
        assert found["perplexity"] == pytest.approx(found["against_perplexity"], rel=0.05)
