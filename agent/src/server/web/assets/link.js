// What is in view is all in the address's fragment, so the address is a link to it. The token does not stay there.

/** @typedef {"range" | "q" | "action" | "control" | "severity" | "find" | "offset" | "sandbox" | "event" | "tab"} Key */
/** @typedef {Partial<Record<Key, string>>} Change */

const current = () => new URLSearchParams(location.hash.slice(1));

/** @param {Key} key */
export const linked = (key) => current().get(key) ?? "";

/** @param {Change} change An empty value removes its key. */
export function href(change) {
  const state = current();
  for (const [key, value] of Object.entries(change)) {
    if (value) state.set(key, value);
    else state.delete(key);
  }
  return `#${state}`;
}

/**
 * Leaves no step in the history.
 * @param {Change} change
 */
export function amend(change) {
  history.replaceState(null, "", href(change));
  dispatchEvent(new Event("hashchange"));
}

/** @param {string} handle */
export const sandboxHref = (handle) => href({ sandbox: handle, event: "", tab: "" });

/**
 * @param {string} handle
 * @param {Act} act
 */
export const eventHref = (handle, act) => href({ sandbox: handle, event: `${act.seq}/${act.time}`, tab: "" });

/**
 * Keeps a field and the key of its name the same.
 * @param {HTMLInputElement | HTMLSelectElement} field
 * @param {Key} key
 * @param {Change} besides
 */
export function bind(field, key, besides = {}) {
  const fill = () => field.value !== linked(key) && (field.value = linked(key));
  field.addEventListener("input", () => amend({ ...besides, [key]: field.value }));
  addEventListener("hashchange", fill);
  fill();
}
