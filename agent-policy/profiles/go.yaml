version: 1
description: Go's caches, and downloads from your module proxy
givesAway: >-
  The sandbox can download any package in the registry, and the names that it asks for can carry data out. It can change
  the caches, which builds outside the sandbox also use.

files:
  write: [~/.cache/go-build, ~/.config/go/telemetry, ~/go/pkg/mod, ~/go/pkg/sumdb]
registry:
  variables: [GOPROXY]
  settings:
    - { file: ~/.config/go/env, key: GOPROXY }
