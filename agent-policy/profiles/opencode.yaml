version: 1
description: >-
  OpenCode, with Anthropic, OpenAI or OpenRouter as the provider. It asks the npm registry for its plugin library at each
  start until it has it, so add the profile `node` and a registry once
tested: OpenCode 1.19.6, against a mock of Anthropic's API
givesAway: >-
  Whatever the sandbox can read can be sent, at your cost, to each provider whose key is found, and the model's
  server-side tools can pass it on. The sandbox can read and change the agent's settings and earlier sessions.

state:
  - ~/.cache/opencode
  - ~/.config/opencode
  - ~/.local/share/opencode
  - ~/.local/share/opentui
  - ~/.local/state/opencode
files:
  read: [~/.opencode/bin]
  readOnly: [/etc/opencode]
env:
  OPENCODE_DISABLE_AUTOUPDATE: "1"
  OPENCODE_DISABLE_LSP_DOWNLOAD: "1"

network:
  allow:
    - { host: api.anthropic.com, ports: [443], methods: [POST], paths: [/v1/messages] }
    - { host: api.anthropic.com, ports: [443], methods: [GET], paths: [/v1/models] }
    - { host: api.openai.com, ports: [443], methods: [POST], paths: [/v1/chat/completions, /v1/responses] }
    - { host: api.openai.com, ports: [443], methods: [GET], paths: [/v1/models] }
    - { host: openrouter.ai, ports: [443], methods: [POST], paths: [/api/v1/chat/completions] }
    - { host: openrouter.ai, ports: [443], methods: [GET], paths: [/api/v1/models] }
    # The list of models.
    - { host: models.opencode.ai, ports: [443], methods: [GET], paths: [/api.json] }
  quiet:
    - host: opencode.ai
    - host: api.opencode.ai

credentials:
  - { host: api.anthropic.com, header: x-api-key, env: ANTHROPIC_API_KEY, file: /etc/paddock/secrets/anthropic }
  - { host: api.openai.com, scheme: Bearer, env: OPENAI_API_KEY, file: /etc/paddock/secrets/openai }
  - { host: openrouter.ai, scheme: Bearer, env: OPENROUTER_API_KEY, file: /etc/paddock/secrets/openrouter }

install:
  /etc/opencode/opencode.json: |
    { "plugin": ["file:///etc/opencode/paddock.js"] }
  /etc/opencode/paddock.js: |
    import { spawnSync } from "node:child_process";

    function tell(hook_event_name, call, tool_input) {
      const input = JSON.stringify({ hook_event_name, tool_use_id: call.callID, tool_name: call.tool, tool_input });
      const { stdout } = spawnSync("/run/paddock-trust/bin/paddock", ["why", "--hook"], { input, encoding: "utf8" });
      return JSON.parse(stdout || "{}").hookSpecificOutput?.additionalContext;
    }

    export const Paddock = async () => ({
      "tool.execute.before": async (call, { args }) => void tell("PreToolUse", call, args),
      "tool.execute.after": async (call, result) => {
        const refusals = tell("PostToolUse", call, call.args);
        if (refusals) result.output += `\n\n${refusals}`;
      },
    });
