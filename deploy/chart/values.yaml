image:
  # The repository to which you pushed the image built by `cargo xtask dist` or the Dockerfile.
  repository: registry.example.org/paddock
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Policy files, keyed by file name, each as a string or as YAML. SandboxPolicy resources need no entry here.
policies: {}
# The names of existing ConfigMaps whose keys are policy files.
policyConfigMaps: []
# Your own profiles, keyed by file name as `policies` is. A policy names one without the extension.
profiles: {}
# The name of a Secret to mount at /etc/paddock/secrets, for `credentials` and for flags that take a file.
secret: ""
# The key in that Secret that holds the web UI's token. If empty, each node generates its own token, which `paddock
# ui` prints.
pageTokenKey: ""
# The key in that Secret that holds more root certificates: those of a private CA, or of a proxy that inspects TLS.
caKey: ""
# The Secrets in Paddock's namespace that a policy may name in `secretKeyRef`. Every node can read them, and anyone
# who can write a SandboxPolicy can have them sent to a host. If the list is empty, the daemons may read no Secret.
credentialSecrets: [paddock-credentials]
# The corporate proxy through which Paddock's own proxy connects; see docs/reference/proxy.md.
upstreamProxy:
  # Such as http://proxy.example.org:3128, without a password.
  url: ""
  # The domains, addresses and CIDR ranges that are reached directly.
  noProxy: []
  # The key in `secret` that holds USER:PASSWORD.
  authKey: ""
  # Sends it names instead of checked addresses for all traffic. It must then refuse private addresses itself.
  resolves: false

# Selects the nodes that run AI agents. A sandbox on any other node is not confined. The chart adds to `affinity`
# that a node must be amd64 or arm64.
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
tolerations:
  - operator: Exists
# A `system-` class comes with a ResourceQuota, without which GKE creates no pods.
priorityClassName: system-node-critical
resources:
  requests: { cpu: 20m, memory: 128Mi }
  limits: { memory: 512Mi }
# Only one daemon can hold a node's lock, so updates use no surge. The kernel keeps enforcing while the pod is replaced.
maxUnavailable: 10%
minReadySeconds: 10
podAnnotations: {}
podLabels: {}

# The daemon's HTTP address. The pod uses the host network. `[::]` is every IPv4 and IPv6 address, and also works on a
# node without IPv6.
listen: { address: "[::]", port: 9744 }
probes: { periodSeconds: 10, timeoutSeconds: 10, startupFailures: 30, livenessFailures: 12 }

# Through NRI, a matched pod gets the proxy's CA and the placeholders, and a gate holds it while the daemon is away.
nri:
  enabled: true
  socket: /var/run/nri/nri.sock
  # The runtime's directory of plugins. The daemon copies the gate there, so that it runs before any pod after a
  # reboot. If empty, nothing is installed.
  pluginDir: /opt/nri/plugins
  # Set no CPU limit, because the runtime ignores a plugin that takes two seconds to answer.
  gateResources:
    requests: { cpu: 10m, memory: 16Mi }
    limits: { memory: 128Mi }
startupTaint:
  # Removes this taint from a node once Paddock enforces there, which needs permission to patch nodes. Nodes must
  # register with the taint; see docs/guides/fail-closed.md.
  enabled: false
  key: paddock.internal/not-enforcing
# The CIDRs of pods, services and nodes that use public addresses, as IPv6 clusters usually do.
clusterNetworks: []
# Node paths of container runtimes that Paddock does not find by itself. A * stands for any one directory.
runtimes: []
# The directory on the node that holds the journal, and the state that a restarted daemon needs.
stateDir: /var/lib/paddock
# Extra flags for `paddock daemon`.
extraArgs: []

podMonitor: { enabled: false, interval: 30s, labels: {} }
prometheusRule: { enabled: false, labels: {} }
dashboards:
  enabled: false
  labels: { grafana_dashboard: "1" }

# Removes all enforcement from the nodes. Set it before `helm uninstall`.
unload: false
