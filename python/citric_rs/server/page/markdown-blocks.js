// Markdown's blocks. A line is read once for each quote or list around it, and those are limited,
// so the time is linear in the text as long as no pattern here backtracks.
"use strict";

/** Returns a node for each block. */
const renderMarkdown = (() => {
  const MOST_DEPTH = 10;
  // A browser lays out rows times columns, however few cells there are.
  const MOST_COLUMNS = 64;

  const FENCE = /^( {0,3})(`{3,}(?=[^`]*$)|~{3,})(.*)/s;
  const HEADING = /^ {0,3}(#{1,6})[ \t](.*)/s;
  const UNDERLINE = /^ {0,3}(?:(=+)|-{2,}) *$/;
  const QUOTE = /^ {0,3}> ?/;
  const ITEM = /^( {0,3})(?:[-*+]|(\d{1,9})[.)])(?: {1,4}(?! )|[ \t]|$)/;
  const INDENTED = /^(?: {4}|\t)/;

  const isBlank = (line) => !/\S/.test(line);
  const isRule = (line) => /^(?:-{3,}|\*{3,}|_{3,})$/.test(line.replaceAll(" ", ""));
  const startsBlock = (line) => isRule(line) || [FENCE, HEADING, QUOTE, ITEM].some((it) => it.test(line));
  const indentOf = (line) => (line[0] === "\t" ? 4 : line.search(/[^ ]|$/));
  const dedent = (line, most) => line.slice(line[0] === "\t" && most ? 1 : Math.min(indentOf(line), most));

  function cellsOf(line) {
    const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
    return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
  }

  function codeBlock(lines, language = "") {
    const code = lines.join("\n");
    const caption = element("figcaption", [element("span", [language]), copyButton(() => code)]);
    return element("figure", [caption, element("pre", [element("code", [code])])], { className: "code" });
  }

  /** Each method for a kind of block consumes one and returns its node, or returns null. */
  class Reader {
    position = 0;

    constructor(lines, depth) {
      Object.assign(this, { lines, depth });
    }

    get line() {
      return this.lines[this.position] ?? "";
    }

    take() {
      return this.lines[this.position++];
    }

    takeWhile(belongs) {
      const taken = [];
      while (this.position < this.lines.length && belongs(this.line)) taken.push(this.take());
      return taken;
    }

    blocks() {
      const nodes = [];
      for (this.takeWhile(isBlank); this.position < this.lines.length; this.takeWhile(isBlank)) {
        const leaf = this.fencedCode() ?? this.indentedCode() ?? this.heading() ?? this.rule();
        nodes.push(leaf ?? this.container() ?? this.table() ?? this.paragraph());
      }
      return nodes;
    }

    /** A fence that is still open, as in a reply under way, runs to the end. */
    fencedCode() {
      if (!FENCE.test(this.line)) return null;
      const [, indent, fence, language] = FENCE.exec(this.take());
      const closes = (line) => /^ {0,3}(?:`+|~+)\s*$/.test(line) && line.trim().startsWith(fence);
      const lines = this.takeWhile((line) => !closes(line));
      this.take();
      return codeBlock(lines.map((line) => dedent(line, indent.length)), language.trim());
    }

    indentedCode() {
      if (!INDENTED.test(this.line)) return null;
      const lines = this.takeWhile((line) => INDENTED.test(line) || isBlank(line));
      while (isBlank(lines.at(-1))) lines.pop();
      return codeBlock(lines.map((line) => dedent(line, 4)));
    }

    heading() {
      if (!HEADING.test(this.line)) return null;
      const [, hashes, text] = HEADING.exec(this.take());
      return element(`h${hashes.length}`, renderInline(text.trim().replace(/ #+$/, "")));
    }

    rule() {
      if (!isRule(this.line)) return null;
      this.take();
      return element("hr");
    }

    container() {
      if (this.depth === MOST_DEPTH) return null;
      return QUOTE.test(this.line) ? this.quote() : ITEM.test(this.line) ? this.list() : null;
    }

    nested(tag, lines) {
      return element(tag, new Reader(lines, this.depth + 1).blocks());
    }

    quote() {
      const lines = this.takeWhile((line) => QUOTE.test(line));
      return this.nested("blockquote", lines.map((line) => line.replace(QUOTE, "")));
    }

    list() {
      const [items, start] = [[], ITEM.exec(this.line)[2]];
      for (let item; (item = ITEM.exec(this.line)) && !item[2] === !start && !isRule(this.line); ) {
        const [marker, indent] = item;
        const first = this.take().slice(marker.length);
        // Models often indent what an item holds by two spaces, whatever the marker's width.
        const rest = this.takeWhile((line) => isBlank(line) || indentOf(line) >= indent.length + 2);
        items.push(this.nested("li", [first, ...rest.map((line) => dedent(line, marker.length))]));
      }
      return start ? element("ol", items, { start: Number(start) }) : element("ul", items);
    }

    /** The alignment of each column, if a table starts here. */
    columns() {
      const below = this.lines[this.position + 1] ?? "";
      if (!this.line.includes("|") || !below.includes("|")) return null;
      const dashes = cellsOf(below);
      if (dashes.length > MOST_COLUMNS || !dashes.every((cell) => /^:?-+:?$/.test(cell))) return null;
      return dashes.map((cell) => (!cell.endsWith(":") ? "left" : cell[0] === ":" ? "center" : "right"));
    }

    table() {
      const columns = this.columns();
      if (!columns) return null;
      const row = (tag, line) => {
        const cells = cellsOf(line);
        // Surplus cells join the last one, so that no text is lost.
        if (cells.length > columns.length) cells.push(cells.splice(columns.length - 1).join(" | "));
        return element("tr", cells.map((text, at) => element(tag, renderInline(text), { className: columns[at] })));
      };
      const head = element("thead", [row("th", this.take())]);
      this.take();
      const body = element("tbody", this.takeWhile((line) => line.includes("|")).map((line) => row("td", line)));
      return element("figure", [element("table", [head, body])], { className: "table" });
    }

    paragraph() {
      const continues = (line) => !(isBlank(line) || startsBlock(line) || UNDERLINE.test(line) || this.columns());
      const lines = [this.take(), ...this.takeWhile(continues)];
      const underline = lines.length === 1 && UNDERLINE.exec(this.line);
      if (underline) this.take();
      const tag = !underline ? "p" : underline[1] ? "h1" : "h2";
      return element(tag, renderInline(lines.join("\n").trim()));
    }
  }

  return (text) => new Reader(text.split(/\r?\n/), 0).blocks();
})();
