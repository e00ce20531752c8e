version: 1
description: Anthropic's Claude Code
tested: Claude Code 2.1.358, against a mock of the API
givesAway: >-
  Whatever the sandbox can read can be sent to Anthropic's model at your cost, and the model's server-side tools can
  pass it on. The sandbox can read and change the agent's settings and earlier sessions. It may create user namespaces,
  which exposes more of the kernel, and from one it can list the names in your home directory.

state:
  - ~/.claude
  - ~/.claude.json*
  - ~/.claude.lock*
  - ~/.cache/claude
  - ~/.cache/claude-cli-nodejs
  - ~/.local/state/claude
files:
  readOnly: [/etc/claude-code]
env:
  CLAUDE_CONFIG_DIR: ~/.claude
  # No telemetry, error reports or updates.
  CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: "1"
  # It would clone a repository of plugins from GitHub.
  CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL: "1"

network:
  allow:
    # The Files API is left out, because it would accept uploads to anyone's account.
    - { host: api.anthropic.com, ports: [443], methods: [POST], paths: [/v1/messages] }
    - host: api.anthropic.com
      ports: [443]
      methods: [GET, HEAD]
      paths:
        - /api/hello
        - /api/claude_cli/bootstrap
        - /api/claude_cli_profile
        - /api/claude_code/policy_limits
        - /api/claude_code/settings
        - /api/oauth/account/settings
        - /api/oauth/claude_cli/roles
        - /api/oauth/profile
        - /api/oauth/usage
        - /api/web/domain_info
        - /v1/models
    # The first start checks that it can reach this.
    - { host: platform.claude.com, ports: [443], methods: [GET], paths: [/v1/oauth/hello] }
  quiet:
    - { host: api.anthropic.com, paths: [/api/claude_code, /api/eval, /api/event_logging] }
    - host: browser-intake-us5-datadoghq.com
    - host: downloads.claude.ai
    - host: http-intake.logs.us5.datadoghq.com
    - host: mcp-proxy.anthropic.com

credentials:
  - { host: api.anthropic.com, header: x-api-key, env: ANTHROPIC_API_KEY, file: /etc/paddock/secrets/anthropic }
  # A subscription's long-lived token, from `claude setup-token`.
  - { host: api.anthropic.com, scheme: Bearer, env: CLAUDE_CODE_OAUTH_TOKEN, file: /etc/paddock/secrets/claude-code }
login:
  notice: >-
    you can log in with a subscription, but the sandbox can then read the login's token; to keep one outside, run
    `claude setup-token` and export CLAUDE_CODE_OAUTH_TOKEN
  allow:
    - { host: platform.claude.com, ports: [443], methods: [POST], paths: [/v1/oauth/token] }

# For its own sandbox, which is bubblewrap.
process: { mount: nested }

install:
  /etc/claude-code/managed-settings.d/paddock.json: |
    {
      "hooks": {
        "PreToolUse": [{ "hooks": [{ "type": "command", "command": "/run/paddock-trust/bin/paddock why --hook" }] }],
        "PostToolUse": [{ "hooks": [{ "type": "command", "command": "/run/paddock-trust/bin/paddock why --hook" }] }],
        "PostToolUseFailure": [{ "hooks": [{ "type": "command", "command": "/run/paddock-trust/bin/paddock why --hook" }] }],
        "UserPromptSubmit": [{ "hooks": [{ "type": "command", "command": "/run/paddock-trust/bin/paddock why --hook" }] }],
        "Stop": [{ "hooks": [{ "type": "command", "command": "/run/paddock-trust/bin/paddock why --hook" }] }]
      }
    }
