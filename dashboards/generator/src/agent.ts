import { dashboard, multiSelect, NODES } from "./dashboard.js";
import { graph, stat, table, timeline } from "./panels.js";

const node = 'instance=~"$instance"';
const job = `job=~".*paddock.*", ${node}`;
const of = (metric: string): string => `paddock_${metric}{${node}}`;
const rate = (metric: string): string => `rate(${of(metric)}[$__rate_interval])`;

export const agent = dashboard(
  "agent",
  "Whether the agents enforce, record and deliver.",
  [multiSelect("instance", "Node", NODES)],
  [
    [
      stat("Agents down", "Nodes that Prometheus cannot scrape. The kernel goes on enforcing there.", `sum(1 - up{${job}})`, "red"),
      stat("Hooks repaired", "Hooks that were not working until the agent reattached them, in this time range.",
        `ceil(sum(increase(${of("hooks_repaired_total")}[$__range])))`, "red"),
      stat("Policies rejected", "Nodes that have rejected a policy and keep the last good ones in force.", `sum(${of("policy_rejected")})`, "red"),
      stat("Policies shadowed", "Policies whose cgroups another policy governs.", `sum(${of("policy_shadowed")})`, "yellow"),
      stat("Started unconfined", "Live sandboxes that ran before they were confined.", `sum(${of("sandboxes_not_gated")})`, "yellow"),
      stat("Over the limit", "Sandboxes beyond a node's limit, which cannot fork.", `sum(${of("sandboxes_over_limit")})`, "red"),
    ],
    [
      timeline("Controls",
        "A control passes the self-test while its hooks refuse a real probe on every selected node. `exec` shows only once a policy needs it.",
        ["FAILED", "passed"], { "{{control}}": `min by (control) (${of("control_up")})` }),
      timeline("Sinks", "The worst state among the selected nodes. OTLP and alerts show only where they are configured.", ["FAILING", "working"], {
        scrapes: `min(up{${job}})`,
        journal: `min(${of("journal_up")})`,
        OTLP: `min(${of("otlp_up")})`,
        alerts: `min(${of("alerts_up")})`,
      }),
    ],
    [
      graph("Events lost", "Dropped events, by the stage that dropped them. The counters stay exact.", "cps", {
        "{{stage}}": `sum by (stage) (${rate("events_lost_total")})`,
        "allowed operations": `sum(${rate("activity_lost_total")})`,
      }),
      graph("Journal size", "Disk space used, on the ten nodes with the largest journals.", "bytes", { "{{instance}}": `topk(10, ${of("journal_bytes")})` }),
      graph("OTLP backlog", "Events that wait for the collector, on the ten nodes with the most.", "short",
        { "{{instance}}": `topk(10, ${of("otlp_backlog_events")})` }),
    ],
    [
      graph("Container engines", "Sockets of Docker and Podman. New containers are matched only through a connected one.", "short",
        { "{{state}}": `sum by (state) (${of("container_engines")})` }),
      graph("Time to answer a scrape", "The agent's main loop answers, so this rises when that is busy.", "s",
        { "{{instance}}": `topk(10, scrape_duration_seconds{${job}})` }),
      table("Versions", "The builds that run, their back ends, and how they count forks.",
        `count by (version, backend, fork_counter) (${of("build_info")} * on (instance) group_left (backend) ${of("backend_info")})`, "nodes"),
    ],
  ],
);
