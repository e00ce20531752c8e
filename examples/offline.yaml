# Code that gets a scratch folder and nothing else. All that is left out takes its safe value.
version: 1
name: offline
match:
  - cgroup: /untrusted/*
files:
  write: [/tmp]
