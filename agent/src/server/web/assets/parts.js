// The words and small pieces that all views share.

import { h, typed } from "./dom.js";

/** The controls' names, which the daemon writes into the page. */
const CONTROLS = Array.from(typed("control", HTMLSelectElement).options, ({ value }) => value).filter(Boolean);
const OUTCOMES = { denied: "Stopped", audited: "Only observed", allowed: "Allowed", noted: "Recorded" };

/** @type {Record<string, [look: string, words: string]>} */
const HOLDS = {
  enforcing: ["enforcing", "enforcing"],
  auditing: ["auditing", "only observing"],
  enforcing_on_volumes: ["partly", "enforcing on volumes"],
  auditing_on_volumes: ["auditing", "only observing, on volumes"],
  blocking: ["enforcing", "blocking everything"],
  left_to_gvisor: ["elsewhere", "left to gVisor"],
  unproven: ["open", "self-test not passed"],
  not_covered: ["open", "not covered"],
  no_rules: ["unused", "no rules"],
};

const whole = new Intl.NumberFormat("en");
export const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const timeOfDay = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const day = new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short" });
const inFull = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "long" });

/** @param {number} count */
export const number = (count) => (count < 100_000 ? whole : compact).format(count);

/** @param {number[]} counts */
export const sum = (counts) => counts.reduce((total, count) => total + count, 0);

/**
 * @param {number} count
 * @param {string} one
 */
export const counted = (count, one, many = `${one}s`) => `${number(count)} ${count === 1 ? one : many}`;

/** @param {string | number} time */
export const clock = (time) => timeOfDay.format(new Date(time));

/** @param {string | number} time */
export const dateAndTime = (time) => inFull.format(new Date(time));

/** @param {string} time */
export function when(time) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  return h("time", { datetime: time, title: dateAndTime(time) }, isToday ? clock(time) : day.format(date));
}

/** @param {SandboxRef} sandbox */
export const nameOf = (sandbox) =>
  (sandbox.pod?.name && `${sandbox.pod.namespace}/${sandbox.pod.name}`) || sandbox.container?.name ||
  sandbox.labels?.["paddock.internal/name"] || sandbox.name || sandbox.container?.id || sandbox.id;

/**
 * A cgroup's last part, which is what tells sandboxes apart.
 * @param {string} name
 */
export const shortName = (name) => name.slice(name.lastIndexOf("/") + 1);

/**
 * Words, shape and colour each tell the outcomes apart.
 * @param {Action} action
 * @param {string} [words]
 */
export const outcome = (action, words) => h(`span.outcome.${action}`, {}, words ?? OUTCOMES[action]);

/** @param {Split} counts */
export const split = ({ denied, audited }) => [
  denied > 0 && outcome("denied", `${number(denied)} stopped`),
  audited > 0 && outcome("audited", `${number(audited)} observed`),
];

/** @param {string} control */
export const swatch = (control) => h("i.swatch", { "data-control": control, title: control });

/**
 * @param {string} control
 * @param {string} state
 */
export function holds(control, state) {
  const [look, words] = HOLDS[state] ?? ["open", state];
  return { words, mark: h(`i.holds.${look}`, { title: `${control}: ${words}` }) };
}

/**
 * The state of each control in a sandbox. The daemon leaves `exec` out if the policy has no rules for it.
 * @param {SandboxStatus} status
 */
export const controlsOf = ({ controls }) =>
  CONTROLS.map((control) => ({
    control,
    ...holds(control, controls[control] ?? (control === "exec" ? "no_rules" : "unknown")),
  }));

/**
 * @param {string} words
 * @param {"bad" | "warn" | "held" | "plain"} tone
 * @param {string} [title]
 */
export const tag = (words, tone, title) => h(`span.tag.${tone}`, { title }, words);

/** @param {SandboxStatus} status */
export function flags(status) {
  const states = Object.values(status.controls);
  const audited = Object.values(status.modes).filter((mode) => mode === "audit").length;
  return [
    states.includes("not_covered") && tag("not covered", "bad", status.caveat ?? ""),
    states.includes("unproven") && tag("self-test not passed", "bad"),
    status.restraints.map((restraint) => tag(restraint, "held")),
    audited > 0 && tag(audited === Object.keys(status.modes).length ? "audit" : "part audit", "warn"),
    !status.gated && tag("unconfined start", "warn", `It ran for ${status.unguarded_seconds.toFixed(1)} s before it was confined`),
    status.kernel && tag(status.kernel, "plain"),
  ];
}

/**
 * @param {"bad" | "warn"} tone
 * @param {string} title
 * @param {Child[]} more
 */
export const notice = (tone, title, ...more) => h(`p.notice.${tone}`, {}, h("strong", {}, title), " ", more);

/**
 * @param {string} title
 * @param {Child[]} more
 */
export const empty = (title, ...more) => h("div.empty", {}, h("strong", {}, title), more);

/** @param {[string, Child][]} pairs Those without a value are left out. */
export const facts = (pairs) =>
  h("dl.facts", {}, pairs.map(([name, value]) => Boolean(value) && [h("dt", {}, name), h("dd", {}, value)]));

/**
 * @param {Process} process
 * @param {number} depth
 */
export function processLine({ pid, uid, name, command, exit, acts }, depth) {
  return h(
    "li.process",
    {},
    h("span.pid", { title: `uid ${uid}` }, pid),
    Array.from({ length: Math.min(depth, 12) }, () => h("i.indent")),
    h("span.command", {}, h("b", {}, name), " ", h("code", {}, command)),
    split({ denied: acts.stopped, audited: acts.observed }),
    exit && h("span.muted", {}, exit),
  );
}
