import { board, many, NODES } from "./board.js";
import { graph, stat, table, timeline } from "./panels.js";

const node = 'instance=~"$instance"';
const job = `job=~".*paddock.*", ${node}`;
const of = (metric: string): string => `paddock_${metric}{${node}}`;
const rate = (metric: string): string => `rate(${of(metric)}[$__rate_interval])`;

export const agent = board(
  "agent",
  "Whether the agents enforce, record and deliver.",
  [many("instance", "Node", NODES)],
  [
    [
      stat("Agents down", "Nodes that Prometheus cannot scrape. The kernel goes on enforcing there.", `sum(1 - up{${job}})`, "red"),
      stat("Hooks repaired", "Hooks that were off until the agent put them back, in this time range.",
        `ceil(sum(increase(${of("hooks_repaired_total")}[$__range])))`, "red"),
      stat("Policies rejected", "Nodes whose policy files are wrong.", `sum(${of("policy_rejected")})`, "red"),
      stat("Policies shadowed", "Policies whose cgroups another policy governs.", `sum(${of("policy_shadowed")})`, "yellow"),
      stat("Not gated", "Live sandboxes that ran before they were confined.", `sum(${of("sandboxes_not_gated")})`, "yellow"),
      stat("Over the limit", "Sandboxes past a node's limit, which cannot fork.", `sum(${of("sandboxes_over_limit")})`, "red"),
    ],
    [
      timeline("Controls", "A control is proven while its hooks refuse a real probe on every chosen node.", ["UNPROVEN", "proven"],
        { "{{control}}": `min by (control) (${of("control_up")})` }),
      timeline("Outlets", "The worst of the chosen nodes. OTLP and alerts show only where they are configured.", ["FAILING", "working"], {
        scrapes: `min(up{${job}})`,
        journal: `min(${of("journal_up")})`,
        OTLP: `min(${of("otlp_up")})`,
        alerts: `min(${of("alerts_up")})`,
      }),
    ],
    [
      graph("Events lost", "What is missing from the record, by the stage that dropped it. The counters stay exact.", "cps", {
        "{{stage}}": `sum by (stage) (${rate("events_lost_total")})`,
        "allowed acts": `sum(${rate("activity_lost_total")})`,
      }),
      graph("Journal size", "Its room on disk, on the ten fullest nodes.", "bytes", { "{{instance}}": `topk(10, ${of("journal_bytes")})` }),
      graph("OTLP backlog", "Events that wait for the collector, on the ten nodes with the most.", "short",
        { "{{instance}}": `topk(10, ${of("otlp_backlog_events")})` }),
    ],
    [
      graph("Container engines", "Sockets of Docker and Podman. New containers are matched only through a connected one.", "short",
        { "{{state}}": `sum by (state) (${of("container_engines")})` }),
      graph("Time to answer a scrape", "The agent's main loop answers, so this rises when that is busy.", "s",
        { "{{instance}}": `topk(10, scrape_duration_seconds{${job}})` }),
      table("Versions", "The builds that run, and how they count forks.",
        `count by (version, fork_counter) (${of("build_info")})`, "nodes"),
    ],
  ],
);
