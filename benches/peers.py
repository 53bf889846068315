"""Drives the benchmark programs of llama.cpp and ik_llama.cpp, at their best settings."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

LLAMA, IK = "llama.cpp", "ik_llama.cpp"


def output_of(*command: object) -> str:
    """What a program prints, on both its streams."""
    words = list(map(str, command))
    with tempfile.TemporaryDirectory() as folder:  # Some programs leave a log where they run.
        result = subprocess.run(words, capture_output=True, errors="replace", cwd=folder)
    if result.returncode:
        raise SystemExit(f"{' '.join(words)} failed:\n{result.stderr[-2000:]}")
    return result.stdout + result.stderr


@dataclass(frozen=True)
class Peer:
    name: str
    programs: Path
    """The folder of llama-bench, llama-batched-bench and llama-quantize."""
    threads: int

    def decode(self, model: Path, flash: bool, tokens: int) -> float:
        return self._bench(model, flash, "-p", "0", "-n", f"4,{tokens}")

    def prompt(self, model: Path, flash: bool, tokens: int) -> float:
        # llama.cpp would warm up on the whole prompt. The short test in front does that job.
        warm_up = ["--no-warmup"] if self.name == LLAMA else []
        return self._bench(model, flash, "-n", "0", "-p", f"64,{tokens}", *warm_up)

    def batched(
        self, model: Path, flash: bool, streams: int, prompt: int, tokens: int
    ) -> tuple[float, float]:
        """The total prompt rate and the total decode rate."""
        output = self._run(
            "llama-batched-bench",
            *("-m", model, "-t", self.threads, "-tb", self.threads),
            *("-fa", "on" if flash else "off", "-c", streams * (prompt + tokens + 16)),
            *("-npp", prompt, "-ntg", tokens, "-npl", streams),
            *(["-rtr"] if self.name == IK else []),
        )
        row = re.search(r"^\|(?: *[\d.]+ *\|){10}", output, re.MULTILINE)
        if row is None:
            raise SystemExit(f"{self.name} printed no result:\n{output[-2000:]}")
        cells = row[0].split("|")
        return float(cells[6]), float(cells[8])

    def quantize(self, source: Path, target: Path, kind: str) -> None:
        """The head is tied to the embedding, and Q4_0 is the quickest type for it."""
        draft = target.with_suffix(".draft")
        options = ("--pure", "--token-embedding-type", "q4_0")
        self._run("llama-quantize", *options, source, draft, kind, self.threads)
        draft.rename(target)

    def _bench(self, model: Path, flash: bool, *options: str) -> float:
        switch = ("0", "1") if self.name == IK else ("off", "on")
        output = self._run(
            "llama-bench",
            *("-m", model, "-t", self.threads, "-fa", switch[flash], "-r", 1, "-o", "json"),
            *(["-rtr", "1"] if self.name == IK else []),
            *options,
        )
        return float(re.findall(r'"avg_ts": *([\d.]+)', output)[-1])

    def _run(self, program: str, *arguments: object) -> str:
        return output_of(self.programs / program, *arguments)
