"""What batching and prefix reuse gain: many streams against a prompt, and a chat's second turn."""

import argparse
import statistics

import citric_rs
import tables
from citric_rs.bench import measure

STREAMS = 32
PROMPT_TOKENS = 512
CHAT_TOKENS = 2000


def streams_against_prompt(llm: citric_rs.LLM, pairs: int, tokens: int) -> list[str]:
    rates = []
    for _ in range(pairs):
        llm.engine.clear_cache()
        rates.append((measure.prompt(llm, PROMPT_TOKENS), measure.streams(llm, STREAMS, tokens)))
    prompt, streams = (statistics.median(column) for column in zip(*rates, strict=True))
    ratio = statistics.median(streams / prompt for prompt, streams in rates)
    return [
        f"{STREAMS} streams of {tokens} tokens",
        f"{streams:.0f} tok/s, {ratio:.0%} of a prompt's {prompt:.0f}",
    ]


def long_chat(llm: citric_rs.LLM) -> list[dict[str, str]]:
    chat = [{"role": "user", "content": "Read this log, then say what it is about.\n"}]
    day = 0
    while len(llm.prompt_ids(chat)) < CHAT_TOKENS:
        day += 1
        chat[0]["content"] += f"On day {day} we picked {day * 37 % 101} lemons and sold most.\n"
    return chat


def second_turn(llm: citric_rs.LLM) -> list[str]:
    chat = long_chat(llm)
    reply = llm.generate(chat, max_tokens=48, temperature=0)
    chat.append({"role": "assistant", "content": reply.text})
    chat.append({"role": "user", "content": "How many lemons did we pick on the third day?"})
    warm = llm.generate(chat, max_tokens=1).stats
    llm.engine.clear_cache()
    cold = llm.generate(chat, max_tokens=1).stats
    return [
        f"First token of a second turn, {warm.cached_tokens:,} of {warm.prompt_tokens:,} cached",
        f"{warm.prefill_seconds:.2f} s, against {cold.prefill_seconds:.1f} s cold",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--pairs", type=int, default=5, help="interleaved runs of both rates")
    parser.add_argument("--tokens", type=int, default=48, help="new tokens for each stream")
    args = parser.parse_args()

    with citric_rs.load(args.model) as llm:
        measure.warm_up(llm)
        rows = [streams_against_prompt(llm, args.pairs, args.tokens), second_turn(llm)]
    tables.show(["Measure", "Result"], rows, text_columns=2)


if __name__ == "__main__":
    main()
