# Stops nothing, and reports what enforcing would stop. Remove `mode` once the reports hold no honest work.
version: 1
name: audit-first
mode: audit
match:
  - cgroup: /agents.slice/*
files:
  write: [/workspace, /tmp]
network:
  default: public
