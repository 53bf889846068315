// Building the page. A string always becomes a text node, so none is ever read as HTML.
"use strict";

const $ = (id) => document.getElementById(id);

/** `children` are nodes and strings. */
function element(tag, children = [], properties = {}) {
  const parent = Object.assign(document.createElement(tag), properties);
  let text = "";
  for (const child of children) {
    if (typeof child === "string") {
      text += child;
      continue;
    }
    if (text) parent.append(text);
    parent.append(child);
    text = "";
  }
  if (text) parent.append(text);
  return parent;
}

/** Keeps the first children that are already right, and with them the reader's selection. */
function updateChildren(parent, nodes) {
  let [kept, child] = [0, parent.firstChild];
  while (child?.isEqualNode(nodes[kept] ?? null)) [kept, child] = [kept + 1, child.nextSibling];
  const lastKept = child ? child.previousSibling : parent.lastChild;
  while (parent.lastChild !== lastKept) parent.lastChild.remove();
  for (const node of nodes.slice(kept)) parent.append(node);
}

/** Browsers offer the clipboard only on localhost and over HTTPS. */
function copyButton(text) {
  const button = element("button", ["Copy"], { type: "button", hidden: !navigator.clipboard });
  button.onclick = async () => {
    const copied = navigator.clipboard.writeText(text());
    button.textContent = await copied.then(() => "Copied", () => "Not allowed");
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return button;
}
