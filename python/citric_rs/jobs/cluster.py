"""The same job on a Ray cluster, with one engine in each worker."""

import logging
import math
import os
import socket
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

import citric_rs
from citric_rs import CitricError, RequestError, _core
from citric_rs.jobs.answering import Job
from citric_rs.jobs.rows import Record, Row

_CHUNK_ROWS = 128
_CHUNKS_PER_WORKER = 3


class _Worker:
    def host(self) -> str:
        return socket.gethostname()

    def load(
        self, model: str, options: Mapping[str, Any], job: Job, cpus: int, share: slice
    ) -> str:
        """`share` picks this worker's CPUs, or engines on one host would pin to the same ones."""
        if hasattr(os, "sched_setaffinity") and (own := sorted(os.sched_getaffinity(0))[share]):
            os.sched_setaffinity(0, own)
        self._llm = citric_rs.load(
            model, **{"threads": min(cpus, _core.cpu()["threads"]), **options}
        )
        self._job = job
        job.check(self._llm)
        return self._llm.info.isa

    def answer(self, rows: list[Row]) -> list[Record]:
        return list(self._job.answer(self._llm, rows))


class Cluster:
    def __init__(self, workers: list[Any]) -> None:
        self._workers = workers

    def answer(self, rows: Iterable[Row]) -> Iterator[Record]:
        """As `Job.answer`. Each chunk of rows goes to the worker that has least left to do."""
        rows = iter(rows)
        sent: deque[tuple[int, Any]] = deque()
        # The first chunks are small, so that a short job too is shared, and progress shows soon.
        size = 2
        while chunk := list(islice(rows, size)):
            _, unfinished = (
                ray.wait([it for _, it in sent], num_returns=len(sent), timeout=0)
                if sent
                else ([], [])
            )
            busy = [index for index, it in sent if it in unfinished]
            index = min(range(len(self._workers)), key=busy.count)
            sent.append((index, self._workers[index].answer.remote(chunk)))
            size = min(2 * size, _CHUNK_ROWS) if index == len(self._workers) - 1 else size
            if len(sent) == _CHUNKS_PER_WORKER * len(self._workers):
                yield from _get(sent.popleft()[1])
        for _, records in sent:
            yield from _get(records)


@contextmanager
def connect(
    address: str, workers: int | None, model: str, options: Mapping[str, Any], job: Job
) -> Iterator[Cluster]:
    """By default each node gets one worker."""
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, include_dashboard=False)
    except Exception as error:  # A start that times out raises nothing narrower.
        raise CitricError(
            f"cannot reach a Ray cluster at {address}: {error}. Check it with `ray status`"
        ) from error
    try:
        nodes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        nodes = [cpus for cpus in nodes if cpus]
        count = workers or len(nodes)
        if not 0 < count <= sum(nodes):
            raise RequestError(
                f"the cluster has {sum(nodes)} CPUs, and each worker needs one; lower --ray-workers"
            )
        cpus = max(min(nodes) // math.ceil(count / len(nodes)), 1)
        kind: Any = ray.remote(num_cpus=cpus, scheduling_strategy="SPREAD")(_Worker)
        actors = [kind.remote() for _ in range(count)]
        hosts = _get([actor.host.remote() for actor in actors])
        shares = (
            slice(hosts[:index].count(host), None, hosts.count(host))
            for index, host in enumerate(hosts)
        )
        loads = [
            actor.load.remote(model, options, job, cpus, share)
            for actor, share in zip(actors, shares, strict=True)
        ]
        if len(isas := set(_get(loads))) > 1:
            raise CitricError(
                f"the workers run {' and '.join(sorted(isas))} kernels, whose replies can differ; "
                "set CITRIC_ISA to the same on every node"
            )
        yield Cluster(actors)
    finally:
        ray.shutdown()


def _get(references: Any) -> Any:
    try:
        return ray.get(references)
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, CitricError):
            raise error.cause from None
        raise CitricError(
            f"a Ray worker failed; finished rows are kept, so go on with --resume. {error}"
        ) from error
