"""A loaded model."""

from __future__ import annotations

import math
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, Self, Unpack

from citric_rs import _core
from citric_rs.chat import channels
from citric_rs.chat.calls.form import CallForm
from citric_rs.chat.format import ChatFormat
from citric_rs.errors import ModelError, RequestError
from citric_rs.outputs import Chunk, Completion, Info
from citric_rs.params import Keywords, Params
from citric_rs.replies.channel_parser import ChannelParser
from citric_rs.replies.parser import Parser, ReplyParser
from citric_rs.replies.reply import Reply
from citric_rs.sources.pooling import Pooling
from citric_rs.support import converters, lists
from citric_rs.support.converters import boolean, integer, shown
from citric_rs.support.progress import counter
from citric_rs.text import choices as choice_tokens
from citric_rs.text.constraints import Compiled, Compiler, schema_source
from citric_rs.text.detokenizer import Detokenizer

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from citric_rs.text.tokenizer import Tokenizer

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text to continue, token ids to continue with nothing added, or chat messages to answer."""

# Enough of a prompt's end to hold whatever it has opened for the reply.
_PROMPT_END_TOKENS = 24


class LLM:
    """A model, as `citric_rs.load` returns it.

    Threads and asyncio tasks may share it: their requests run together, step by step, and each
    gets the tokens that it would get alone. `params` are the fields of `citric_rs.params.Params`.
    """

    def __init__(
        self,
        engine: _core.Engine,
        tokenizer: Tokenizer | None,
        chat_template: str | None,
        stop_tokens: Sequence[int],
        *,
        tool_template: str | None = None,
        is_base_model: bool = False,
        recommended_sampling: Mapping[str, Any] | None = None,
        pooling: Pooling | None = None,
        name: str | None = None,
    ) -> None:
        self.engine = engine
        self.info = Info(**engine.info())
        self._chat_format = ChatFormat.of(chat_template, tokenizer, tool_template)
        # The token that ends Phi's turn ends only one message of a reply in channels.
        has_channels = self._chat_format.has_channels
        message_end = tokenizer.token_id(channels.END) if tokenizer and has_channels else None
        self.stop_tokens = tuple(id_ for id_ in stop_tokens if id_ != message_end)
        self.is_chat_model = chat_template is not None and not is_base_model
        """False for a model that continues text, even if it borrows a template for messages."""
        self.recommended_sampling = dict(recommended_sampling or {})
        """The parameters that the model's files recommend. No call applies them by itself."""
        self._tokenizer = tokenizer
        self._prompt_tokenizer = tokenizer and tokenizer.within(self.info.context)
        self._capacity = engine.capacity()
        self._pooling = pooling or Pooling()
        self._name = name

    def __repr__(self) -> str:
        info, name = self.info, f" {self._name!r}" if self._name else ""
        return (
            f"<LLM{name}: {info.architecture}, {info.parameters:,} parameters at "
            f"{info.bits_per_weight:.3g} bits, context {info.context:,}, threads {info.threads}>"
        )

    def generate(self, prompt: Prompt, **params: Unpack[Keywords]) -> Completion:
        """The whole reply to one prompt."""
        reply = self.submit(prompt, Params.parse(params))
        try:
            return Reply.complete([reply])[0]
        finally:
            reply.cancel()

    def stream(self, prompt: Prompt, **params: Unpack[Keywords]) -> Generator[Chunk, None, None]:
        """The reply as it is made. Closing or dropping the iterator cancels the request."""
        return self.submit(prompt, Params.parse(params)).stream()

    def astream(self, prompt: Prompt, **params: Unpack[Keywords]) -> AsyncGenerator[Chunk, None]:
        """As `stream`, for `async for`."""
        return self.submit(prompt, Params.parse(params)).astream()

    def batch(
        self,
        prompts: Iterable[Prompt],
        each: Iterable[Keywords] | None = None,
        progress: bool = False,
        **params: Unpack[Keywords],
    ) -> list[Completion]:
        """The replies to several prompts, made together and returned in order.

        `each` has a dict for each prompt, whose parameters win over `params`. `progress` shows a
        bar of finished replies, on a terminal or in a notebook.
        """
        prompts = lists.listed(
            prompts, "batch takes a list of prompts; for one prompt, call generate"
        )
        boolean("progress", progress)
        common = Params.parse(params) if each is None else None
        overrides = [] if each is None else lists.checked_overrides(each, len(prompts))
        replies: list[Reply] = []
        try:
            for index, prompt in enumerate(prompts):
                with lists.at_index("prompt", index):
                    parsed = common or Params.parse({**params, **overrides[index]})
                    replies.append(self.submit(prompt, parsed))
            if not progress:
                return Reply.complete(replies)
            with counter(len(replies), "reply") as count:
                return Reply.complete(replies, on_finish=count)
        finally:
            for reply in replies:
                reply.cancel()

    def submit(self, prompt: Prompt, params: Params, *, like: Reply | None = None) -> Reply:
        """Checks and queues a request. The calls above are built on this.

        `like` is a reply to the same request under another seed. Its ids and grammar are reused.
        """
        form = self._chat_format.form_for_tools if params.callable_tools else None
        ids = like.prompt_ids if like else self.request_ids(prompt, params)
        tokenizer = self._need_tokenizer("stop") if params.stop else self._tokenizer
        constraint = like.constraint if like else self._grammar(params, form)
        parser, markers = (
            self._parser(ids, params, form, may_think=constraint is None)
            if _is_chat(prompt)
            else (None, set())
        )
        handovers = self._control_ids(form.end_markers) if form else set()
        ends = () if params.ignore_eos else (*self.stop_tokens, *handovers)
        request = self.engine.submit(
            ids,
            grammar=constraint.grammar if constraint else None,
            stop_tokens=[*ends, *self._control_ids(params.stop)],
            **params.for_engine(tokens_that_fit=max(self._capacity - len(ids), 1)),
        )
        # An answer is a text of its own; a continuation keeps the space that joins it on.
        after = () if _is_chat(prompt) and not params.continue_final_message else ids
        detokenizer = (
            None
            if tokenizer is None
            else Detokenizer(tokenizer, after=after, markers=markers, verbatim=bool(constraint))
        )
        return Reply(request, ids, params, detokenizer, parser, constraint)

    def request_ids(self, prompt: Prompt, params: Params) -> Sequence[int]:
        """The ids that `submit` would give the model, which include a chat's tools."""
        variables, has_tools = dict(params.template_args or {}), bool(params.callable_tools)
        if (has_tools or params.continue_final_message) and not _is_chat(prompt):
            feature = "tools" if has_tools else "continue_final_message"
            raise RequestError(f"{feature} needs chat messages as the prompt")
        if has_tools:
            variables |= self._chat_format.form_for_tools.variables(params.tools or ())
        if params.continue_final_message:
            variables["continue_final_message"] = True
        ids = self.prompt_ids(prompt, variables, limited=True)
        if params.is_constrained and _is_chat(prompt) and not params.continue_final_message:
            return self._ids_before_answer(prompt, variables, ids, has_tools=has_tools)
        return ids

    def logits(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """The exact head's logits after each token, `[n, vocab]`."""
        return self.engine.logits(self.prompt_ids(token_ids, limited=True))

    def score(self, prompt: Prompt) -> NDArray[np.float32]:
        """Each token's log-probability given those before it, `[n - 1]`."""
        return self.engine.score(self.prompt_ids(prompt, limited=True))

    def classify(
        self,
        prompt: Prompt,
        choices: Iterable[str],
        *,
        template_args: Mapping[str, Any] | None = None,
    ) -> dict[str, float]:
        """Each choice's probability among the choices, in their order.

        A choice is text that would follow the prompt. After messages, it is the whole reply.
        """
        choices = lists.checked_choices(choices)
        if template_args is not None:
            template_args = converters.variables("template_args", template_args)
        context, endings = self._question(prompt, choices, dict(template_args or {}))
        scores = iter(self.engine.score_endings(context, endings).wait() or ())
        sums = [math.fsum(score for score, _ in islice(scores, len(it))) for it in endings]
        best = max(sums)
        odds = [math.exp(total - best) for total in sums]
        whole = math.fsum(odds)
        return {choice: it / whole for choice, it in zip(choices, odds, strict=True)}

    def embed(
        self, texts: Iterable[str | Sequence[int]], normalize: bool = True
    ) -> NDArray[np.float32]:
        """The final norm's output, pooled as the model's files say: `[n, hidden]`.

        With `normalize`, each row has length 1.
        """
        import numpy as np

        texts = lists.listed(texts, "embed takes a list of texts; for one text, pass [text]")
        boolean("normalize", normalize)
        self._pooling.check()
        vectors = np.empty((len(texts), self.info.hidden_size), np.float32)
        pending: list[_core.Embedding] = []
        try:
            for index, text in enumerate(texts):
                with lists.at_index("text", index):
                    ids = self.embedding_ids(text)
                    pending.append(self.engine.embed(ids, self._pooling.weights(len(ids))))
            for index, vector in enumerate(vectors):
                vector[:] = pending[index].wait()
        finally:
            pending.clear()  # This cancels them, even if a traceback keeps the frame.
        if normalize:
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
        return vectors

    def embedding_ids(self, text: str | Sequence[int]) -> list[int]:
        """The ids that `embed` reads. A string gets the end token that the tokenizer adds."""
        if isinstance(text, bytes | Mapping) or not hasattr(text, "__len__") or _is_chat(text):
            raise RequestError(f"a text is a str or a list of token ids, not {shown(text)}")
        if len(text) == 0:
            raise RequestError("the text is empty; give some text or token ids")
        ids = self.prompt_ids(text, limited=True)
        return ids + self._text_end if isinstance(text, str) else ids

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`, after the model's BOS unless `add_special_tokens` is false."""
        return self.tokenizer.encode(text, add_special_tokens)

    def detokenize(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """The text of `ids`."""
        decoder = Detokenizer(self.tokenizer, skip_control=skip_special_tokens)
        return "".join(map(decoder.push, self._checked_ids(ids))) + decoder.finish()

    def prompt_ids(
        self,
        prompt: Prompt,
        template_args: Mapping[str, Any] | None = None,
        *,
        limited: bool = False,
    ) -> list[int]:
        """The very ids that the model reads for `prompt`.

        With `limited`, a text far beyond the context is refused before it is all tokenized.
        """
        if isinstance(prompt, bytes | Mapping) or not hasattr(prompt, "__len__"):
            raise RequestError(
                "a prompt is a str, a list of token ids or a list of chat messages, "
                f"not {type(prompt).__name__}"
            )
        if len(prompt) == 0:
            raise RequestError("the prompt is empty; give some text, token ids or messages")
        if _is_chat(prompt):
            return self._chat_ids(self._encoder("chat", limited), prompt, template_args or {})
        if template_args:
            raise RequestError("template_args needs chat messages as the prompt")
        if isinstance(prompt, str):
            return self._encoder("a text prompt", limited).encode_prompt(prompt)
        return self._checked_ids(prompt)

    @property
    def chat_template(self) -> str | None:
        return self._chat_format.template

    @chat_template.setter
    def chat_template(self, template: str | None) -> None:
        self._chat_format = ChatFormat.of(template, self._tokenizer)
        vars(self).pop("_turn_end", None)

    @property
    def has_tokenizer(self) -> bool:
        """Without one, a model works on token ids alone and its replies have no text."""
        return self._tokenizer is not None

    @property
    def tokenizer(self) -> Tokenizer:
        return self._need_tokenizer("text")

    def close(self) -> None:
        """Fails the unfinished requests, then frees the model and its threads."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _question(
        self, prompt: Prompt, choices: Sequence[str], variables: dict[str, Any]
    ) -> choice_tokens.Question:
        ids = self.prompt_ids(prompt, variables, limited=True)
        tokenizer = self._encoder("classify", limited=True)
        for choice in choices:
            tokenizer.encode_prompt(choice)  # Refuses one that is far too long.
        if _is_chat(prompt):
            return choice_tokens.Question(
                self._ids_before_answer(prompt, variables, ids, has_tools=False),
                [choice_tokens.as_reply(tokenizer, it, self._turn_end) for it in choices],
            )
        if isinstance(prompt, str):
            question = choice_tokens.after_text(tokenizer, prompt, ids, choices)
            # The choices may have merged with a prompt's only token, and nothing can score that.
            if question.context:
                return question
        return choice_tokens.Question(
            ids, [choice_tokens.after_ids(tokenizer, it) for it in choices]
        )

    @cached_property
    def _turn_end(self) -> int:
        """The end token that the template writes after a reply, or else the model's first."""
        if not self.stop_tokens:
            raise ModelError(
                "this model's files name no end token, so a reply cannot be scored whole; "
                "give the prompt as a string"
            )
        chats = (
            [{"role": "user", "content": "a"}, {"role": "assistant", "content": reply}]
            for reply in "bc"
        )
        first, second = (self.prompt_ids(it, {"add_generation_prompt": False}) for it in chats)
        after = first[choice_tokens.shared_length([first, second]) :]
        return next((id_ for id_ in after if id_ in self.stop_tokens), self.stop_tokens[0])

    @cached_property
    def _text_end(self) -> list[int]:
        """What follows a text that is embedded."""
        tokenizer = self.tokenizer
        added = tokenizer.encode("a")[len(tokenizer.encode_prompt("a")) :]
        end = tokenizer.token_id(tokenizer.named_tokens.get("eos_token", ""))
        return [end] if self._pooling.adds_end_token and end is not None else added

    def _grammar(self, params: Params, form: CallForm | None) -> Compiled | None:
        is_free = params.tool_choice in (None, "auto")
        if form and params.enforces_calls:
            several = params.parallel_tool_calls and (is_free or params.tool_choice == "required")
            answer = params.json_schema if is_free else None
            source = form.grammar(
                self.tokenizer, params.callable_tools, several=several, answer=answer
            )
            return self._compiler.compile("lark", source)
        if params.json_schema is not None:
            return self._compiler.compile("json_schema", schema_source(params.json_schema))
        return None if params.regex is None else self._compiler.compile("regex", params.regex)

    @cached_property
    def _compiler(self) -> Compiler:
        return Compiler(
            self._need_tokenizer("a constraint"), self.info.vocab_size, self.stop_tokens
        )

    def _parser(
        self, ids: Sequence[int], params: Params, form: CallForm | None, *, may_think: bool
    ) -> tuple[Parser | None, set[int]]:
        """What finds the thinking and calls in a chat reply, and the control tokens it must see."""
        functions = (tool["function"] for tool in params.callable_tools)
        tools = {it["name"]: it.get("parameters") or {} for it in functions}
        if self._chat_format.has_channels:
            end = channels.FINAL_HEADER if params.continue_final_message else self._end_of(ids)
            return ChannelParser(end, tools), self._control_ids(channels.MARKERS)
        thinking = self._chat_format.thinking if may_think else None
        if thinking is None and form is None:
            return None, set()
        of_calls = (form.opener, form.closer, *form.inner_markers) if form else ()
        of_thinking = (thinking.opener, thinking.closer) if thinking else ()
        control = [it for it in of_thinking if self.tokenizer.control_id(it) is not None]
        is_thinking = thinking is not None and thinking.is_open_after(self._end_of(ids))
        parser = ReplyParser(thinking, is_thinking, form, tools, control)
        return parser, self._control_ids([*of_calls, *control])

    def _ids_before_answer(
        self, chat: Prompt, variables: dict[str, Any], ids: Sequence[int], *, has_tools: bool
    ) -> Sequence[int]:
        """A constrained reply starts with its answer, so the prompt must lead straight up to it."""
        thinking, lead = self._chat_format.thinking, ""
        if self._chat_format.has_channels:
            # With tools, the grammar chooses the channel.
            if not has_tools and not self._end_of(ids).endswith(channels.MESSAGE):
                lead = channels.FINAL_HEADER
        elif thinking and thinking.is_open_after(self._end_of(ids)):
            ids = self.prompt_ids(chat, variables | {"enable_thinking": False}, limited=True)
            if thinking.is_open_after(self._end_of(ids)):
                lead = thinking.closer
        return [*ids, *self.tokenizer.encode(lead, add_special_tokens=False)] if lead else ids

    def _end_of(self, ids: Sequence[int]) -> str:
        pieces = map(self.tokenizer.piece, ids[-_PROMPT_END_TOKENS:])
        return b"".join(pieces).decode(errors="replace")

    def _control_ids(self, spellings: Iterable[str | None]) -> set[int]:
        ids = (self.tokenizer.control_id(spelling) for spelling in spellings if spelling)
        return {id_ for id_ in ids if id_ is not None and id_ < self.info.vocab_size}

    def _chat_ids(
        self, tokenizer: Tokenizer, messages: Any, variables: Mapping[str, Any]
    ) -> list[int]:
        from citric_rs.chat.prompt import encode_chat

        chat_format = self._chat_format
        if variables.get("tools"):
            chat_format = chat_format.with_tools()
        return encode_chat(chat_format, tokenizer, messages, variables)

    def _encoder(self, feature: str, limited: bool) -> Tokenizer:
        return (limited and self._prompt_tokenizer) or self._need_tokenizer(feature)

    def _checked_ids(self, ids: Iterable[Any]) -> list[int]:
        checked = [id_ if type(id_) is int else integer("a token id", id_) for id_ in ids]
        size = self.info.vocab_size
        for id_ in checked:
            if not 0 <= id_ < size:
                raise RequestError(f"token id {id_} is out of range: the vocabulary has {size} ids")
        return checked

    def _need_tokenizer(self, feature: str) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(
                f"{feature} needs a tokenizer, and this model has none; "
                "work with token ids, or put a tokenizer.json beside the weights"
            )
        return self._tokenizer


def _is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt, Iterable) and isinstance(next(iter(prompt), None), Mapping)
