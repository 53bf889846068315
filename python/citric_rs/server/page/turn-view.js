// One turn on the screen.
"use strict";

class TurnView {
  static #ENDINGS = {
    "": "Stopped",
    length: "Cut at the limit; raise Max tokens in the settings",
    full: "Cut, because the context is full",
  };

  #note = element("p", [], { className: "note" });
  #thought = element("div");
  #thinking = element("details", [element("summary", ["Thinking"]), this.#thought], { className: "thinking" });
  #reply = element("div", [], { className: "reply" });
  #error = element("div", [], { className: "error", role: "alert" });
  #status = element("small");
  #isRunning = false;
  #isThinking = false;
  #timer = null;
  #pauseMs = 0;

  constructor(turn, onRetry) {
    this.turn = turn;
    const retry = element("button", ["Retry"], { type: "button", className: "retry", onclick: onRetry });
    const footer = element("footer", [this.#status, copyButton(() => turn.reply), retry]);
    this.node = element("section", [
      this.#note,
      element("article", [turn.question], { className: "user" }),
      element("article", [this.#thinking, this.#reply, this.#error, footer], { className: "assistant" }),
    ], { className: "turn" });
    this.#draw();
  }

  setRunning(isRunning) {
    this.#isRunning = isRunning;
    this.node.setAttribute("aria-busy", isRunning);
    this.#draw();
  }

  showIfDropped() {
    this.node.classList.toggle("dropped", this.turn.isDropped);
  }

  /** Each drawing renders the whole reply, so a long reply is drawn less often. */
  drawSoon() {
    this.#timer ??= setTimeout(() => this.#draw(), this.#pauseMs);
  }

  #draw() {
    clearTimeout(this.#timer);
    this.#timer = null;
    const [{ turn }, began] = [this, performance.now()];
    const oldest = turn.displaced === 1 ? "the oldest turn was" : `the ${turn.displaced} oldest turns were`;
    this.#note.textContent = turn.displaced ? `The context is filling up, so ${oldest} dropped.` : "";
    this.#note.hidden = !turn.displaced;
    this.showIfDropped();
    this.#drawThinking();
    updateChildren(this.#reply, renderMarkdown(turn.reply));
    this.#error.textContent = turn.error;
    this.#status.textContent = this.#statusText();
    // Asking for the height makes the browser lay the reply out now, as part of the measured time.
    if (this.#isRunning) void this.node.offsetHeight;
    this.#pauseMs = Math.max(30, 5 * (performance.now() - began));
  }

  /** It opens as the thinking starts and closes as the reply does. Otherwise it is the reader's. */
  #drawThinking() {
    const { thinking, reply } = this.turn;
    const isThinking = Boolean(thinking && !reply);
    if (isThinking !== this.#isThinking) this.#thinking.open = this.#isThinking = isThinking;
    this.#thinking.hidden = !thinking;
    updateChildren(this.#thought, [new Text(thinking.trim())]);
  }

  #statusText() {
    const { tokens, tokensPerSecond, ending, error } = this.turn;
    if (this.#isRunning && !tokens) return "Reading…";
    const speed = tokens > 1 && `${tokens} tokens, ${tokensPerSecond.toFixed(0)} tokens/s`;
    return [speed, !this.#isRunning && !error && TurnView.#ENDINGS[ending]].filter(Boolean).join(" · ");
  }
}
