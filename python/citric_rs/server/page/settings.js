// The panel with the system prompt and the sampling parameters.
"use strict";

class SettingsPanel {
  #form = $("settings");
  #toggle = $("toggle-settings");

  constructor() {
    const saved = storage.load("settings", {});
    for (const field of this.#form.elements) field.value = saved[field.name] ?? field.value;
    this.#form.oninput = () => storage.save("settings", Object.fromEntries(new FormData(this.#form)));
    this.#toggle.onclick = () => this.#show(this.#form.hidden);
  }

  /** The fields that are filled in. If one is wrong, points it out and returns null. */
  read() {
    if (!this.#form.checkValidity()) {
      this.#show(true);
      this.#form.reportValidity();
      return null;
    }
    const filled = [...this.#form.elements].filter((field) => field.value.trim());
    return Object.fromEntries(filled.map((it) => [it.name, it.type === "number" ? it.valueAsNumber : it.value]));
  }

  #show(isShown) {
    this.#form.hidden = !isShown;
    this.#toggle.setAttribute("aria-expanded", isShown);
  }
}
