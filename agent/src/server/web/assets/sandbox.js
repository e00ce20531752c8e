// One sandbox, running or ended: its controls, grants, timeline, processes, policy and findings.

import { h } from "./dom.js";
import { accessCards } from "./grants.js";
import { eventHref, href, linked } from "./link.js";
import * as parts from "./parts.js";

const { clock, counted, dateAndTime, facts, notice, number, outcome, tag } = parts;
const TABS = { "": "Timeline", violations: "Violations", processes: "Processes", policy: "Policy", findings: "Findings" };
/** The most entries shown for one key of a policy. */
const ENTRIES = 100;

/** @param {string} words */
const none = (words) => h("p.none", {}, words);

/** @param {SandboxHistory} stored */
function strip({ slices, first, last }) {
  const series = /** @type {const} */ ([["allowed", "allowed"], ["stopped", "denied"], ["observed", "audited"]]);
  const rows = series.map(([field, action]) => {
    const most = Math.max(...slices.map((slice) => slice[field]));
    const marks = slices.map((slice, x) => {
      const height = 0.25 + (0.75 * slice[field]) / most;
      return slice[field] > 0 && h(`rect.${action}`, { x, y: 1 - height, width: 0.8, height });
    });
    const box = { viewBox: `0 0 ${slices.length} 1`, preserveAspectRatio: "none", "aria-hidden": true };
    return [outcome(action), h("svg", box, marks)];
  });
  return h("div.strip", {}, rows, h("span.muted.ends", {}, h("span", {}, clock(first)), h("span", {}, clock(last))));
}

/**
 * @param {string} handle
 * @param {SandboxHistory} stored
 * @param {boolean} isAll Whether allowed operations are shown too.
 */
function timeline(handle, stored, isAll) {
  const moments = stored.timeline.filter(({ action }) => isAll || action !== "allowed").toReversed();
  const rows = moments.map((moment) => {
    const { action, operation, detail, count } = moment;
    const what = [
      h("span.muted", {}, operation),
      h("code", {}, operation === "exec" && detail ? detail : [moment.target, detail && ` · ${detail}`]),
      count > 1 && operation !== "gap" && h("span.muted", {}, `×${number(count)}`),
    ];
    return h(
      `li.row.${action}`,
      {},
      parts.when(moment.time),
      operation === "gap" ? tag("gap", "warn") : outcome(action),
      h("span.comm.clip", {}, moment.comm),
      action === "denied" || action === "audited"
        ? h("a.open.what", { href: eventHref(handle, moment) }, what)
        : h("span.what", {}, what),
    );
  });
  const leftOut = stored.timeline_left_out;
  return [
    strip(stored),
    h("ol.timeline.sheet", {}, rows),
    leftOut > 0 && none(`${counted(leftOut, "more event")} can be listed with paddock events.`),
  ];
}

/** @param {SandboxHistory} stored */
function processes({ processes: rows, processes_seen }) {
  if (rows.length === 0) return none("No process has been recorded.");
  return [
    h("ol.tree.sheet", {}, rows.map(([depth, process]) => parts.processLine(process, depth))),
    processes_seen > rows.length && none(`These are ${rows.length} of ${number(processes_seen)}; those with violations were chosen first.`),
  ];
}

/** @param {SandboxHistory} stored */
function policy({ policy: recorded }) {
  if (!recorded) return none("The text of its policy is not in the journal.");
  const entries = (/** @type {string[]} */ all) => [
    all.slice(0, ENTRIES).map((entry) => h("code.entry", {}, entry)),
    all.length > ENTRIES && `and ${all.length - ENTRIES} more`,
  ];
  return [
    h("h3", {}, `${recorded.name}, recorded ${dateAndTime(recorded.since)}`),
    facts(recorded.keys.map(([key, all]) => [key, entries(all)])),
  ];
}

/** @param {Inspection | string} inspection A string says why there is none. */
function findings(inspection) {
  if (typeof inspection === "string") return none(inspection);
  const rows = inspection.findings.map(({ check, severity, detail, remedy }) =>
    h(
      "li.finding",
      {},
      h("p", {}, tag(severity, severity === "critical" ? "bad" : severity === "note" ? "plain" : "warn"), " ", h("b", {}, check)),
      h("p", {}, detail),
      h("p.muted", {}, `Remedy: ${remedy}`),
    ),
  );
  return [
    inspection.unchecked.map((what) => notice("warn", "Not checked.", what)),
    rows.length > 0 ? h("ol.sheet", {}, rows) : none("No problems were found in how it was set up."),
  ];
}

/** @param {SandboxStatus} status */
function controls(status) {
  const cells = parts.controlsOf(status).map(({ control, mark, words }) =>
    h("li", {}, mark, h("b", {}, control), h("span.muted", {}, words)),
  );
  return h("ul.controls", {}, cells);
}

/**
 * @param {string} handle
 * @param {SandboxDetails} details
 * @param {Inspection | string} inspection
 */
export function sandboxView(handle, { live, history, fault, grants, requests }, inspection) {
  const sandbox = live?.status ?? history?.sandbox;
  if (!sandbox) return none("Nothing is known of this sandbox.");
  const { container, pod } = sandbox;
  const labels = Object.entries({ ...container?.labels, ...pod?.labels, ...sandbox.labels }).slice(0, ENTRIES);
  const counts = live ?? { denied: history?.totals.stopped ?? 0, audited: history?.totals.observed ?? 0 };
  const tab = Object.hasOwn(TABS, linked("tab")) ? linked("tab") : "";
  const body = () => {
    if (tab === "findings") return findings(inspection);
    if (!history) return none("This is not in the journal.");
    if (tab === "processes") return processes(history);
    return tab === "policy" ? policy(history) : timeline(handle, history, tab === "");
  };
  return [
    h("h2.title", {}, parts.nameOf(sandbox), " ", live ? parts.flags(live.status) : tag(history?.ended ? "ended" : "not listed", "plain")),
    live?.status.caveat && notice("warn", "Not all of it is covered.", live.status.caveat),
    fault && notice("warn", "The journal may lack some of this.", fault),
    history && history.gaps > 0 && notice("warn", `Its history has ${counted(history.gaps, "gap")}.`, "The timeline shows where."),
    history && history.unread > 0 &&
      notice("warn", "Its history is long.", `${counted(history.unread, "record")} in the middle were not read; paddock report ${handle} reads all.`),
    facts([
      ["Policy", sandbox.policy],
      ["Container", container && `${container.engine} ${container.id.slice(0, 12)} ${container.image}`],
      ["Owner", pod?.owner],
      ["Labels", labels.length > 0 && labels.map(([key, value]) => h("code.entry", {}, `${key}=${value}`))],
      ["First seen", history && dateAndTime(history.first)],
      ["Ended", history?.ended && dateAndTime(history.ended)],
      ["Processes", live && `${number(live.status.processes)} now, ${counted(live.status.forks, "fork")} in all`],
      ["Violations", counts.denied + counts.audited > 0 ? h("span.tags", {}, parts.split(counts)) : "none"],
      ["Not recorded", history?.unrecorded.join(", ")],
    ]),
    live && controls(live.status),
    accessCards({ grants, requests }),
    h("nav.tabs", { "data-key": "tabs" }, Object.entries(TABS).map(([key, words]) => h("a", { href: href({ tab: key }), "aria-current": key === tab }, words))),
    h("div.tab", { "data-key": "tab" }, body()),
  ];
}
