version: 1
description: Aider, with Anthropic, OpenAI or OpenRouter as the provider. It has no hooks, so its model is not told
givesAway: >-
  Whatever the sandbox can read can be sent, at your cost, to each provider whose key is found, and the model's
  server-side tools can pass it on.

state: [~/.aider]
env:
  AIDER_ANALYTICS: "false"
  AIDER_CHECK_UPDATE: "false"
  LITELLM_LOCAL_MODEL_COST_MAP: "True"

network:
  allow:
    - { host: api.anthropic.com, ports: [443], methods: [POST], paths: [/v1/messages] }
    - { host: api.anthropic.com, ports: [443], methods: [GET], paths: [/v1/models] }
    - { host: api.openai.com, ports: [443], methods: [POST], paths: [/v1/chat/completions, /v1/responses] }
    - { host: api.openai.com, ports: [443], methods: [GET], paths: [/v1/models] }
    - { host: openrouter.ai, ports: [443], methods: [POST], paths: [/api/v1/chat/completions] }
    - { host: openrouter.ai, ports: [443], methods: [GET], paths: [/api/v1/models] }
    # The models' prices and context sizes.
    - host: raw.githubusercontent.com
      ports: [443]
      methods: [GET]
      paths: [/BerriAI/litellm/main/model_prices_and_context_window.json]
  quiet:
    - host: us.i.posthog.com

credentials:
  - { host: api.anthropic.com, header: x-api-key, env: ANTHROPIC_API_KEY, file: /etc/paddock/secrets/anthropic }
  - { host: api.openai.com, scheme: Bearer, env: OPENAI_API_KEY, file: /etc/paddock/secrets/openai }
  - { host: openrouter.ai, scheme: Bearer, env: OPENROUTER_API_KEY, file: /etc/paddock/secrets/openrouter }
