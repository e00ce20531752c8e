# Samples are a minute apart. Each check lists every alert that fires, so it also shows that no other does.
rule_files: [rules.yml]
tests:
  - name: each unhealthy state fires once it has lasted, and ends with it
    interval: 1m
    input_series:
      - { series: 'up{job="paddock"}', values: &down 1x9 0x10 1x9 }
      - { series: 'up{job="other"}', values: 0x30 }
      - { series: 'paddock_control_up{control="file"}', values: *down }
      - { series: 'paddock_control_up{control="bpf"}', values: 1x30 }
      - { series: paddock_journal_up, values: *down }
      - { series: paddock_otlp_up, values: *down }
      - { series: paddock_kubernetes_up, values: *down }
      - { series: paddock_policy_rejected, values: &raised 0x9 1x10 0x9 }
      - { series: paddock_sandboxes_not_covered, values: *raised }
      - { series: paddock_sandboxes_over_limit, values: *raised }
      - { series: 'paddock_container_engines{state="failing"}', values: *raised }
      - { series: 'paddock_container_engines{state="missing"}', values: 2x30 }
    promql_expr_test:
      - { eval_time: 9m, expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: [] }
      - eval_time: 10m
        expr: *firing
        exp_samples:
          - &lost { labels: '{alertname="PaddockEnforcementLost"}', value: 1 }
          - &rejected { labels: '{alertname="PaddockPolicyRejected"}', value: 1 }
          - &over { labels: '{alertname="PaddockSandboxesOverLimit"}', value: 1 }
      - eval_time: 20m
        expr: *firing
        exp_samples:
          - *lost
          - *rejected
          - *over
          - &agent { labels: '{alertname="PaddockAgentDown"}', value: 1 }
          - { labels: '{alertname="PaddockSandboxNotCovered"}', value: 1 }
          - { labels: '{alertname="PaddockJournalFault"}', value: 1 }
          - { labels: '{alertname="PaddockOtlpFailing"}', value: 1 }
          - { labels: '{alertname="PaddockEngineFailing"}', value: 1 }
          - { labels: '{alertname="PaddockKubernetesFailing"}', value: 1 }
      - { eval_time: 21m, expr: *firing, exp_samples: [] }

  - name: a request fires at once and until it is answered, and a grant never fires
    interval: 1m
    input_series:
      - { series: 'up{job="paddock"}', values: 1x9 }
      - { series: 'paddock_access_requests{instance="n", policy="p"}', values: 0 2 1 0x6 }
      - { series: 'paddock_access_requests{instance="n", policy="quiet"}', values: 0x9 }
      - { series: 'paddock_grants{instance="n", policy="p"}', values: 0 0 1 2x6 }
    promql_expr_test:
      - { eval_time: 0m, expr: *firing, exp_samples: [] }
      - { eval_time: 2m, expr: *firing, exp_samples: [{ labels: '{alertname="PaddockAccessRequested"}', value: 1 }] }
      - { eval_time: 3m, expr: *firing, exp_samples: [] }
    alert_rule_test:
      - eval_time: 1m
        alertname: PaddockAccessRequested
        exp_alerts:
          - exp_labels: { instance: "n", policy: p, severity: warning }
            exp_annotations:
              summary: A sandbox has asked for a grant, and waits for an answer
              description: 2 waiting under policy p. `paddock requests` on n lists them.
              runbook: dashboards/runbooks.md#paddockaccessrequested

  - name: a restart is no outage, and a job without targets is
    interval: 1m
    input_series:
      - { series: 'up{job="monitoring/paddock"}', values: 1 0 0 1x6 stale }
    promql_expr_test:
      - { eval_time: 11m, expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', exp_samples: [] }
      - { eval_time: 12m, expr: *firing, exp_samples: [*agent] }

  - name: a counter fires when it rises or starts above zero, and not when it is back after a restart
    interval: 1m
    input_series:
      - { series: 'up{job="paddock"}', values: 1x40 }
      - { series: 'paddock_events_lost_total{stage="ring"}', values: &rises 0x9 1x9 stale _x9 1x9 }
      - { series: 'paddock_events_lost_total{stage="restart"}', values: &starts _x10 1x30 }
      - { series: 'paddock_events_lost_total{stage="subscriber"}', values: 0+5x40 }
      - { series: 'paddock_hooks_repaired_total{instance="a"}', values: *rises }
      - { series: 'paddock_hooks_repaired_total{instance="b"}', values: *starts }
      - { series: 'paddock_skipped_runs_total{instance="a"}', values: *rises }
      - { series: 'paddock_skipped_runs_total{instance="b"}', values: *starts }
      - { series: 'paddock_unguarded_starts_total{policy="a"}', values: *rises }
      - { series: 'paddock_unguarded_starts_total{policy="b"}', values: *starts }
      - { series: 'paddock_responses_total{response="freeze"}', values: *rises }
      - { series: 'paddock_responses_total{response="kill"}', values: *starts }
      - { series: 'paddock_responses_total{response="release"}', values: 0+1x40 }
    promql_expr_test:
      - { eval_time: 9m, expr: *firing, exp_samples: [] }
      - eval_time: 10m
        expr: *firing
        exp_samples:
          - { labels: '{alertname="PaddockEventsLost"}', value: 2 }
          - { labels: '{alertname="PaddockHookRepaired"}', value: 2 }
          - { labels: '{alertname="PaddockChecksSkipped"}', value: 2 }
          - { labels: '{alertname="PaddockUnguardedStart"}', value: 2 }
          - { labels: '{alertname="PaddockResponseTaken"}', value: 2 }
      - { eval_time: 39m, expr: 'count_over_time(ALERTS[24m])', exp_samples: [] }

  - name: a counter fires when it rose while the agent was down
    interval: 1m
    input_series:
      - { series: 'up{job="paddock"}', values: 1x40 }
      - { series: 'paddock_events_lost_total{stage="ring"}', values: 0x9 stale _x9 5x15 }
    promql_expr_test:
      - { eval_time: 21m, expr: *firing, exp_samples: [{ labels: '{alertname="PaddockEventsLost"}', value: 1 }] }
      - { eval_time: 30m, expr: *firing, exp_samples: [] }

  - name: an agent that is not ready fires unless a control that is down says why, and so does a fault
    interval: 1m
    input_series:
      - { series: 'up{job="paddock"}', values: 1x30 }
      - { series: 'paddock_ready{instance="a"}', values: 1x4 0x14 1x9 }
      - { series: 'paddock_control_up{instance="a"}', values: 1x14 0x4 1x9 }
      - { series: 'paddock_fault{part="proxy"}', values: 0x4 1x4 0x19 }
    promql_expr_test:
      - { eval_time: 5m, expr: *firing, exp_samples: [] }
      - eval_time: 8m
        expr: *firing
        exp_samples:
          - { labels: '{alertname="PaddockAgentNotReady"}', value: 1 }
          - { labels: '{alertname="PaddockAgentFault"}', value: 1 }
      - { eval_time: 16m, expr: *firing, exp_samples: [*lost] }
      - { eval_time: 21m, expr: *firing, exp_samples: [] }

  - name: a node that cannot enforce fires one alert, and hides no other node's
    interval: 1m
    input_series:
      - { series: 'up{job="paddock"}', values: 1x9 }
      - { series: 'paddock_cannot_enforce{instance="a", cause="no BTF"}', values: 1x9 }
      - { series: 'paddock_ready{instance="a"}', values: 0x9 }
      - { series: 'paddock_control_up{instance="a"}', values: 0x9 }
      - { series: 'paddock_control_up{instance="b"}', values: 0x9 }
    promql_expr_test:
      - { eval_time: 5m, expr: *firing, exp_samples: [*lost, { labels: '{alertname="PaddockCannotEnforce"}', value: 1 }] }
