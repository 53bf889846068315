// The turns of the chat, kept within the model's context.
"use strict";

class Turn {
  question = "";
  thinking = "";
  reply = "";
  /** "stop" or "length" as the server says, or "full" for the context; empty if it did not end. */
  ending = "";
  error = "";
  tokens = 0;
  tokensPerSecond = 0;
  /** Whether the model no longer sees it. */
  isDropped = false;
  /** How many older turns were dropped to make room for it. */
  displaced = 0;

  get isUnanswered() {
    return !this.reply && !this.thinking;
  }

  extend({ choices: [choice], usage }, elapsedMs) {
    this.reply += choice.delta.content ?? "";
    this.thinking += choice.delta.reasoning_content ?? "";
    this.ending = choice.finish_reason ?? "";
    this.tokens = usage.completion_tokens;
    this.tokensPerSecond = (1000 * (this.tokens - 1)) / Math.max(elapsedMs, 1);
  }

  static of(fields) {
    return Object.assign(new Turn(), fields);
  }

  static isValid(saved) {
    return Object.entries(new Turn()).every(([name, value]) => typeof saved[name] === typeof value);
  }
}

class Conversation {
  turns = storage.load("turns", [], (saved) => saved.every(Turn.isValid)).map(Turn.of);
  #context = 0;
  /** The most tokens of a prompt and its reply. */
  #capacity = 0;

  constructor(api) {
    this.api = api;
  }

  setContext(tokens) {
    if (tokens !== this.#context) this.#context = this.#capacity = tokens;
  }

  save() {
    return storage.save("turns", this.turns);
  }

  /**
   * Fills in the latest turn, and calls `onChange` as it grows.
   *
   * Only the server can count tokens, so a request that leaves the reply too little room is given
   * up at its first event. Half of the turns then go at once, since any drop means that the rest
   * must be prefilled again.
   */
  async answer(turn, { system, ...params }, signal, onChange) {
    const earlier = this.turns.filter((it) => it.reply && !it.isDropped);
    const room = Math.min(this.#capacity / 4, params.max_tokens ?? Infinity);
    for (let dropped = 0; ; dropped += Math.max((earlier.length - dropped) >> 1, 1)) {
      const kept = earlier.slice(dropped);
      const events = this.api.chat({ messages: Conversation.#messages(system, kept, turn), ...params }, signal);
      try {
        const { value: first } = await events.next();
        if (kept.length && this.#capacity - first.usage.prompt_tokens < room) continue;
        for (const old of earlier.slice(0, dropped)) old.isDropped = true;
        turn.displaced += dropped;
        const began = performance.now();
        for (let event = first; event; event = (await events.next()).value) {
          turn.extend(event, performance.now() - began);
          if (turn.ending === "length" && turn.tokens !== params.max_tokens) {
            turn.ending = "full";
            this.#capacity = event.usage.total_tokens; // The KV cache may hold less than the context.
          }
          onChange();
        }
        return;
      } catch (error) {
        if (!(error.isTooLong && kept.length)) throw error;
      } finally {
        await events.return();
      }
    }
  }

  static #messages(system, earlier, turn) {
    return [
      ...(system ? [{ role: "system", content: system }] : []),
      ...earlier.flatMap(({ question, reply }) => [
        { role: "user", content: question },
        { role: "assistant", content: reply },
      ]),
      { role: "user", content: turn.question },
    ];
  }
}
