// One violation: what became of it, why, who did it, and what would allow it.

import { h } from "./dom.js";
import { sandboxHref } from "./link.js";
import { counted, dateAndTime, facts, nameOf, notice, outcome, processLine, swatch, tag } from "./parts.js";

/**
 * @param {string} handle
 * @param {EventDetails} details
 */
export function eventView(handle, { event, ancestry, fault }) {
  const { action, process, remedy, sandbox, tool_call: call } = event;
  const meaning =
    action === "denied"
      ? "Paddock refused this. It did not happen."
      : "Paddock did not stop this, as the policy only audits. It may have succeeded.";
  const [, advice, line] = /^(add) (\w+: \{.*\})$/.exec(remedy ?? "") ?? [];
  return [
    h("h2.title", {}, event.operation, " ", h("code", {}, event.target)),
    h(`p.meaning.${action}`, {}, outcome(action), meaning),
    fault && notice("warn", "The journal may lack some of this.", fault),
    facts([
      ["Sandbox", h("a", { href: sandboxHref(handle) }, nameOf(sandbox))],
      ["Container", sandbox.pod && sandbox.container?.name],
      ["Time", [dateAndTime(event.time), event.count > 1 && `, the last of ${counted(event.count, "time")}`]],
      ["Control", [swatch(event.control), `${event.control} · ${event.reason.replace("_", " ")}`]],
      ["Severity", tag(event.severity, event.severity === "critical" ? "bad" : "plain")],
      ["Host", event.host && h("code", {}, event.host)],
      ["Process", process && [h("code", {}, process.comm), ` pid ${process.pid}, uid ${process.uid}`]],
      ["Tool call", call && [h("code", {}, call.command), ` ${call.tool} ${call.id}, as the sandbox claims`]],
    ]),
    h("h3", {}, `The rule, in policy ${sandbox.policy}`),
    h("code.block.rule", {}, event.rule),
    h("h3", {}, advice ? "To allow it, add to the policy" : "To allow it"),
    remedy ? h("code.block.remedy", {}, line ?? remedy) : h("p.none", {}, "No policy line allows it."),
    h("h3", {}, "Ancestry"),
    ancestry.length > 0
      ? h("ol.ancestry.sheet", {}, ancestry.map(processLine))
      : h("p.none", {}, process ? "The journal does not hold its ancestors." : "No process is known for it."),
  ];
}
