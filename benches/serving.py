"""`citric serve` under load. The clients are bare sockets, since they share the server's cores."""

import asyncio
import json
import re
import subprocess
import sys
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import click
import numpy as np

import citric_rs
import tables

CLIENTS = 32
SAMPLING: dict[str, Any] = {"temperature": 0.7, "top_k": 40, "ignore_eos": True}


@contextmanager
def serving(model: str, *flags: str) -> Iterator[tuple[int, int]]:
    """The server's port and process id."""
    command = [sys.executable, "-m", "citric_rs", "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr is not None
            yield int(process.stderr.readline().rpartition(":")[2]), process.pid
        finally:
            process.terminate()


async def pieces(port: int, prompt: str, **params: Any) -> AsyncGenerator[str, None]:
    body = json.dumps({"prompt": prompt, "stream": True, **SAMPLING, **params}).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(
            b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        while (line := await reader.readline()) != b"data: [DONE]\n":
            if not line:
                raise click.ClickException("the server broke off a reply")
            if line.startswith(b"data: ") and (text := json.loads(line[6:])["choices"][0]["text"]):
                yield text
    finally:
        writer.close()


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", show_default=True)
@click.option("--pairs", default=5, show_default=True)
@click.option("--tokens", default=48, show_default=True)
def throughput(model: str, pairs: int, tokens: int) -> None:
    """32 streaming clients against `llm.batch`."""
    firsts, gaps, rates = [], [], []

    async def client(port: int, prompt: str, seed: int) -> str:
        times, texts = [time.perf_counter()], []
        async for text in pieces(port, prompt, max_tokens=tokens, seed=seed):
            times.append(time.perf_counter())
            texts.append(text)
        first, *later = np.diff(times)
        firsts.append(first)
        gaps.extend(later)
        return "".join(texts)

    async def clients(port: int, prompts: list[str], seed: int) -> list[str]:
        return await asyncio.gather(*(client(port, prompt, seed) for prompt in prompts))

    with citric_rs.load(model) as llm, serving(model) as (port, _):
        for seed in range(pairs):
            prompts = [
                f"Fact {seed * CLIENTS + index} about the sea is that" for index in range(CLIENTS)
            ]
            began = time.perf_counter()
            batch = llm.batch(prompts, max_tokens=tokens, seed=seed, **SAMPLING)
            between = time.perf_counter()
            texts = asyncio.run(clients(port, prompts, seed))
            rates.append(
                CLIENTS * tokens / np.array([between - began, time.perf_counter() - between])
            )
            if texts != [reply.text for reply in batch]:
                raise click.ClickException("a client got another text than the batch")
        for prompt, text in zip(prompts, texts, strict=True):
            if text != llm.generate(prompt, max_tokens=tokens, seed=seed, **SAMPLING).text:
                raise click.ClickException("a client got another text than it would alone")
    rate = median(served for _, served in rates)
    share = median(served / batch for batch, served in rates)
    rows = [
        [
            f"Throughput, the median of {pairs} pairs",
            f"{rate:.0f} tok/s, {share:.0%} of `llm.batch`",
        ]
    ]
    for name, seconds in (("First token", firsts), ("Between tokens", gaps)):
        typical, worst = 1e3 * np.percentile(seconds, [50, 99])
        rows.append([name, f"median {typical:.0f} ms, 99th percentile {worst:.0f} ms"])
    tables.show(["Measure", "Result"], rows, text_columns=2)


@main.command()
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--requests", default=2000, show_default=True)
def memory(model: str, requests: int) -> None:
    """The server's resident memory, while a third of its clients leave half way."""
    megabytes = {}

    async def client(port: int, pid: int, numbers: Iterator[int]) -> None:
        for number in numbers:
            async with aclosing(pieces(port, f"{number} is", max_tokens=8, seed=number)) as texts:
                count = 0
                async for _ in texts:
                    if (count := count + 1) == 4 and number % 3 == 0:
                        break
            if number % (requests // 8) == 0:
                resident = re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
                megabytes[f"{number:,}"] = f"{int(resident[0]) * 1024 / 1e6:.1f}"

    async def clients(port: int, pid: int) -> None:
        numbers = iter(range(1, requests + 1))
        await asyncio.gather(*(client(port, pid, numbers) for _ in range(CLIENTS)))

    with serving(model) as (port, pid):
        asyncio.run(clients(port, pid))
    tables.show(["Requests served", *megabytes], [["Resident, MB", *megabytes.values()]])


if __name__ == "__main__":
    main()
