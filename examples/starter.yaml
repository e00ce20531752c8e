# A policy to start from. It confines only what asks for it by name:
#
#   systemd-run --slice agents --pty bash
#   docker run --label paddock=example IMAGE
#
# The daemon applies a change within seconds. `paddock check` validates it, and `paddock status` shows what it governs.
version: 1
name: example

# `audit` reports the same violations and stops nothing. `paddock learn` then drafts a policy from them.
mode: enforce

match:
  # Each child of this cgroup is a sandbox.
  - cgroup: /agents.slice/*
  - container: { labels: { paddock: example } }

files:
  # All else is read-only. In a container these are the paths inside.
  write: [/tmp, /var/tmp]
  # Neither readable nor writable, as ~/.ssh, ~/.aws and their like already are.
  secret: ["**/.env"]
  # The caches of these tools are writable too.
  use: [node, python]

network:
  # Every public address, and nothing private. With `deny`, only what `allow` lists.
  default: public
  # allow:
  #   - { host: "*.example.org", ports: [443] }
  #   - { cidr: 10.20.0.5/32, ports: [5432], protocol: tcp }

process:
  # ptrace, bpf(2) and mounting are refused.
  maxProcesses: 1024
