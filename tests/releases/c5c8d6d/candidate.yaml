version: 1
name: candidate
files: { write: [/outside] }
process: { maxProcesses: 64 }
network: { resolvers: [10.9.0.53], allow: [{ host: at3.test }, { cidr: 93.184.100.5/32, ports: [80] }] }
