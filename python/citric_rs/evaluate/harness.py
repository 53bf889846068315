"""The back end `citric` of lm-eval. Importing this module registers it.

`python -m citric_rs.evaluate.harness --model citric --model_args pretrained=MODEL ...` is lm-eval's
own command with it.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import lm_eval.models  # noqa: F401 - lm-eval lists its own back ends only if none is there yet.
from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model

from citric_rs.errors import RequestError
from citric_rs.evaluate.scorers import Packed, Scorer, Verdict, open_scorer
from citric_rs.progress import Progress, silent

logger = logging.getLogger(__name__)


@register_model("citric")
class CitricLM(TemplateLM):  # type: ignore[misc]
    """Takes an open `scorer`, or else `pretrained` and the options of `open_scorer`."""

    def __init__(
        self,
        pretrained: str = "",
        *,
        scorer: Scorer | None = None,
        progress: Progress = silent,
        batch_size: int | str = "auto",
        max_batch_size: int | None = None,
        device: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if str(batch_size).isdecimal():
            options["batch_size"] = int(batch_size)
        self._stack = ExitStack()
        self._scorer = scorer or self._stack.enter_context(open_scorer(pretrained, **options))
        self._progress = progress

    @property
    def eot_token_id(self) -> int:
        """What stands in for an empty context."""
        config = self._scorer.source.weights.config()
        return config["stop_tokens"][0] if config["bos_token"] is None else config["bos_token"]

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **kwargs: Any
    ) -> list[int]:
        tokenizer = self._scorer.source.tokenizer
        return (
            tokenizer.encode(string, False)
            if add_special_tokens is False
            else tokenizer.encode_prompt(string)
        )

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **kwargs: Any
    ) -> list[Verdict]:
        by_context = defaultdict(list)
        for index, (_, context, ending) in enumerate(requests):
            excess = max(len(context) + len(ending) - 1 - self._scorer.context, 0)
            if excess:
                logger.warning(
                    "a context loses its first %d tokens, as in lm-eval's back ends", excess
                )
            by_context[tuple(context[excess:])].append(index)
        questions = (
            (context, [requests[index][2] for index in indices])
            for context, indices in by_context.items()
        )
        verdicts: dict[int, Verdict] = {}
        for indices, found in zip(by_context.values(), self._scorer.judge(questions), strict=True):
            verdicts.update(zip(indices, found, strict=True))
            self._progress("Tasks", len(verdicts), len(requests))
        return [verdicts[index] for index in range(len(requests))]

    def loglikelihood_rolling(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[float]:
        def likelihood(text: str) -> float:
            windows = utils.get_rolling_token_windows(
                self.tok_encode(text), self.eot_token_id, self._scorer.context, 1
            )
            pairs = [
                (None, context, ending)
                for context, ending in map(utils.make_disjoint_window, windows)
            ]
            return sum(logprob for logprob, _ in self._loglikelihood_tokens(pairs))

        return [likelihood(*request.args) for request in requests]

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        if not isinstance(self._scorer, Packed):
            raise RequestError(
                "a task that generates text needs the kernels; use the backend lut, and set weights"
            )
        texts = []
        for prompt, settings in (request.args for request in requests):
            reply = self._scorer.llm.generate(
                prompt,
                max_tokens=settings.get("max_gen_toks", 256),
                stop=settings.get("until", ()),
                temperature=settings.get("temperature", 1.0) if settings.get("do_sample") else 0,
                top_k=0,
            )
            texts.append(reply.text)
            self._progress("Tasks", len(texts), len(requests))
        return texts


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
