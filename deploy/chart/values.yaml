image:
  # Where you pushed the image of `cargo xtask dist` or of the Dockerfile.
  repository: registry.example.org/paddock
  # Empty for the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Policy files by their names, as text or as YAML. SandboxPolicy resources need nothing here.
policies: {}
# ConfigMaps of your own whose keys are policy files.
policyConfigMaps: []
# A Secret whose keys appear in /etc/paddock/secrets, for `credentials` and for flags that take a file.
secret: ""
# The key in that Secret with the live page's token. Without one, each node makes its own, which `paddock ui` prints.
pageTokenKey: ""

# The nodes that run agents. A sandbox on any other node is not confined.
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
resources:
  requests: { cpu: 20m, memory: 128Mi }
  limits: { memory: 512Mi }
# One daemon holds a node's lock, so there is no surge. The kernel enforces meanwhile.
maxUnavailable: 10%
minReadySeconds: 10
podAnnotations: {}
podLabels: {}

# The pod is on the node's network.
listen: { address: 0.0.0.0, port: 9744 }
probes: { periodSeconds: 10, timeoutSeconds: 10, startupFailures: 30, livenessFailures: 12 }

nri:
  enabled: true
  socket: /var/run/nri/nri.sock
startupTaint:
  # Lets Paddock change nodes. They must register with this key; see docs/kubernetes.md.
  enabled: false
  key: paddock.internal/not-enforcing
# Ranges of pods, services and nodes that are public addresses, as IPv6 ones usually are.
clusterNetworks: []
# Paths on the node of runtimes that are not in the usual folders.
runtimes: []
# On the node. It holds the journal, and what a restarted daemon needs.
stateDir: /var/lib/paddock
# More flags of `paddock daemon`.
extraArgs: []

podMonitor: { enabled: false, interval: 30s, labels: {} }
prometheusRule: { enabled: false, labels: {} }
dashboards:
  enabled: false
  labels: { grafana_dashboard: "1" }

# Removes all enforcement from the nodes, as the step before `helm uninstall`.
unload: false
