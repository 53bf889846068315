"""Zero-shot tasks, as lm-eval defines them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
import lm_eval
from lm_eval.tasks import TaskManager

from citric_rs.errors import CitricError, RequestError
from citric_rs.evaluate import SEVEN_TASKS, data
from citric_rs.support import text_files


def load(names: Sequence[str], folder: Path | None = None) -> Any:
    """The tasks, with their data from the hub or from `folder`."""
    # Listing all of lm-eval's thousands of tasks takes seconds.
    known = folder is not None or set(names) <= set(SEVEN_TASKS)
    homes = {Path(lm_eval.__file__).parent / "tasks" / home for home, _ in SEVEN_TASKS.values()}
    manager = TaskManager(include_defaults=not known, include_path=sorted(homes) if known else None)
    for name in names:
        if name not in (SEVEN_TASKS if folder else manager.all_tasks):
            where = "--data-dir serves only" if folder else "lm-eval has none of that name; try"
            raise RequestError(f"cannot run the task {name!r}: {where} {', '.join(SEVEN_TASKS)}")
    try:
        return manager.load(
            [_on_local_data(manager, name, folder) if folder else name for name in names]
        )
    except CitricError:
        raise
    except Exception as error:  # Transport and parsing errors share no narrower base.
        raise data.unreachable(", ".join(names), error) from error


def _on_local_data(manager: Any, name: str, folder: Path) -> dict[str, Any]:
    file = data.find(folder, f"tasks/{SEVEN_TASKS[name][1]}.jsonl*")
    rows = [row for _, row in text_files.records(file)]
    for row in rows:
        if name == "hellaswag" and "ctx_a" not in row:
            row |= {"ctx_a": row["ctx"], "ctx_b": ""}
        if name == "boolq" and "label" not in row:
            row["label"] = int(row["answer"])
    splits = {"test": datasets.Dataset.from_list(rows)}
    definition = lm_eval.tasks._yaml_loader.load_yaml(manager.task_index[name].yaml_path)
    return {
        **definition,
        "custom_dataset": lambda **_: splits,
        "training_split": None,
        "validation_split": None,
        "test_split": "test",
    }


def run(model: Any, tasks: Any, limit: int | None = None) -> dict[str, dict[str, float]]:
    """Each task's metrics. `model` is an lm-eval back end."""
    report = lm_eval.evaluate(model, tasks, limit=limit, bootstrap_iters=0, log_samples=False)
    return {
        name: {
            key.removesuffix(",none"): float(value)
            for key, value in metrics.items()
            if "," in key and "_stderr" not in key
        }
        for name, metrics in report["results"].items()
    }
