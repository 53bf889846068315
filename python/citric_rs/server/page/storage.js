// What survives a reload. Each tab has its own copy, so that two chats never overwrite each other,
// and a new tab starts from the copy that was saved last.
"use strict";

const storage = {
  /** Gives `fallback` for a value that is missing or damaged, and where storage is turned off. */
  load(name, fallback, isValid = (value) => typeof value === typeof fallback) {
    try {
      const key = `citric-rs.${name}`;
      const value = JSON.parse(sessionStorage.getItem(key) ?? localStorage.getItem(key));
      const loaded = value !== null && isValid(value) ? value : fallback;
      this.save(name, loaded, { tabOnly: true });
      return loaded;
    } catch {
      return fallback;
    }
  },

  /** Returns whether it worked. */
  save(name, value, { tabOnly = false } = {}) {
    try {
      const areas = tabOnly ? [sessionStorage] : [sessionStorage, localStorage];
      for (const area of areas) area.setItem(`citric-rs.${name}`, JSON.stringify(value));
      return true;
    } catch {
      return false;
    }
  },
};
