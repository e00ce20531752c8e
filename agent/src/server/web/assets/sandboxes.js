// The list of sandboxes, a page at a time, with the state of each one's controls.

import { get, poll } from "./api.js";
import { h, show, typed } from "./dom.js";
import { bind, href, linked, sandboxHref } from "./link.js";
import { clock, controlsOf, counted, empty, flags, holds, nameOf, number, shortName, split } from "./parts.js";

/** @type {Status["policies"]} */
let policies = [];
/** @type {SandboxPage | undefined} */
let page;

/** @param {SandboxRow} entry */
function row(entry) {
  const { handle, status } = entry;
  const controls = controlsOf(status);
  const label = controls.map(({ control, words }) => `${control}: ${words}`).join(", ");
  const findings = Object.values(status.findings ?? {}).filter((severity) => severity !== "note").length;
  const about = [status.policy, counted(status.processes, "process", "processes"), findings && counted(findings, "finding")];
  return h(
    "li.row",
    { "data-key": handle },
    h(
      "a.open",
      { href: sandboxHref(handle), title: nameOf(status) },
      h("span.name", {}, h("b.clip", {}, shortName(nameOf(status))), flags(status)),
      h("span.muted.clip", {}, about.filter(Boolean).join(" · ")),
    ),
    h("span.counts", {}, split(entry)),
    h("span.matrix", { role: "img", "aria-label": label }, controls.map(({ mark }) => mark)),
  );
}

function nothing() {
  if (linked("find")) return empty("No sandbox matches", h("a", { href: href({ find: "" }) }, "Show them all"));
  const matches = policies.flatMap(({ name, matches: cgroups, container_matches, pod_matches }) =>
    [...cgroups.map((it) => it.cgroup), ...container_matches.map((it) => it.container), ...pod_matches.map((it) => it.pod)].map((match) =>
      h("p", {}, h("code", {}, match), ` under ${name}`),
    ),
  );
  return empty(
    "No sandbox is running",
    h("p", {}, matches.length > 0 ? "Paddock will confine what starts here:" : "No policy matches a cgroup, a container or a pod."),
    matches.slice(0, 6),
    h("p", {}, "To start one manually:"),
    h("code.block", {}, "sudo paddock run -- bash"),
  );
}

function render() {
  if (!page) return;
  const { rows, matched, offset, limit, taken } = page;
  show("sandboxes", rows.length > 0 ? h("ol", {}, rows.map(row)) : nothing());
  const turn = (/** @type {string} */ words, /** @type {number} */ to) =>
    to >= 0 && to < matched && h("a", { href: href({ offset: to ? String(to) : "" }), "data-key": words }, words);
  const key = (/** @type {string} */ state) => h("span.key", {}, holds("", state).mark, holds("", state).words);
  show(
    "sandboxes-note",
    matched > limit && h("span", {}, `${number(offset + 1)}–${number(offset + rows.length)} of ${number(matched)}`),
    turn("Previous", offset - limit),
    turn("Next", offset + limit),
    h("span", {}, `As of ${clock(taken)}`),
    h("span.keys", {}, ["enforcing", "auditing", "not_covered"].map(key)),
  );
}

/** @param {Status} status */
export function setPolicies(status) {
  policies = status.policies;
  if (page?.rows.length === 0) render();
}

export function startSandboxes() {
  bind(typed("find", HTMLInputElement), "find", { offset: "" });
  const update = async () => {
    page = await get("sandboxes", { q: linked("find"), offset: /^\d{1,9}$/.exec(linked("offset"))?.[0] ?? "" });
    render();
  };
  void poll(update, 2000, 15_000);
}
