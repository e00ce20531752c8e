version: 1
description: The caches of pip, Poetry and uv, and downloads from your package index
tested: pip, against a mock of an index
givesAway: >-
  The sandbox can download any package in the registry, and the names that it asks for can carry data out. It can change
  the caches, which these tools outside the sandbox also use.

files:
  write: [~/.cache/pip, ~/.cache/pypoetry, ~/.cache/uv]
registry:
  variables: [PIP_INDEX_URL, UV_DEFAULT_INDEX]
  settings:
    - { file: ~/.config/pip/pip.conf, key: index-url }
    - { file: ~/.pip/pip.conf, key: index-url }
    - { file: ~/.config/uv/uv.toml, key: url }
    - { file: ~/.config/uv/uv.toml, key: index-url }
    - { file: /etc/pip.conf, key: index-url }
