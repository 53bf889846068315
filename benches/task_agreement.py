"""Each zero-shot task's log-likelihoods in floats, against lm-eval's Hugging Face back end."""

from pathlib import Path
from typing import Any

import click
import lm_eval
import numpy as np
from lm_eval.api.registry import get_model

from citric_rs.evaluate import SEVEN_TASKS, harness, tasks
from citric_rs.sources import hub


@click.command(help=__doc__)
@click.argument("model")
@click.option("--data-dir", type=click.Path(exists=True, path_type=Path))
@click.option("--limit", default=64, show_default=True)
def main(model: str, data_dir: Path | None, limit: int) -> None:
    def likelihoods(back_end: Any) -> dict[str, list[float]]:
        loaded = tasks.load(list(SEVEN_TASKS), data_dir)
        samples = lm_eval.evaluate(back_end, loaded, limit=limit, bootstrap_iters=0)["samples"]
        return {
            task: [it[0] for row in rows for it in row["filtered_resps"]]
            for task, rows in samples.items()
        }

    path = str(hub.resolve(model))
    ours = likelihoods(harness.CitricLM(path))
    theirs = likelihoods(
        get_model("hf")(pretrained=path, device="cpu", dtype="float32", batch_size=16)
    )
    for task, expected in theirs.items():
        worst = np.abs(np.subtract(ours[task], expected)).max()
        click.echo(f"{task}: {len(expected)} log-likelihoods, at most {worst:.1e} apart")


if __name__ == "__main__":
    main()
