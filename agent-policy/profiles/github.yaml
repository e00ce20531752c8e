version: 1
description: GitHub over HTTPS, read-only. Clone and fetch work, and push does not
tested: git, against a mock of github.com
givesAway: >-
  The sandbox can download anything that is public on GitHub, including instructions and code from an attacker. A
  repository's owner can see its traffic counts, so a little data can leave that way. With a credential for github.com
  in the policy, the sandbox can read all that the token can.

network:
  allow:
    - { host: github.com, ports: [443], methods: [GET, HEAD] }
    - { host: github.com, ports: [443], methods: [POST], paths: [/*/*/git-upload-pack] }
    - { host: api.github.com, ports: [443], methods: [GET, HEAD] }
    - { host: codeload.github.com, ports: [443], methods: [GET, HEAD] }
    - { host: objects.githubusercontent.com, ports: [443], methods: [GET, HEAD] }
    - { host: raw.githubusercontent.com, ports: [443], methods: [GET, HEAD] }
    - { host: release-assets.githubusercontent.com, ports: [443], methods: [GET, HEAD] }
