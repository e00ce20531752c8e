// The top of the page: what is wrong, the figures, the grants, the chart and the rankings.

import { get, poll } from "./api.js";
import { showChart, sparkline } from "./chart.js";
import { element, h, printable, show } from "./dom.js";
import { accessCards } from "./grants.js";
import { href, linked, sandboxHref } from "./link.js";
import { clock, counted, dateAndTime, nameOf, notice, number, outcome, shortName, split, sum, swatch } from "./parts.js";

const RANGES = new Map([["5m", "5 min"], ["1h", "1 h"], ["24h", "24 h"]]);
const MAX_LISTED = 3;

const range = () => (RANGES.has(linked("range")) ? linked("range") : "5m");

/** @param {string[]} all */
const some = (all) => all.slice(0, MAX_LISTED).join("; ") + (all.length > MAX_LISTED ? `; and ${all.length - MAX_LISTED} more` : "");

/** @param {Overview} overview */
function notices({ status, complaint }) {
  const { policy_rejected, journal, not_covered, gaps } = status;
  const lost = Object.entries(status.events_lost).filter(([, count]) => count > 0);
  const failing = status.engines.filter((engine) => engine.state === "failing");
  const shadows = status.policies.flatMap(({ name, shadowed }) =>
    shadowed.map(({ cgroup, by }) => `${name} by ${by} at ${cgroup}`),
  );
  return [
    complaint && notice("bad", "Not enforcing.", complaint),
    not_covered.length > 0 &&
      notice(
        "bad",
        `${counted(not_covered.length, "sandbox is", "sandboxes are")} not covered.`,
        some(not_covered.map((it) => `${nameOf(it)}: ${it.cause}`)),
      ),
    policy_rejected && notice("bad", "A policy was rejected; the last good ones stay in force.", policy_rejected),
    journal?.fault && notice("bad", "The journal is not being written.", journal.fault),
    failing.map(({ socket, detail }) => notice("warn", "A container engine is failing.", `${socket}: ${detail}`)),
    Object.entries(status.kubernetes?.sources ?? {}).map(
      ([source, fault]) => fault && notice("warn", "New pods may start before they are confined.", `${source}: ${fault}`),
    ),
    gaps.length > 0 &&
      notice("warn", "Some sandboxes ran before they were confined.", some(gaps.toReversed().map((it) => `${nameOf(it)} for ${it.seconds.toFixed(1)} s`))),
    shadows.length > 0 && notice("warn", "A policy is shadowed.", some(shadows)),
    lost.length > 0 &&
      notice(
        "warn",
        "Some events were lost.",
        `They are counted, but not all listed (${lost.map(([stage, count]) => `${stage}: ${number(count)}`).join(", ")}).`,
      ),
  ];
}

/** @param {Status} status */
function selfTest({ controls, ready, proven_at }) {
  const down = controls.filter(({ up }) => !up).length;
  const failure = down ? `${counted(down, "control")} failed the self-test` : "A new sandbox might not be confined";
  const verdict = ready ? "Self-test passed" : failure;
  const chips = controls.map(({ control, up, unproven_hooks }) =>
    h(up ? "li.up" : "li.down", { title: up ? "Passed the self-test" : `These hooks failed the self-test: ${unproven_hooks.join(", ")}` }, control),
  );
  return h(
    `div.card.figure.self-test.${ready ? "up" : "down"}`,
    {},
    h("h2", { title: dateAndTime(proven_at) }, `Last self-test at ${clock(proven_at)}`),
    h("p.verdict.if-live", {}, verdict),
    h("p.verdict.if-stale", {}, "Status unknown"),
    h("ul", {}, chips),
  );
}

