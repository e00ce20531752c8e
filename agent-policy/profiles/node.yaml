version: 1
description: The caches of npm, pnpm and Yarn, and downloads from your registry
tested: npm against a mock of a registry, and pnpm with a local package
givesAway: >-
  The sandbox can download any package in the registry, and the names that it asks for can carry data out. It can change
  the caches, which these tools outside the sandbox also use.

files:
  write:
    - ~/.npm
    - ~/.cache/node
    - ~/.cache/node-gyp
    - ~/.cache/pnpm
    - ~/.cache/yarn
    - ~/.local/share/pnpm/store
    # pnpm tests here whether it can link from its store to the project.
    - ~/.local/share/pnpm/_tmp_*
env:
  # An installed project records the path of pnpm's store.
  PNPM_HOME: ~/.local/share/pnpm
  # An audit is a POST, which is refused like any other upload.
  npm_config_audit: "false"
  npm_config_update_notifier: "false"
registry:
  variables: [npm_config_registry, NPM_CONFIG_REGISTRY, YARN_NPM_REGISTRY_SERVER, YARN_REGISTRY]
  settings:
    - { file: ~/.npmrc, key: registry }
    - { file: ~/.yarnrc.yml, key: npmRegistryServer }
    - { file: ~/.yarnrc, key: registry }
    - { file: /etc/npmrc, key: registry }
