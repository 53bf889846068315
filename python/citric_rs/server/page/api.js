// Requests to the server.
"use strict";

class ApiError extends Error {
  constructor({ message, code }) {
    super(message);
    this.needsKey = code === "invalid_api_key";
    // A prompt that fits the context may still be too long for the KV cache.
    this.isTooLong = code === "context_length_exceeded" || /fit in the KV cache/.test(message);
  }
}

class Api {
  key = "";

  async model() {
    return (await (await this.#fetch("v1/models")).json()).data[0];
  }

  /** The events of a reply, each with the token counts so far. Leaving the loop ends the reply. */
  async *chat(request, signal) {
    const body = JSON.stringify({ ...request, stream: true, stream_options: { continuous_usage_stats: true } });
    const response = await this.#fetch("v1/chat/completions", { method: "POST", body, signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    try {
      for (let held = ""; ; ) {
        const { value, done } = await reader.read();
        if (done) throw new Error("The server closed the connection.");
        const lines = (held + value).split("\n\n");
        held = lines.pop();
        for (const line of lines) {
          if (line === "data: [DONE]") return;
          const event = JSON.parse(line.slice("data: ".length));
          if (event.error) throw new ApiError(event.error);
          yield event;
        }
        // However fast the text comes, the stop button gets its turn.
        if (!document.hidden) await new Promise((resume) => setTimeout(resume));
      }
    } finally {
      reader.cancel().catch(() => {}); // It fails only on a stream that has ended already.
    }
  }

  async #fetch(path, options = {}) {
    const headers = new Headers({ "Content-Type": "application/json" });
    if (this.key) headers.set("Authorization", `Bearer ${this.key}`);
    const response = await fetch(path, { ...options, headers }).catch(() => {
      throw new Error("The server cannot be reached. Check that it is running, then retry.");
    });
    if (response.ok) return response;
    const body = await response.json().catch(() => null);
    throw new ApiError(body?.error ?? { message: `The server answered with status ${response.status}.` });
  }
}
