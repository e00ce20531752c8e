version: 1
description: Google's Gemini CLI
tested: Gemini CLI 0.72.0, against a mock of the API
givesAway: >-
  Whatever the sandbox can read can be sent to Google's model at your cost, and the model's server-side tools can pass
  it on. The sandbox can read and change the agent's settings and earlier sessions. It may create user namespaces,
  which exposes more of the kernel, and from one it can list the names in your home directory.

state: [~/.gemini]
files:
  readOnly: [/etc/gemini-cli]
env:
  # A login then prints its link, as the sandbox cannot open a browser.
  NO_BROWSER: "true"

network:
  allow:
    - { host: generativelanguage.googleapis.com, ports: [443], methods: [GET, POST], paths: [/v1beta/models] }
  quiet:
    - host: play.googleapis.com

credentials:
  - host: generativelanguage.googleapis.com
    header: x-goog-api-key
    env: GEMINI_API_KEY
    file: /etc/paddock/secrets/gemini
login:
  notice: you can log in with Google, but the sandbox can then read the login's token
  allow:
    - { host: cloudcode-pa.googleapis.com, ports: [443], methods: [GET, POST] }
    - { host: oauth2.googleapis.com, ports: [443], paths: [/token, /tokeninfo] }
    - { host: www.googleapis.com, ports: [443], methods: [GET], paths: [/oauth2/v2/userinfo] }

# For `security.toolSandboxing`, which is bubblewrap.
process: { mount: nested }

install:
  /etc/gemini-cli/settings.json: |
    {
      "general": { "enableAutoUpdate": false, "enableAutoUpdateNotification": false },
      "privacy": { "usageStatisticsEnabled": false },
      "hooksConfig": { "enabled": true },
      "hooks": {
        "BeforeTool": [{ "hooks": [{ "type": "command", "command": "/run/paddock-trust/bin/paddock why --hook" }] }],
        "AfterTool": [{ "hooks": [{ "type": "command", "command": "/run/paddock-trust/bin/paddock why --hook" }] }],
        "AfterAgent": [{ "hooks": [{ "type": "command", "command": "/run/paddock-trust/bin/paddock why --hook" }] }]
      }
    }
