version: 1
description: OpenAI's Codex CLI
tested: Codex 0.177.3, against a mock of the API
givesAway: >-
  Whatever the sandbox can read can be sent to OpenAI's model at your cost, and the model's server-side tools can pass
  it on. The sandbox can read and change the agent's settings and earlier sessions. It may create user namespaces,
  which exposes more of the kernel, and from one it can list the names in your home directory.

state: [~/.codex, ~/.agents]
files:
  readOnly: [/etc/codex]
env:
  CODEX_HOME: ~/.codex
  # SQLite would try /var/tmp first.
  SQLITE_TMPDIR: /tmp

network:
  allow:
    # GET opens a WebSocket.
    - { host: api.openai.com, ports: [443], methods: [GET, POST], paths: [/v1/responses] }
    - { host: api.openai.com, ports: [443], methods: [GET], paths: [/v1/models] }
    # A tip to show at the start.
    - { host: raw.githubusercontent.com, ports: [443], methods: [GET], paths: [/openai/codex/main/announcement_tip.toml] }
  quiet:
    - host: ab.chatgpt.com
    - host: chatgpt.com

credentials:
  - { host: api.openai.com, scheme: Bearer, env: OPENAI_API_KEY, file: /etc/paddock/secrets/openai }
  # `codex exec` reads this variable instead.
  - { host: api.openai.com, scheme: Bearer, env: CODEX_API_KEY, file: /etc/paddock/secrets/openai }
login:
  notice: you can log in with ChatGPT, but the sandbox can then read the login's token
  allow:
    - { host: auth.openai.com, ports: [443], paths: [/oauth/token, /api/accounts/deviceauth] }
    - { host: chatgpt.com, ports: [443], paths: [/backend-api/codex] }

# For its own sandbox, which is bubblewrap.
process: { mount: nested }

install:
  # Defaults, which the user's own settings override. Plugins are fetched from GitHub at each start.
  /etc/codex/config.toml: |
    check_for_update_on_startup = false
    analytics.enabled = false
    features.plugins = false
  /etc/codex/requirements.toml: |
    [features]
    hooks = true

    [hooks]
    managed_dir = "/run/paddock-trust/bin"
    PreToolUse = [{ hooks = [{ type = "command", command = "/run/paddock-trust/bin/paddock why --hook" }] }]
    PostToolUse = [{ hooks = [{ type = "command", command = "/run/paddock-trust/bin/paddock why --hook" }] }]
    UserPromptSubmit = [{ hooks = [{ type = "command", command = "/run/paddock-trust/bin/paddock why --hook" }] }]
    Stop = [{ hooks = [{ type = "command", command = "/run/paddock-trust/bin/paddock why --hook" }] }]
