# An agent that edits a project and fetches public packages, and reaches nothing private but its database.
version: 1
name: coding-agent
match:
  - cgroup: /sandboxes/*
  - container: { labels: { role: agent } }
files:
  write: [/workspace, /tmp, /home/*/.cache]
  readOnly: [/workspace/deploy]
  secret: ["**/.env"]
  use: [node, python, protect-workspace]
network:
  default: public
  allow:
    - { cidr: 10.20.0.5/32, ports: [5432], protocol: tcp }
process:
  maxProcesses: 512
