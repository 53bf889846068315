"""The back end `citric` of lm-eval. Importing this module registers it.

`python -m citric_rs.evaluate.harness --model citric --model_args pretrained=MODEL ...` is lm-eval's
own command with it.
"""

import logging
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import lm_eval.models  # noqa: F401 - lm-eval lists its own back ends only if none is there yet.
from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from citric_rs import LLM
from citric_rs.chat.prompt import render_chat
from citric_rs.errors import RequestError
from citric_rs.evaluate.scorers import Packed, Scorer, Verdict, open_scorer
from citric_rs.params import Params
from citric_rs.replies.reply import Reply
from citric_rs.support.progress import Progress, silent

logger = logging.getLogger(__name__)

_REQUESTS_AT_ONCE = 64
# Settings of `transformers` and vLLM, at the values that ask for nothing.
_IDLE_SETTINGS = {"num_beams": 1, "num_return_sequences": 1, "n": 1, "skip_special_tokens": True}


@register_model("citric")
class CitricLM(TemplateLM):  # type: ignore[misc]
    """Takes an open `scorer`, or else `pretrained` and the options of `open_scorer`.

    The other arguments mean what they do in lm-eval's Hugging Face back end.
    """

    def __init__(
        self,
        pretrained: str = "",
        *,
        scorer: Scorer | None = None,
        progress: Progress = silent,
        batch_size: int | str = "auto",
        max_batch_size: int | None = None,
        device: str | None = None,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        enable_thinking: bool | None = None,
        think_end_token: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if str(batch_size).isdecimal():
            options["batch_size"] = int(batch_size)
        if max_length is not None:
            options.setdefault("context", max_length)
        self._max_gen_toks, self._think_end_token = max_gen_toks, think_end_token
        self._template_args = (
            {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        )
        self._own_template = options.get("chat_template")
        self._stack = ExitStack()
        self._scorer = scorer or self._stack.enter_context(open_scorer(pretrained, **options))
        self._progress = progress

    @property
    def eot_token_id(self) -> int:
        """What stands in for an empty context."""
        config = self._scorer.source.weights.config()
        return config["stop_tokens"][0] if config["bos_token"] is None else config["bos_token"]

    @property
    def tokenizer_name(self) -> str:
        """Part of the name under which lm-eval caches prompts that went through a template."""
        return "__".join(self._scorer.source.path.absolute().parts[1:][-3:])

    @cached_property
    def _template(self) -> str:
        template: str | None = self._own_template or self._scorer.source.read_tokenizer()[1]
        if template is None:
            raise RequestError("this model has no chat template; leave --apply_chat_template out")
        return template

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._template if chat_template else None

    def apply_chat_template(
        self, chat_history: Sequence[Mapping[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Without a generation prompt, the last message is left open for the model to continue."""
        variables = {"messages": chat_history, "add_generation_prompt": add_generation_prompt}
        named_tokens = self._scorer.source.tokenizer.named_tokens
        text = render_chat(self._template, {**named_tokens, **self._template_args, **variables})
        if add_generation_prompt:
            return text
        content = chat_history[-1]["content"]
        # A template may trim the message.
        kept = content if content in text else content.strip()
        if kept not in text:
            raise RequestError(
                "the chat template changes the last message, so it cannot be continued"
            )
        return text[: text.rindex(kept) + len(kept)]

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
            by_context[tuple(self._fitted(context, len(ending) - 1))].append(index)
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
        llm, texts = self._scorer.llm, list[str]()
        for start in range(0, len(requests), _REQUESTS_AT_ONCE):
            batch = [request.args for request in requests[start : start + _REQUESTS_AT_ONCE]]
            replies = Reply.complete([self._submit(llm, *arguments) for arguments in batch])
            for (prompt, settings), reply in zip(batch, replies, strict=True):
                stop = settings.get("until")
                texts.append(postprocess_generated_text(reply.text, stop, self._think_end_token))
                self.cache_hook.add_partial("generate_until", (prompt, settings), texts[-1])
            self._progress("Tasks", len(texts), len(requests))
        return texts

    def _submit(self, llm: LLM, prompt: str, settings: Mapping[str, Any]) -> Reply:
        given = normalize_gen_kwargs(dict(settings), self._max_gen_toks)
        given = {
            key: value
            for key, value in given.items()
            if value is not None and (key, value) not in _IDLE_SETTINGS.items()
        }
        max_tokens, stop = given.pop("max_gen_toks"), list(filter(None, given.pop("until")))
        # A limit that no context could meet ends the answer when the context is full.
        reserved = max_tokens if max_tokens < self._scorer.context else self._scorer.context // 2
        ids = self._fitted(self.tok_encode(prompt) or [self.eot_token_id], reserved)
        if "max_length" in given:
            max_tokens = max(given.pop("max_length") - len(ids), 0)
        defaults = {
            "temperature": 1.0 if given.pop("do_sample") else 0.0,
            # lm-eval seeds `random`, so a sampled run can be repeated.
            "seed": random.getrandbits(63),
        }
        fixed = {
            "max_tokens": max_tokens,
            # Stop strings apply only to what follows the thinking.
            "stop": () if self._think_end_token else stop,
            "top_k": max(given.get("top_k", 0), 0),
        }
        return llm.submit(ids, Params.parse(defaults | given | fixed))

    def _fitted(self, ids: list[int], reserved: int) -> list[int]:
        """The end of `ids` that leaves room in the context for `reserved` more tokens."""
        room = self._scorer.context - reserved
        if room < 1:
            raise RequestError(
                f"an answer of {reserved} tokens leaves no room for its prompt in a context of "
                f"{self._scorer.context}; raise the context"
            )
        if len(ids) > room:
            logger.warning(
                "a context loses its first %d tokens, as in lm-eval's back ends", len(ids) - room
            )
        return ids[-room:]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
