# A pod waits with no network. Setting its label `pool` to `claimed` opens the list; no label opens more, or leads back.
apiVersion: paddock.internal/v1
kind: SandboxPolicy
metadata:
  name: warm
spec:
  match:
    - pod: { namespace: agents, labels: { pool: warm } }
  handOverTo: [claimed]
  files:
    write: [/tmp]
---
apiVersion: paddock.internal/v1
kind: SandboxPolicy
metadata:
  name: claimed
spec:
  match:
    - pod: { namespace: agents, labels: { pool: claimed } }
  files:
    write: [/workspace, /tmp]
  network:
    allow:
      - { host: pkg.test, ports: [80, 443] }