/** @param {Overview} overview */
function figures({ status, sandboxes, chart }) {
  const span = `last ${RANGES.get(range())}`;
  const series = (/** @type {(step: Step) => number} */ of) => chart.steps.map((step) => (step ? of(step) : 0));
  const trend = (/** @type {string} */ name, /** @type {Child} */ title, /** @type {number[]} */ counts) =>
    h(
      `div.card.figure.${name}`,
      {},
      h("h2", {}, title, h("span", {}, span)),
      h("p.count", {}, number(sum(counts))),
      sparkline(counts),
    );
  const states = Object.entries({ audit: sandboxes.audited, frozen: sandboxes.frozen, isolated: sandboxes.isolated });
  const tags = states.map(
    ([state, count]) =>
      count > 0 && h(`span.tag.${state === "audit" ? "warn" : "held"}`, {}, `${number(count)} ${state}`),
  );
  return [
    selfTest(status),
    h(
      "div.card.figure.population",
      {},
      h("h2", {}, "Sandboxes", h("span", {}, counted(sandboxes.processes, "process", "processes"))),
      h("p.count", {}, number(sandboxes.all)),
      h("p.tags", {}, tags),
    ),
    trend("stopped", outcome("denied"), series((step) => sum(step.denied))),
    trend("observed", outcome("audited"), series((step) => sum(step.audited))),
    trend("forks", "Forks", series((step) => step.forks)),
  ];
}

/**
 * @param {RankedItem[]} items
 * @param {(item: RankedItem) => { to: string, title: string, label: Child }} describe
 */
function ranking(items, describe) {
  const most = Math.max(...items.map(({ denied, audited }) => denied + audited));
  const rows = items.map((item) => {
    const { to, title, label } = describe(item);
    const bar = h(
      "svg.ranked-bar",
      { viewBox: `0 0 ${most} 1`, preserveAspectRatio: "none", "aria-hidden": true },
      h("rect.denied", { width: item.denied, height: 1 }),
      h("rect.audited", { x: item.denied, width: item.audited, height: 1 }),
    );
    return h("a.ranked", { href: to, title, "data-key": item.key }, h("span.clip", {}, label), split(item), bar);
  });
  return rows.length > 0 ? rows : h("p.none", {}, `None in the last ${RANGES.get(range())}.`);
}

/**
 * A sandbox's name, which finds it in the list of sandboxes.
 * @param {SandboxRef} sandbox
 */
const findLink = (sandbox) =>
  h("a.sandbox.clip", { href: href({ find: sandbox.name, offset: "" }), title: nameOf(sandbox) }, shortName(nameOf(sandbox)));

/** @param {Overview} overview */
function render(overview) {
  // `complaint` is the daemon's current reason for not being ready, and is newer than the cached status.
  overview.status.ready &&= !overview.complaint;
  const { node, version, ready } = overview.status;
  document.title = printable(`${ready ? "" : "NOT ENFORCING · "}${node} · Paddock`);
  show("node", `${node} · v${version}`);
  show("notices", notices(overview));
  show("figures", figures(overview));
  show("access", accessCards(overview.status, findLink));
  showChart(overview.chart);
  const sandbox = (/** @type {RankedItem} */ { key, about }) => ({ to: sandboxHref(key), title: about, label: shortName(about) });
  const target = (/** @type {RankedItem} */ { key, about }) => ({
    to: href({ q: key, control: "", action: "", severity: "" }),
    title: key,
    label: [swatch(about), h("code", {}, key || about)],
  });
  show("top-sandboxes", ranking(overview.top_sandboxes, sandbox));
  show("top-targets", ranking(overview.top_targets, target));
}

/** @param {(status: Status) => void} onStatus */
export function startOverview(onStatus) {
  /** @type {Chart | undefined} */
  let chart;
  new ResizeObserver(() => chart && showChart(chart)).observe(element("chart"));
  const update = async () => {
    const tabs = [...RANGES].map(([key, words]) =>
      h("a", { href: href({ range: key }), "aria-current": key === range() }, words),
    );
    show("ranges", tabs);
    /** @type {Overview} */
    const overview = await get("overview", { range: range() });
    chart = overview.chart;
    render(overview);
    onStatus(overview.status);
  };
  void poll(update, 2000, 15_000);
}
