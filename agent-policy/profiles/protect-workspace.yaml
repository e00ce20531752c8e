version: 1
description: Makes git's hooks, and the start-up files of shells, editors and agents, read-only in each write root
tested: git
givesAway: Nothing.

files:
  use: [protect-workspace]
