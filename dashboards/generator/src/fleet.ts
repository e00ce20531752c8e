import { dashboard, multiSelect, NODES } from "./dashboard.js";
import { graph, OBSERVED, stat, STOPPED, table } from "./panels.js";

const node = 'instance=~"$instance"';
const own = `${node}, policy=~"$policy"`;
const serious = `${own}, severity!="noise"`;
const violations = (action: string): string => `paddock_violations_total{${serious}, action="${action}"}`;
const total = (action: string): string => `round(sum(increase(${violations(action)}[$__range])))`;
const byControl = (action: string): string => `sum by (control) (rate(${violations(action)}[$__rate_interval]))`;

export const fleet = dashboard(
  "fleet",
  "Whether every control is working, and what the sandboxes on all nodes attempt.",
  [multiSelect("instance", "Node", NODES), multiSelect("policy", "Policy", `label_values(paddock_sandboxes{${node}}, policy)`)],
  [
    [
      stat("Agents down", "Nodes that Prometheus cannot scrape. Their numbers are missing from this dashboard.",
        `sum(1 - up{job=~".*paddock.*", ${node}})`, "red"),
      stat("Controls failing", "Controls that failed their last self-test, over all nodes.",
        `sum(1 - paddock_control_up{${node}})`, "red"),
      stat("Not covered", "Sandboxes that a policy matches but no control covers.", `sum(paddock_sandboxes_not_covered{${own}})`, "red"),
      stat("Sandboxes", "Sandboxes that a policy governs now.", `sum(paddock_sandboxes{${own}})`),
      stat("Stopped", "Violations that were refused in this time range, without noise and those before a policy's first scrape.",
        total("denied"), STOPPED),
      stat("Only observed", "Violations that audit mode let through in this time range. It has no data if nothing is audited.",
        total("audited"), OBSERVED),
      stat("Grants in force", "Grants that widen a sandbox's policy now. `paddock grants` on a node lists them.",
        `sum(paddock_grants{${own}})`, "purple"),
      stat("Requests waiting", "Requests for a grant that wait for an operator. `paddock requests` on a node lists them.",
        `sum(paddock_access_requests{${own}})`, "yellow"),
    ],
    [
      graph("Stopped, by control", "Violations that were refused, without noise.", "cps", { "{{control}}": byControl("denied") }),
      graph("Only observed, by control", "Violations that audit mode let through, without noise.", "cps",
        { "{{control}}": byControl("audited") }),
    ],
    [
      table("Firing alerts", "Paddock's rules that fire now. It is empty if none does, or if they are not loaded.",
        `count by (alertname, severity, instance, policy, action) (ALERTS{alertname=~"Paddock.*", alertstate="firing", ${node}})`),
      table("Top sandboxes", "The most violations in a sandbox's lifetime, among those scraped in this time range. An id opens its dashboard.",
        `topk(20, sum by (instance, policy, name, sandbox, action) (max_over_time(paddock_sandbox_violations_total{${serious}}[$__range])))`,
        "violations"),
    ],
    [
      table("Violations by kind", "All that each policy has counted since it was loaded, noise included.",
        `sum by (policy, control, reason, severity, action) (paddock_violations_total{${own}}) > 0`, "violations"),
      table("Findings", "What `paddock inspect` finds in how the live sandboxes were set up.",
        `sum by (policy, check, severity) (paddock_findings{${own}}) > 0`, "sandboxes"),
    ],
    [
      graph("Sandboxes", "By policy and mode, and those that are frozen or isolated.", "short", {
        "{{policy}} ({{mode}})": `sum by (policy, mode) (paddock_sandboxes{${own}})`,
        "{{restraint}}": `sum by (restraint) (paddock_sandboxes_restrained{${own}})`,
      }),
      graph("Grants and requests", "Grants in force, and requests that wait for an operator, by policy.", "short", {
        "{{policy}}: grants": `sum by (policy) (paddock_grants{${own}})`,
        "{{policy}}: requests": `sum by (policy) (paddock_access_requests{${own}})`,
      }),
      graph("Forks", "New processes. Threads do not count.", "cps",
        { "{{policy}}": `sum by (policy) (rate(paddock_forks_total{${own}}[$__rate_interval]))` }),
      graph("Proxy", "Requests and tunnels. It has no data unless a policy needs the proxy.", "reqps",
        { "{{action}}": `sum by (action) (rate(paddock_proxy_requests_total{${own}}[$__rate_interval]))` }),
    ],
  ],
);
