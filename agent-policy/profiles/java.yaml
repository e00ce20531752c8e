version: 1
description: The caches of Maven and Gradle, and downloads from your repository
givesAway: >-
  The sandbox can download any package in the registry, and the names that it asks for can carry data out. It can change
  the caches, which builds outside the sandbox also use.

files:
  write:
    - ~/.m2/repository
    - ~/.gradle/.tmp
    - ~/.gradle/caches
    - ~/.gradle/daemon
    - ~/.gradle/native
    - ~/.gradle/wrapper
registry:
  variables: [MVNW_REPOURL]
  settings:
    - { file: ~/.m2/settings.xml, key: <url> }
