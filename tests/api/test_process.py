"""What a model does to the process and the machine around it."""

import os
import platform
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import citric_rs
import scripted
import tiny_models

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads what only Linux tells")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_models.build("llama", vocab_size=20000).save(tmp_path_factory.mktemp("model"))


def start(code, model, *wrapper):
    """Runs `code` in a new process, where `llm` is loaded."""
    script = f"import sys, citric_rs\nllm = citric_rs.load(sys.argv[1])\n{code}"
    command = [*wrapper, sys.executable, "-c", script, model]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def output(process):
    with process:
        try:
            text, _ = process.communicate(timeout=300)
        finally:
            process.kill()
    assert process.returncode == 0
    return text.strip()


@linux
@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two CPUs")
def test_a_cpu_quota_bounds_the_workers(folder):
    if not shutil.which("unshare") or subprocess.call(["unshare", "-rm", "true"]):
        pytest.skip("needs a mount namespace of its own")
    # The child alone sees these files, which give one CPU in either version of cgroups.
    quota = """mount -t tmpfs none /sys/fs/cgroup; cd /sys/fs/cgroup
        for group in $(cut -d: -f3 /proc/self/cgroup); do
            mkdir -p ".$group" "cpu$group"
            echo cpu > ".$group/cgroup.controllers"; echo 1000 1000 > ".$group/cpu.max"
            echo 1000 | tee "cpu$group/cpu.cfs_quota_us" > "cpu$group/cpu.cfs_period_us"
        done; exec "$@" """
    confined = start("print(llm.info.threads)", folder, "unshare", "-rm", "sh", "-ec", quota, "sh")
    assert output(confined) == "1"


def test_an_idle_engine_takes_no_cpu(folder):
    code = """import time
llm.generate([5], max_tokens=20)
time.sleep(0.5)
before = time.process_time()
time.sleep(1)
print(time.process_time() - before)"""
    assert float(output(start(code, folder))) < 0.02


def test_two_engines_on_the_same_cores_both_advance(folder):
    with citric_rs.load(folder) as busy, citric_rs.load(folder) as other:
        expected = other.generate([5], seed=1).token_ids
        streams = [busy.stream([5], max_tokens=2000, ignore_eos=True) for _ in range(500)]
        next(streams[0])
        assert other.generate([5], seed=1).token_ids == expected
        assert busy.engine.usage()["running"]


def test_other_threads_run_while_one_generates(smollm):
    worker = threading.Thread(target=smollm.score, args=(list(range(300, 600)),))
    worker.start()
    turns = 0
    while worker.is_alive():
        turns += 1
        time.sleep(0.001)
    assert turns > 10


def test_seeds_hold_across_processes_and_unseeded_runs_differ(folder):
    code = """for seed in 0, 7, None:
    print(llm.generate([5], temperature=1, seed=seed, ignore_eos=True).token_ids)"""
    first, second = (output(it).splitlines() for it in [start(code, folder) for _ in range(2)])
    assert first[:2] == second[:2]
    assert len({*first, *second}) == 4


@pytest.mark.parametrize(
    "code",
    [
        "chunks = llm.stream([5], max_tokens=2000, ignore_eos=True); next(chunks)",
        """import threading, time
threading.Thread(target=llm.batch, args=([[5]] * 500,), daemon=True).start()
while not llm.engine.usage()["steps"]:
    time.sleep(0.01)""",
    ],
    ids=["stream", "daemon"],
)
def test_python_exits_in_mid_stream(folder, code):
    assert output(start(f"{code}\nprint('leaving')", folder)) == "leaving"


@pytest.mark.parametrize("call", ["llm.score([5, 6])", "llm.logits([5])"])
def test_python_exits_while_a_daemon_thread_first_needs_numpy(folder, call):
    code = f"""import threading, time
assert "numpy" not in sys.modules
threading.Thread(target=lambda: {call}, daemon=True).start()
while "numpy" not in sys.modules:
    time.sleep(0.001)
print("leaving")"""
    assert output(start(code, folder)) == "leaving"


@linux
def test_a_hundred_loads_leave_no_memory_threads_or_files(folder):
    def held():
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        threads, files = (len(list(Path("/proc/self", it).iterdir())) for it in ("task", "fd"))
        return pages * os.sysconf("SC_PAGESIZE"), threads, files

    def cycle(times):
        for _ in range(times):
            with citric_rs.load(folder, head="sketch") as llm:
                next(llm.stream([5]))
        time.sleep(0.2)  # The workers end just after `close` returns.
        return held()

    before, after = cycle(20), cycle(100)
    # One model that stayed would hold 2 MB in its head alone.
    assert after[0] - before[0] < 20 << 20
    assert after[1] <= before[1] and after[2] <= before[2]


@linux
@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates older x86 CPUs")
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
@pytest.mark.parametrize(("cpu", "isa"), [("Haswell-noTSX", "avx2"), ("Nehalem", "scalar")])
def test_an_older_cpu_generates(cpu, isa, tmp_path, monkeypatch):
    monkeypatch.delenv("CITRIC_ISA", raising=False)
    model = scripted.write(tmp_path, ["▁a", "▁ripe", "▁lime", "</s>"])
    code = (
        "print(llm.info.isa, llm.generate([{'role': 'user', 'content': 'a'}], temperature=0).text)"
    )
    assert output(start(code, model, "qemu-x86_64", "-cpu", cpu)) == f"{isa} a ripe lime"
