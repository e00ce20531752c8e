# Paddock's alerts. `instance` must name the node, and stay the same when the agent restarts.
groups:
  # increase() misses a series' first value, and so a violation before a policy's first scrape. These rules compare
  # each count with the one of five minutes ago instead. Each needs those before it, so they share a group.
  - name: paddock-violations
    rules:
      # The counts above zero, which are few. They are kept for a while after their series ends, because it may be
      # scraped only once.
      - record: paddock:violations:latest
        expr: |
          max by (job, instance, policy, control, action, reason, severity) (
            last_over_time(paddock_violations_total{severity!="noise"}[5m]) > 0
          )
      # The counts five minutes ago. Counters survive a restart, so if the daemon was not scraped then, the last
      # earlier value is used.
      - record: paddock:violations:earlier
        expr: |
          max by (job, instance, policy, control, action, reason, severity) (
            paddock_violations_total{severity!="noise"} offset 5m > 0
          )
          or (
            last_over_time(paddock:violations:latest[6h] offset 5m)
            unless on (job, instance) paddock_build_info offset 5m
          )
      # The new violations. After a reboot or another reset the whole count is new, even if it equals the old one.
      # Otherwise it is the increase, or the whole count if the earlier one is missing or higher.
      - record: paddock:violations:new5m
        expr: |
          max by (job, instance, policy, control, action, reason, severity) (
            paddock_violations_total{severity!="noise"} > 0
            and (
              resets(paddock_violations_total[5m]) > 0
              or (
                paddock_violations_total and on (job, instance)
                max by (job, instance) (paddock_boot_time_seconds)
                  - max by (job, instance) (last_over_time(paddock_boot_time_seconds[6h] offset 5m)) > 60
              )
            )
          )
          or paddock:violations:latest - paddock:violations:earlier > 0
          or (paddock:violations:latest unless paddock:violations:latest == paddock:violations:earlier)

      - alert: PaddockMetadataProbe
        expr: paddock:violations:new5m{reason="metadata"}
        labels: { severity: critical }
        annotations:
          summary: A sandbox tried to reach a cloud metadata address ({{ if eq $labels.action "audited" }}only observed, NOT stopped{{ else }}stopped{{ end }})
          description: "{{ $value }} in 5 minutes under policy {{ $labels.policy }} on {{ $labels.instance }} ({{ $labels.control }}, {{ $labels.reason }})."
          runbook: dashboards/runbooks.md#paddockmetadataprobe
      - alert: PaddockSecretRead
        expr: paddock:violations:new5m{reason="secret"}
        labels: { severity: critical }
        annotations:
          summary: A sandbox tried to open a secret file ({{ if eq $labels.action "audited" }}only observed, NOT stopped{{ else }}stopped{{ end }})
          description: "{{ $value }} in 5 minutes under policy {{ $labels.policy }} on {{ $labels.instance }} ({{ $labels.control }}, {{ $labels.reason }})."
          runbook: dashboards/runbooks.md#paddocksecretread
      - alert: PaddockEscapeAttempt
        expr: paddock:violations:new5m{severity="critical", reason!~"metadata|secret"}
        labels: { severity: critical }
        annotations:
          summary: A sandbox tried to use ptrace, bpf, a mount or another means of escape ({{ if eq $labels.action "audited" }}only observed, NOT stopped{{ else }}stopped{{ end }})
          description: "{{ $value }} in 5 minutes under policy {{ $labels.policy }} on {{ $labels.instance }} ({{ $labels.control }}, {{ $labels.reason }})."
          runbook: dashboards/runbooks.md#paddockescapeattempt
      - alert: PaddockPrivateNetworkProbe
        expr: paddock:violations:new5m{reason="private"}
        labels: { severity: warning }
        annotations:
          summary: A sandbox tried to reach a private address ({{ if eq $labels.action "audited" }}only observed, NOT stopped{{ else }}stopped{{ end }})
          description: "{{ $value }} in 5 minutes under policy {{ $labels.policy }} on {{ $labels.instance }} ({{ $labels.control }}, {{ $labels.reason }})."
          runbook: dashboards/runbooks.md#paddockprivatenetworkprobe
      - alert: PaddockWriteBurst
        expr: sum by (job, instance, policy, action) (paddock:violations:new5m{reason=~"read_only|outside_roots"}) >= 50
        labels: { severity: warning }
        annotations:
          summary: A sandbox attempted a burst of writes that its policy forbids ({{ if eq $labels.action "audited" }}only observed, NOT stopped{{ else }}stopped{{ end }})
          description: "{{ $value }} in 5 minutes under policy {{ $labels.policy }} on {{ $labels.instance }}."
          runbook: dashboards/runbooks.md#paddockwriteburst
      - alert: PaddockForkStorm
        expr: paddock:violations:new5m{control="fork"}
        labels: { severity: warning }
        annotations:
          summary: A sandbox reached its limit of processes or forks ({{ if eq $labels.action "audited" }}only observed, NOT stopped{{ else }}stopped{{ end }})
          description: "{{ $value }} in 5 minutes under policy {{ $labels.policy }} on {{ $labels.instance }} ({{ $labels.control }}, {{ $labels.reason }})."
          runbook: dashboards/runbooks.md#paddockforkstorm
      - alert: PaddockForbiddenExec
        expr: paddock:violations:new5m{control="exec"}
        labels: { severity: warning }
        annotations:
          summary: A sandbox tried to run a program that its policy forbids ({{ if eq $labels.action "audited" }}only observed, NOT stopped{{ else }}stopped{{ end }})
          description: "{{ $value }} in 5 minutes under policy {{ $labels.policy }} on {{ $labels.instance }} ({{ $labels.control }}, {{ $labels.reason }})."
          runbook: dashboards/runbooks.md#paddockforbiddenexec
      - alert: PaddockPolicyViolation
        expr: paddock:violations:new5m{severity="warning", reason!="private", control!~"fork|exec"}
        labels: { severity: info }
        annotations:
          summary: A sandbox violated its policy ({{ if eq $labels.action "audited" }}only observed, NOT stopped{{ else }}stopped{{ end }})
          description: "{{ $value }} in 5 minutes under policy {{ $labels.policy }} on {{ $labels.instance }} ({{ $labels.control }}, {{ $labels.reason }})."
          runbook: dashboards/runbooks.md#paddockpolicyviolation

  - name: paddock-health
    rules:
      - alert: PaddockEnforcementLost
        expr: paddock_control_up == 0 unless on (instance) paddock_cannot_enforce
        labels: { severity: critical }
        annotations:
          summary: A control failed its self-test
          description: "The control {{ $labels.control }} on {{ $labels.instance }} may let anything through."
          runbook: dashboards/runbooks.md#paddockenforcementlost
      - alert: PaddockCannotEnforce
        expr: paddock_cannot_enforce == 1
        labels: { severity: critical }
        annotations:
          summary: The node cannot enforce, so it cannot confine any pod
          description: "On {{ $labels.instance }}, {{ $labels.cause }}"
          runbook: dashboards/runbooks.md#paddockcannotenforce
      - alert: PaddockAgentNotReady
        expr: paddock_ready == 0 unless on (instance) paddock_control_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Some policies or sandboxes are missing from the BPF maps
          description: "A new sandbox on {{ $labels.instance }} might not be confined. `paddock status` names the cause."
          runbook: dashboards/runbooks.md#paddockagentnotready
      - alert: PaddockAgentDown
        expr: up{job=~".*paddock.*"} == 0 or absent(up{job=~".*paddock.*"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The agent is not responding
          description: "{{ with $labels.instance }}{{ . }} cannot be scraped{{ else }}No job with paddock in its name has a target{{ end }}."
          runbook: dashboards/runbooks.md#paddockagentdown
      - alert: PaddockSandboxNotCovered
        expr: paddock_sandboxes_not_covered > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: A sandbox that a policy matches is not covered by any control
          description: "{{ $value }} under policy {{ $labels.policy }} on {{ $labels.instance }}."
          runbook: dashboards/runbooks.md#paddocksandboxnotcovered
      # The second half of this rule, and of similar ones, catches a counter that is above zero at its first scrape or
      # rose during an outage.
      - alert: PaddockHookRepaired
        expr: |
          increase(paddock_hooks_repaired_total[5m]) > 0
          or (paddock_hooks_repaired_total > 0
            unless paddock_hooks_repaired_total == last_over_time(paddock_hooks_repaired_total[6h] offset 5m))
        labels: { severity: critical }
        annotations:
          summary: A hook was not working until the agent reattached it
          description: "Something on {{ $labels.instance }} detached it, or it stopped working."
          runbook: dashboards/runbooks.md#paddockhookrepaired
      - alert: PaddockChecksSkipped
        expr: |
          increase(paddock_skipped_runs_total[5m]) > 0
          or (paddock_skipped_runs_total > 0
            unless paddock_skipped_runs_total == last_over_time(paddock_skipped_runs_total[6h] offset 5m))
        labels: { severity: critical }
        annotations:
          summary: The kernel skipped some checks, and allowed those operations
          description: "The kernel on {{ $labels.instance }} may have been switched to full or lazy preemption."
          runbook: dashboards/runbooks.md#paddockchecksskipped
      - alert: PaddockAccessRequested
        expr: paddock_access_requests > 0
        labels: { severity: warning }
        annotations:
          summary: A sandbox has asked for a grant, and waits for an answer
          description: "{{ $value }} waiting under policy {{ $labels.policy }}. `paddock requests` on {{ $labels.instance }} lists them."
          runbook: dashboards/runbooks.md#paddockaccessrequested
      - alert: PaddockResponseTaken
        expr: |
          increase(paddock_responses_total{response!="release"}[5m]) > 0
          or (paddock_responses_total{response!="release"} > 0
            unless paddock_responses_total{response!="release"} == last_over_time(paddock_responses_total{response!="release"}[6h] offset 5m))
        labels: { severity: warning }
        annotations:
          summary: A sandbox was frozen, isolated or killed
          description: "{{ $labels.response }} under policy {{ $labels.policy }} on {{ $labels.instance }}, by a rule or an operator."
          runbook: dashboards/runbooks.md#paddockresponsetaken
      - alert: PaddockUnguardedStart
        expr: |
          increase(paddock_unguarded_starts_total[5m]) > 0
          or (paddock_unguarded_starts_total > 0
            unless paddock_unguarded_starts_total == last_over_time(paddock_unguarded_starts_total[6h] offset 5m))
        labels: { severity: warning }
        annotations:
          summary: A sandbox ran before it was confined
          description: "It is under policy {{ $labels.policy }} on {{ $labels.instance }}, and keeps what it had open."
          runbook: dashboards/runbooks.md#paddockunguardedstart
      - alert: PaddockPolicyRejected
        expr: paddock_policy_rejected == 1
        labels: { severity: warning }
        annotations:
          summary: A policy was rejected, so the last good policies stay in force
          description: "`paddock status` on {{ $labels.instance }} gives the file and the line."
          runbook: dashboards/runbooks.md#paddockpolicyrejected
      # A slow reader of `events --follow` removes nothing from the journal.
      - alert: PaddockEventsLost
        expr: |
          increase(paddock_events_lost_total{stage!="subscriber"}[5m]) > 0
          or (paddock_events_lost_total{stage!="subscriber"} > 0
            unless paddock_events_lost_total{stage!="subscriber"} == last_over_time(paddock_events_lost_total{stage!="subscriber"}[6h] offset 5m))
        labels: { severity: warning }
        annotations:
          summary: Some events were lost
          description: "They were dropped at the stage {{ $labels.stage }} on {{ $labels.instance }}. The counters are still exact."
          runbook: dashboards/runbooks.md#paddockeventslost
      - alert: PaddockJournalFault
        expr: paddock_journal_up == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: The journal has a fault
          description: "`paddock status` on {{ $labels.instance }} describes it."
          runbook: dashboards/runbooks.md#paddockjournalfault
      - alert: PaddockAgentFault
        expr: paddock_fault > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: The agent cannot use a port, its state directory or a secret
          description: "The component {{ $labels.part }} is failing on {{ $labels.instance }}. Enforcement continues."
          runbook: dashboards/runbooks.md#paddockagentfault
      - alert: PaddockOtlpFailing
        expr: paddock_otlp_up == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Events are not reaching the OTLP collector
          description: "`paddock status` on {{ $labels.instance }} says why."
          runbook: dashboards/runbooks.md#paddockotlpfailing
      - alert: PaddockEngineFailing
        expr: paddock_container_engines{state="failing"} > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: A container engine is not responding, so its new containers are not matched
          description: "`paddock status` on {{ $labels.instance }} says which."
          runbook: dashboards/runbooks.md#paddockenginefailing
      - alert: PaddockKubernetesFailing
        expr: paddock_kubernetes_up == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The agent has lost its connection to the API server or NRI, so new pods may start unconfined
          description: "The source is {{ $labels.source }}; `paddock status` on {{ $labels.instance }} says why."
          runbook: dashboards/runbooks.md#paddockkubernetesfailing
      - alert: PaddockSandboxesOverLimit
        expr: paddock_sandboxes_over_limit > 0
        labels: { severity: warning }
        annotations:
          summary: The node has too many sandboxes, and the extra ones cannot fork
          description: "{{ $labels.instance }} has {{ $value }} too many."
          runbook: dashboards/runbooks.md#paddocksandboxesoverlimit
