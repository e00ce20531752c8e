version: 1
description: Cargo's caches, and downloads from your sparse registry
givesAway: >-
  The sandbox can download any package in the registry, and the names that it asks for can carry data out. It can change
  the caches, which builds outside the sandbox also use.

files:
  write:
    - ~/.cargo/registry
    - ~/.cargo/git
    - ~/.cargo/.global-cache
    - ~/.cargo/.global-cache-journal
    - ~/.cargo/.package-cache
    - ~/.cargo/.package-cache-mutate
registry:
  settings:
    - { file: ~/.cargo/config.toml, key: registry }
    - { file: ~/.cargo/config.toml, key: index }
