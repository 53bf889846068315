// Markdown within a block: code, emphasis and links, in one pass.
"use strict";

/** Returns nodes and strings. */
const renderInline = (() => {
  // Older marks stay text. This bounds the search for an opener and the depth of the nodes.
  const MOST_OPEN_MARKS = 16;
  const SAFE_PROTOCOLS = ["http:", "https:", "mailto:"];
  const TOKEN = new RegExp(
    [
      /\\(?<escaped>[!-/:-@[-`{-~])/,
      /(?<ticks>`+)/,
      /(?<emphasis>\*+|_+|~+)/,
      /(?<bracket>!?\[)/,
      /\](?:\((?<target>(?:[^\s()]|\([^\s()]*\)){1,2000})(?: "[^"\n]*")?\))?/,
      /<(?<angled>(?:https?|mailto):[^\s<>]+)>/,
      /\b(?<bare>https?:\/\/(?:[^\s<>()[\]*`"]|\([^\s()]*\)){1,2000})(?<![.,;:!?'_~])/,
    ].map((pattern) => pattern.source).join("|"),
    "g",
  );

  /** From the start of each run of backticks to the start of the next run of its length. */
  function codeSpanEnds(text) {
    const [ends, latest] = [new Map(), new Map()];
    for (const { 0: run, index } of text.matchAll(/`+/g)) {
      if (latest.has(run.length)) ends.set(latest.get(run.length), index);
      latest.set(run.length, index);
    }
    return ends;
  }

  function safeAddress(target) {
    try {
      const url = new URL(target);
      return SAFE_PROTOCOLS.includes(url.protocol) ? url.href : null;
    } catch {
      return null;
    }
  }

  function link(children, href) {
    return element("a", children, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
  }

  const isBracket = (opener) => opener.mark.endsWith("[");

  class Line {
    parts = [];
    /** Marks that wait for their closers. Each is also in `parts`, at `index`, as text. */
    openers = [];

    open(mark) {
      this.openers.push({ mark, index: this.parts.push(mark) - 1 });
      if (this.openers.length > MOST_OPEN_MARKS) this.openers.shift();
    }

    /** Takes out an opener, and returns all that followed it. */
    takeFrom(opener) {
      this.openers.length = this.openers.indexOf(opener);
      return this.parts.splice(opener.index).slice(1);
    }

    emphasis(run, before = " ", after = " ") {
      const isWord = (character) => (run[0] === "_" ? /[\p{L}\p{N}]/u : /[a-z\d]/i).test(character);
      // Marks within a word are text, as in snake_case and 2*3*4.
      const isMark = (run[0] === "~" ? run.length === 2 : run.length <= 3) && !(isWord(before) && isWord(after));
      const canClose = isMark && /\S/.test(before) && !(/[([{]/.test(before) && isWord(after));
      const canOpen = isMark && /\S/.test(after) && !(run[0] === "_" && isWord(before));
      while (canClose && run) {
        const opener = this.openers.findLast(({ mark }) => mark[0] === run[0]);
        // In *one (**two**)*, the second run opens.
        if (!opener || (canOpen && isWord(after) && opener.mark.length + run.length === 3)) break;
        const used = Math.min(opener.mark.length, run.length, 2);
        const tag = run[0] === "~" ? "del" : used === 2 ? "strong" : "em";
        const children = this.takeFrom(opener);
        if (opener.mark.length > used) this.open(opener.mark.slice(used));
        this.parts.push(element(tag, children));
        run = run.slice(used);
      }
      if (run && canOpen) this.open(run);
      else this.parts.push(run);
    }

    /** An image becomes a link as well: fetching it would tell its host what the chat holds. */
    closeBracket(source, target) {
      const opener = this.openers.findLast(isBracket);
      const href = opener && target && safeAddress(target);
      if (href) {
        const label = this.takeFrom(opener);
        this.parts.push(link(label.some(Boolean) ? label : [href], href));
      } else {
        this.parts.push(source);
      }
      // No link holds another.
      this.openers = this.openers.filter((it) => (href ? !isBracket(it) : it !== opener));
    }

    address(source, target) {
      const href = !this.openers.some(isBracket) && safeAddress(target);
      this.parts.push(href ? link([target], href) : source);
    }
  }

  return (text) => {
    const [line, codeEnds] = [new Line(), codeSpanEnds(text)];
    let position = (TOKEN.lastIndex = 0);
    for (let token; (token = TOKEN.exec(text)); position = TOKEN.lastIndex) {
      const { 0: source, index, groups } = token;
      line.parts.push(text.slice(position, index));
      if (groups.ticks && codeEnds.has(index)) {
        const code = text.slice(TOKEN.lastIndex, codeEnds.get(index));
        line.parts.push(element("code", [code.replace(/^ (.+) $/s, "$1")]));
        TOKEN.lastIndex = codeEnds.get(index) + source.length;
      } else if (groups.emphasis) line.emphasis(source, text[index - 1], text[TOKEN.lastIndex]);
      else if (groups.bracket) line.open(source);
      else if (source[0] === "]") line.closeBracket(source, groups.target);
      else if (groups.angled ?? groups.bare) line.address(source, groups.angled ?? groups.bare);
      else line.parts.push(groups.escaped ?? source);
    }
    line.parts.push(text.slice(position));
    return line.parts;
  };
})();
