// The parts of /api/v1/ that the page reads.

type Child = Node | string | number | false | null | undefined | Child[];
type Attributes = Record<string, string | number | boolean | null | undefined>;
type Action = "denied" | "audited" | "allowed" | "noted";

interface SandboxRef {
  id: string;
  name: string;
  policy: string;
  container?: { id: string; engine: string; name: string; image: string; labels: Record<string, string> };
  pod?: { uid: string; namespace: string; name: string; owner: string; labels: Record<string, string> };
  labels?: Record<string, string>;
}

interface EventSummary {
  seq: number;
  time: string;
  control: string;
  operation: string;
  action: Action;
  severity: string;
  target: string;
  count: number;
}

interface Violation extends EventSummary {
  sandbox: SandboxRef;
  reason: string;
  host?: string;
  rule: string;
  remedy: string | null;
  tool_call?: { id: string; tool: string; command: string };
  process: { pid: number; uid: number; comm: string } | null;
}

interface FeedItem { number: number; handle: string; event: Violation }
interface FeedPage { started: string; last: number; missed: number; matched: number; items: FeedItem[] }

interface Split { denied: number; audited: number }
interface RankedItem extends Split { key: string; about: string }
interface Step { denied: number[]; audited: number[]; noise: number; forks: number }
interface Chart { from: number; step_seconds: number; controls: string[]; steps: (Step | null)[] }

type Scope = { allow: string } | { read: string } | { write: string };

interface GrantStatus {
  id: string;
  sandbox: SandboxRef;
  scope: Scope;
  until: string;
  by: string;
  note: string | null;
  fault: string | null;
}

interface AccessRequest { id: string; sandbox: SandboxRef; scope: Scope; seconds: number; reason: string; time: string }
interface Access { grants: GrantStatus[]; requests: AccessRequest[] }

interface Status extends Access {
  version: string;
  node: string;
  ready: boolean;
  proven_at: string;
  controls: { control: string; up: boolean; unproven_hooks: string[] }[];
  policies: {
    name: string;
    matches: { cgroup: string }[];
    container_matches: { container: string }[];
    pod_matches: { pod: string }[];
    shadowed: { cgroup: string; by: string }[];
  }[];
  policy_rejected: string | null;
  events_lost: Record<string, number>;
  engines: { socket: string; state: string; detail: string }[];
  kubernetes?: { sources: Record<string, string | null> };
  not_covered: (SandboxRef & { cause: string })[];
  gaps: (SandboxRef & { seconds: number })[];
  journal: { fault: string | null } | null;
}

interface Overview {
  started: string;
  taken: string;
  complaint: string | null;
  status: Status;
  sandboxes: { all: number; audited: number; frozen: number; isolated: number; processes: number };
  chart: Chart;
  top_sandboxes: RankedItem[];
  top_targets: RankedItem[];
}

interface SandboxStatus extends SandboxRef {
  modes: Record<string, "enforce" | "audit">;
  gated: boolean;
  unguarded_seconds: number;
  controls: Record<string, string>;
  kernel: string | null;
  caveat: string | null;
  findings: Record<string, string> | null;
  restraints: string[];
  processes: number;
  forks: number;
}

interface SandboxRow extends Split { handle: string; status: SandboxStatus }
interface SandboxPage { taken: string; matched: number; offset: number; limit: number; rows: SandboxRow[] }

interface Totals { stopped: number; observed: number; allowed: number }
interface Process { pid: number; uid: number; name: string; command: string | null; exit: string | null; acts: Totals }
interface TimelineRow extends EventSummary { comm: string | null; detail: string | null }

interface SandboxHistory {
  sandbox: SandboxRef;
  first: string;
  last: string;
  ended: string | null;
  unread: number;
  gaps: number;
  unrecorded: string[];
  totals: Totals;
  slices: Totals[];
  timeline: TimelineRow[];
  timeline_left_out: number;
  processes: [depth: number, Process][];
  processes_seen: number;
  policy: { name: string; since: string; keys: [string, string[]][] } | null;
}

interface SandboxDetails extends Access { live: SandboxRow | null; history: SandboxHistory | null; fault: string | null }
interface EventDetails { event: Violation; ancestry: Process[]; fault: string | null }
interface Inspection {
  findings: { check: string; severity: string; detail: string; remedy: string }[];
  unchecked: string[];
}
