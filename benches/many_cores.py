"""Simulates a decode step on more workers than the machine has.

The engine cuts a step into items for N workers, and one thread runs and times them all. They are
then replayed under the pool's protocol, with the measured cost of passing a cache line between two
cores. Memory is left aside: each worker is taken to read as fast as one alone.
"""

import heapq
import itertools
import math
import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import click

import citric_rs
import tables
from citric_rs import _core
from citric_rs.bench import measure

STEPS, CONTEXT = 9, 256

# The leader writes and scans all shares without waiting for each, so this many misses overlap.
OVERLAP = 8


@dataclass(frozen=True)
class Phase:
    serial: float
    """The seconds that the leader works alone before it."""
    items: Sequence[float]


def record(model: str, workers: int, shortlist: int | None) -> list[Phase]:
    """Each time is its median over several steps, which takes out the machine's hiccups."""
    with citric_rs.load(model, threads=workers, sketch_candidates=shortlist) as llm:
        prompt = measure.random_ids(llm, CONTEXT)
        llm.generate(prompt, max_tokens=1, **measure.PLAIN)
        llm.engine.start_recording()
        llm.generate(prompt, max_tokens=STEPS + 1, **measure.PLAIN)
        steps = llm.engine.finish_recording()[1 : STEPS + 1]
    outlines = [tuple(len(items) for _, items in step) for step in steps]
    usual = statistics.mode(outlines)
    alike = [step for step, outline in zip(steps, outlines, strict=True) if outline == usual]
    return [
        Phase(
            statistics.median(serial for serial, _ in runs),
            [statistics.median(times) for times in zip(*(it for _, it in runs), strict=True)],
        )
        for runs in zip(*alike, strict=True)
    ]


def owners(worker: int, workers: int) -> Iterator[int]:
    """The shares that a worker empties, in order."""
    distance = 0
    while distance < workers:
        yield (worker + distance) % workers
        distance += max(distance, 1) if worker else 1


def replay(items: Sequence[float], speeds: Sequence[float], line: float) -> float:
    """The seconds from the leader's posting a phase until it knows that all items are done."""
    workers, sums = len(speeds), [0.0, *itertools.accumulate(speeds)]
    edges = [math.ceil(len(items) * before / sums[-1]) for before in sums]
    shares = [deque(items[start:end]) for start, end in itertools.pairwise(edges)]
    reports: list[float] = []

    def work(worker: int, now: float) -> Iterator[float]:
        """Gives the time of each claim, before making it."""
        for owner in owners(worker, workers):
            now += line if worker else line / OVERLAP
            share, has_worked = shares[owner], False
            yield now
            while share:
                seconds = share.popleft() if owner == worker else share.pop() + line
                now, has_worked = now + seconds / speeds[worker], True
                yield now
            if has_worked:
                reports.append(now)
        if worker == 0:
            reports.append(now)

    posted = workers * line / OVERLAP
    # A follower needs two lines before it can begin: the news, and the job.
    starts = [posted] + [posted + 2 * line] * (workers - 1)
    deque(heapq.merge(*itertools.starmap(work, enumerate(starts))), maxlen=0)
    # A report takes its line from the leader, who then reads it back.
    return max(reports) + 2 * line


@click.command(help=__doc__)
@click.argument("model")
@click.option("--workers", "counts", multiple=True, default=(4, 8, 16, 32, 64), show_default=True)
@click.option("--shortlist", type=int, help="The sketch's, for a model with random weights.")
def main(model: str, counts: Sequence[int], shortlist: int | None) -> None:
    line = statistics.median(_core.cache_line_seconds() for _ in range(9))
    rows = []
    for workers in counts:
        phases = record(model, workers, shortlist)
        serial = sum(phase.serial for phase in phases)
        total = serial + sum(sum(phase.items) for phase in phases)
        row: list[object] = [workers, len(phases) - 1, f"{serial / total:.2%}"]
        for speeds in ([1.0] * workers, [1.0, 0.5] * (workers // 2)):
            speeds.sort(reverse=True)
            step = serial + sum(replay(it.items, speeds, line) for it in phases if it.items)
            row.append(f"{total / sum(speeds) / step:.0%}")
        rows.append(row)
    columns = ["Workers", "Phases", "Serial share", "Efficiency", "With half at half speed"]
    tables.show(columns, rows, 0)
    click.echo(f"\nSimulated, with {line * 1e9:.0f} ns to pass a cache line.")


if __name__ == "__main__":
    main()
