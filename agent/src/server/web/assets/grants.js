// The requests that wait for an operator, and the grants that have not ended.

import { h } from "./dom.js";
import { dateAndTime, notice, number, when } from "./parts.js";

/** The most rows in each list. */
const ROWS = 50;

/** @param {Scope} scope */
function scopeOf(scope) {
  const [verb, target] =
    "allow" in scope ? ["connect to", scope.allow] : "read" in scope ? ["read", scope.read] : ["write", scope.write];
  return h("span.scope", {}, `${verb} `, h("code", {}, target));
}

/** @param {number} seconds */
function duration(seconds) {
  const units = { h: Math.floor(seconds / 3600), min: Math.floor(seconds / 60) % 60, s: seconds % 60 };
  return Object.entries(units).flatMap(([unit, count]) => (count > 0 ? [`${count} ${unit}`] : [])).join(" ");
}

/**
 * @param {AccessRequest} request
 * @param {Child} sandbox
 */
function requestRow({ id, scope, seconds, reason, time }, sandbox) {
  return h(
    "li.request",
    { "data-key": id },
    h("p.line", {}, sandbox, scopeOf(scope), h("span.duration.muted", {}, `for ${duration(seconds)}`)),
    h("p.claim", {}, h("span.muted", {}, "The sandbox claims: "), h("q", {}, reason)),
    h("p.line", {}, h("span.muted", {}, "Asked: ", when(time)), h("code.approve", {}, `paddock approve ${id}`)),
  );
}

/**
 * @param {GrantStatus} grant
 * @param {Child} sandbox
 */
function grantRow({ id, scope, until, by, note, fault }, sandbox) {
  return h(
    "li.grant",
    { "data-key": id },
    h("p.line", {}, sandbox, scopeOf(scope), h("time", { datetime: until }, `until ${dateAndTime(until)}`)),
    h("p.by.muted", {}, h("code", {}, id), ` by ${by}`, note && `: ${note}`),
    fault && notice("warn", "Not in force.", fault),
  );
}

/**
 * @template T
 * @param {"requests" | "grants"} command The command that lists them all.
 * @param {string} title
 * @param {T[]} all
 * @param {(item: T) => Child} row
 */
function card(command, title, all, row) {
  if (all.length === 0) return null;
  return h(
    `section.card.access.${command}`,
    { "data-key": command },
    h("header", {}, h("h2", {}, title), h("span.muted", {}, number(all.length))),
    h("ol", {}, all.slice(0, ROWS).map(row)),
    all.length > ROWS && h("footer", {}, `These are the first ${ROWS}; paddock ${command} lists all.`),
  );
}

/**
 * A card for each list that is not empty.
 * @param {Access} access
 * @param {(sandbox: SandboxRef) => Child} name Names a row's sandbox, where the rows may be of several.
 */
export function accessCards({ requests, grants }, name = () => null) {
  const faultsFirst = grants.toSorted((a, b) => Number(!a.fault) - Number(!b.fault));
  return [
    card("requests", "Waiting requests", requests, (request) => requestRow(request, name(request.sandbox))),
    card("grants", "Grants", faultsFirst, (grant) => grantRow(grant, name(grant.sandbox))),
  ];
}
