// Asks the daemon, and knows how fresh its answers are. It polls: a browser would allow only six pages a stream.

import { token } from "./token.js";

const ANSWER_LIMIT_MS = 35_000;
const RETRY_MS = 1000;

/** It sends `change` after each poll, and `unauthorized` when a token is wanted. */
export const news = new EventTarget();

/**
 * @template T
 * @param {string} route
 * @param {Record<string, string>} query
 * @returns {Promise<T>}
 */
export async function get(route, query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  const response = await fetch(`api/v1/${route}?${given}`, {
    headers: token.get() ? { Authorization: `Bearer ${token.get()}` } : {},
    signal: AbortSignal.timeout(ANSWER_LIMIT_MS),
  }).catch(() => Promise.reject(new Error("the daemon does not answer")));
  if (response.status === 401) news.dispatchEvent(new Event("unauthorized"));
  if (!response.ok) throw new Error((await response.text()).trim() || `HTTP ${response.status}`);
  return response.json();
}

/** @param {unknown} error */
export const causeOf = (error) => (error instanceof Error ? error.message : String(error));

/** @typedef {{ answered: number, failure: string, patience: number }} Poll */
/** @type {Poll[]} */
const polls = [];
const opened = Date.now();

/**
 * Runs `work` again and again, one at a time, while the page is in view, and at once when the link changes.
 * @param {() => Promise<void>} work
 * @param {number} rest Milliseconds between two runs.
 * @param {number} patience Milliseconds without an answer, after which the data is stale.
 */
export async function poll(work, rest, patience) {
  const state = { answered: 0, failure: "", patience };
  polls.push(state);
  let wake = () => {};
  addEventListener("hashchange", () => wake());
  document.addEventListener("visibilitychange", () => wake());
  for (;;) {
    const woken = new Promise((resolve) => (wake = () => resolve(null)));
    if (!document.hidden) {
      await work().then(
        () => Object.assign(state, { answered: Date.now(), failure: "" }),
        (error) => (state.failure = causeOf(error)),
      );
      news.dispatchEvent(new Event("change"));
    }
    const pause = state.failure ? RETRY_MS : rest;
    await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, pause))]);
  }
}

/** `answered` is the time of the oldest answer in view, or 0. `fault` is empty unless it is stale. */
export function freshness() {
  const isLate = polls.some(({ answered, patience }) => Date.now() - (answered || opened) > patience);
  return {
    answered: Math.min(...polls.map(({ answered }) => answered)),
    fault: polls.find(({ failure }) => failure)?.failure ?? (isLate ? "the daemon has not answered in time" : ""),
  };
}
