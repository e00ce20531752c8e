version: 1
name: agents
match: [cgroup: /sandboxes/*, container: { labels: { role: agent } }]
files: { write: [/ws], readOnly: [/ws/keep] }
process: { maxProcesses: 8 }
network:
  resolvers: [10.9.0.53]
  allow:
    - { host: pkg.test, ports: [80] }
    - { host: api.test, ports: [443], methods: [GET], paths: [/v1] }
credentials: [{ host: api.test, file: /srv/key, scheme: Bearer, env: API_KEY }]
respond: [{ when: { control: bpf }, do: isolate }]
---
version: 1
name: trial
mode: audit
match: [cgroup: /trials/*]
network: { resolvers: [10.9.0.53] }
