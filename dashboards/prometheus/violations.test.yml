# promtool test rules dashboards/prometheus/*.test.yml
# Samples are a minute apart. Each check lists every alert that fires, so it also shows that no other does.
rule_files: [rules.yml]
tests:
  - name: one violation of each kind fires its own alert, for five minutes
    interval: 1m
    input_series:
      - &up { series: 'up{job="paddock"}', values: 1x60 }
      - { series: 'paddock_violations_total{control="network", reason="metadata", severity="critical"}', values: &once 0x9 1x20 }
      - { series: 'paddock_violations_total{control="network", reason="private", severity="warning"}', values: *once }
      - { series: 'paddock_violations_total{control="network", reason="unlisted", severity="warning"}', values: *once }
      - { series: 'paddock_violations_total{control="file", reason="secret", severity="critical"}', values: *once }
      - { series: 'paddock_violations_total{control="file", reason="read_only", severity="warning"}', values: *once }
      - { series: 'paddock_violations_total{control="ptrace", reason="other", severity="critical"}', values: *once }
      - { series: 'paddock_violations_total{control="bpf", reason="other", severity="critical"}', values: *once }
      - { series: 'paddock_violations_total{control="mount", reason="other", severity="critical"}', values: *once }
      - { series: 'paddock_violations_total{control="socket", reason="other", severity="critical"}', values: *once }
      - { series: 'paddock_violations_total{control="escape", reason="other", severity="critical"}', values: *once }
      - { series: 'paddock_violations_total{control="escape", reason="other", severity="warning"}', values: *once }
      - { series: 'paddock_violations_total{control="fork", reason="limit", severity="warning"}', values: *once }
      - { series: 'paddock_violations_total{control="exec", reason="other", severity="warning"}', values: *once }
      - { series: 'paddock_violations_total{control="exec", reason="unlisted", severity="warning"}', values: *once }
      - { series: 'paddock_violations_total{control="exec", reason="writable", severity="warning"}', values: *once }
    promql_expr_test:
      - { eval_time: 9m, expr: &firing 'count by (alertname, control) (ALERTS{alertstate="firing"})', exp_samples: [] }
      - eval_time: 10m
        expr: *firing
        exp_samples: &all
          - { labels: '{alertname="PaddockMetadataProbe", control="network"}', value: 1 }
          - { labels: '{alertname="PaddockPrivateNetworkProbe", control="network"}', value: 1 }
          - { labels: '{alertname="PaddockSecretRead", control="file"}', value: 1 }
          - { labels: '{alertname="PaddockEscapeAttempt", control="ptrace"}', value: 1 }
          - { labels: '{alertname="PaddockEscapeAttempt", control="bpf"}', value: 1 }
          - { labels: '{alertname="PaddockEscapeAttempt", control="mount"}', value: 1 }
          - { labels: '{alertname="PaddockEscapeAttempt", control="socket"}', value: 1 }
          - { labels: '{alertname="PaddockEscapeAttempt", control="escape"}', value: 1 }
          - { labels: '{alertname="PaddockForkStorm", control="fork"}', value: 1 }
          - { labels: '{alertname="PaddockForbiddenExec", control="exec"}', value: 3 }
          - { labels: '{alertname="PaddockPolicyViolation", control="network"}', value: 1 }
          - { labels: '{alertname="PaddockPolicyViolation", control="file"}', value: 1 }
          - { labels: '{alertname="PaddockPolicyViolation", control="escape"}', value: 1 }
      - { eval_time: 14m, expr: *firing, exp_samples: *all }
      - { eval_time: 15m, expr: *firing, exp_samples: [] }

  - name: noise and a busy build never fire, even at a first scrape
    interval: 1m
    input_series:
      - *up
      - { series: 'paddock_violations_total{control="file", reason="outside_roots", severity="noise"}', values: &much 500+500x20 }
      - { series: 'paddock_violations_total{control="ptrace", reason="other", severity="noise"}', values: *much }
      - { series: 'paddock_violations_total{control="socket", reason="other", severity="noise"}', values: *much }
      - { series: 'paddock_violations_total{control="escape", reason="other", severity="noise"}', values: *much }
      - { series: paddock_forks_total, values: 0+50000x20 }
    promql_expr_test:
      - { eval_time: 20m, expr: 'count_over_time(ALERTS[1h])', exp_samples: [] }

  - name: fifty writes of both reasons are a burst, and forty-nine or a trickle are not
    interval: 1m
    input_series:
      - *up
      - { series: 'paddock_violations_total{policy="burst", reason="outside_roots", severity="warning"}', values: 0x9 30x9 }
      - { series: 'paddock_violations_total{policy="burst", reason="read_only", severity="warning"}', values: 0x9 20x9 }
      - { series: 'paddock_violations_total{policy="few", reason="outside_roots", severity="warning"}', values: 0x9 49x9 }
      - { series: 'paddock_violations_total{policy="trickle", reason="outside_roots", severity="warning"}', values: 0+9x19 }
    promql_expr_test:
      - eval_time: 19m
        expr: sum by (policy) (count_over_time(ALERTS{alertname="PaddockWriteBurst"}[1h]))
        exp_samples: [{ labels: '{policy="burst"}', value: 5 }]

  - name: a switch to audit mode adds a series, whose alert says that nothing was stopped
    interval: 1m
    input_series:
      - series: paddock_violations_total{instance="n", policy="p", control="file", action="denied", reason="secret", severity="critical"}
        values: 0x8 2x9
      - series: paddock_violations_total{instance="n", policy="p", control="file", action="audited", reason="secret", severity="critical"}
        values: _x10 1x9
    alert_rule_test:
      - eval_time: 10m
        alertname: PaddockSecretRead
        exp_alerts:
          - exp_labels: { instance: "n", policy: p, control: file, action: denied, reason: secret, severity: critical }
            exp_annotations:
              summary: A sandbox tried to open a secret file (stopped)
              description: 2 in 5 minutes under policy p on n (file, secret).
              runbook: dashboards/runbooks.md#paddocksecretread
          - exp_labels: { instance: "n", policy: p, control: file, action: audited, reason: secret, severity: critical }
            exp_annotations:
              summary: A sandbox tried to open a secret file (only observed, NOT stopped)
              description: 1 in 5 minutes under policy p on n (file, secret).
              runbook: dashboards/runbooks.md#paddocksecretread

  # From here on each policy is a case, and the check gives for how many minutes it fired after the first ten.
  - name: a series that is new, short-lived or reset
    interval: 1m
    input_series:
      - { series: paddock_build_info, values: 1x40 }
      - { series: 'paddock_violations_total{policy="first-scrape", reason="secret"}', values: _x20 1x20 }
      - { series: 'paddock_violations_total{policy="scraped-once", reason="secret"}', values: _x20 1 stale }
      - { series: 'paddock_violations_total{policy="back-with-the-same-count", reason="secret"}', values: 1x9 stale _x9 1x20 }
      - { series: 'paddock_violations_total{policy="reset-to-less", reason="secret"}', values: 3x19 1x20 }
      - { series: 'paddock_violations_total{policy="reset-and-the-same-count", reason="secret"}', values: 1x18 0 1x20 }
      - { series: 'paddock_violations_total{policy="silent-reset", reason="secret"}', values: 3x19 0x20 }
      - { series: 'paddock_violations_total{policy="silent-removal", reason="secret"}', values: 3x19 stale }
      - { series: 'paddock_violations_total{policy="silent-load", reason="secret"}', values: _x20 0x20 }
    promql_expr_test:
      - eval_time: 40m
        expr: &minutes sum by (policy) (count_over_time(ALERTS{alertname="PaddockSecretRead"}[30m]))
        exp_samples:
          - { labels: '{policy="first-scrape"}', value: 5 }
          - { labels: '{policy="scraped-once"}', value: 5 }
          - { labels: '{policy="back-with-the-same-count"}', value: 5 }
          - { labels: '{policy="reset-to-less"}', value: 5 }
          - { labels: '{policy="reset-and-the-same-count"}', value: 5 }

  - name: a daemon that was down, briefly or long or as another pod, fires only for what happened meanwhile
    interval: 1m
    input_series:
      - { series: 'paddock_build_info{instance="brief"}', values: 1x14 stale 1x24 }
      - { series: 'paddock_violations_total{instance="brief", policy="silent-brief", reason="secret"}', values: 3x14 stale 3x24 }
      - { series: 'paddock_violations_total{instance="brief", policy="brief", reason="secret"}', values: 3x14 stale 4x24 }
      - { series: 'paddock_build_info{instance="long"}', values: 1x9 stale _x19 1x10 }
      - { series: 'paddock_violations_total{instance="long", policy="silent-long", reason="secret"}', values: 3x9 stale _x19 3x10 }
      - { series: 'paddock_violations_total{instance="long", policy="long", reason="secret"}', values: 3x9 stale _x19 4x10 }
      - { series: 'paddock_violations_total{instance="long", policy="silent-pod", reason="secret", pod="a"}', values: 3x9 stale }
      - { series: 'paddock_violations_total{instance="long", policy="silent-pod", reason="secret", pod="b"}', values: _x30 3x10 }
    promql_expr_test:
      - eval_time: 40m
        expr: *minutes
        exp_samples: [{ labels: '{policy="brief"}', value: 5 }, { labels: '{policy="long"}', value: 5 }]

  - name: after a reboot the same count is a new violation
    interval: 1m
    input_series:
      - { series: paddock_build_info, values: 1x17 stale _ 1x20 }
      - { series: paddock_boot_time_seconds, values: 1000x14 1001x2 stale _ 90000x20 }
      - { series: 'paddock_violations_total{policy="again", reason="secret"}', values: 1x17 stale _ 1x20 }
      - { series: 'paddock_violations_total{policy="silent", reason="secret"}', values: 1x17 stale _ 0x20 }
      - { series: 'paddock_violations_total{policy="silent-gone", reason="secret"}', values: 1x17 stale }
    promql_expr_test:
      - { eval_time: 40m, expr: *minutes, exp_samples: [{ labels: '{policy="again"}', value: 5 }] }
