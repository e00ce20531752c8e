# Made from deploy/chart by `cargo xtask generate`.
apiVersion: v1
kind: Namespace
metadata:
  name: paddock
  labels: { pod-security.kubernetes.io/enforce: privileged }
---
# GKE allows a system priority class outside kube-system only if a quota covers it. This one is not meant as a limit.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: paddock
  namespace: paddock
  labels:
    app.kubernetes.io/name: paddock
    app.kubernetes.io/instance: paddock
spec:
  hard: { pods: 1G }
  scopeSelector:
    matchExpressions:
      - { scopeName: PriorityClass, operator: In, values: [system-node-critical] }
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: paddock
  namespace: paddock
  labels:
    app.kubernetes.io/name: paddock
    app.kubernetes.io/instance: paddock
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: sandboxpolicies.paddock.internal
spec:
  group: paddock.internal
  names:
    kind: SandboxPolicy
    plural: sandboxpolicies
    shortNames:
    - sbp
    singular: sandboxpolicy
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[0].status
      name: Accepted
      type: string
    - jsonPath: .status.conditions[0].message
      name: Message
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        properties:
          spec:
            nullable: true
            properties:
              $schema:
                description: The location of this schema, for editors.
                nullable: true
                type: string
              ask:
                description: What a sandbox may request from an operator with `paddock
                  ask`. Defaults to nothing.
                items:
                  description: What a sandbox may ask for.
                  enum:
                  - network
                  - read
                  - write
                  nullable: true
                  type: string
                nullable: true
                type: array
              credentials:
                description: Secrets that the proxy adds to the sandbox's requests,
                  so that the sandbox never sees them.
                items:
                  nullable: true
                  properties:
                    command:
                      description: |-
                        A program and its arguments, which print the secret. It runs as root with no shell, so only a policy file that
                        nobody else can change may have one. A SandboxPolicy resource may not.
                      items:
                        nullable: true
                        x-kubernetes-preserve-unknown-fields: true
                      minItems: 1
                      nullable: true
                      type: array
                    commandEnvFile:
                      description: |-
                        The absolute path of a file of NAME=VALUE lines, which are the environment of `command`. It must be accessible
                        only to root.
                      nullable: true
                      type: string
                    env:
                      description: An environment variable that is set to a placeholder
                        in the sandbox.
                      nullable: true
                      type: string
                    file:
                      description: The absolute path of the file that holds the secret.
                        It must be accessible only to root.
                      nullable: true
                      type: string
                    header:
                      description: The HTTP header that carries the secret. Defaults
                        to `Authorization`.
                      nullable: true
                      type: string
                    host:
                      description: The exact DNS name of the host that receives the
                        secret.
                      nullable: true
                      type: string
                    ports:
                      description: The ports on which the secret is sent. Defaults
                        to 443.
                      items:
                        nullable: true
                        x-kubernetes-preserve-unknown-fields: true
                      minItems: 1
                      nullable: true
                      type: array
                    programs:
                      description: The executables that may use the secret, with their
                        children. The sandbox must not be able to write them. Defaults
                        to all.
                      items:
                        nullable: true
                        type: string
                      minItems: 1
                      nullable: true
                      type: array
                    refresh:
                      description: How long the output of `command` is cached before
                        it runs again, from 1s to 24h. Defaults to 10m.
                      nullable: true
                      type: string
                    scheme:
                      description: The authentication scheme to put before the secret,
                        such as `Bearer`.
                      nullable: true
                      type: string
                    secretKeyRef:
                      description: The key of a Kubernetes Secret that holds the secret.
                      nullable: true
                      properties:
                        key:
                          description: The key in the Secret's `data`.
                          nullable: true
                          type: string
                        name:
                          description: The Secret's name.
                          nullable: true
                          type: string
                        namespace:
                          description: The Secret's namespace. Defaults to the one
                            that Paddock runs in. Any other needs a Role.
                          nullable: true
                          type: string
                      required:
                      - name
                      - key
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    username:
                      description: The user name for HTTP Basic authentication, with
                        the secret as the password.
                      nullable: true
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - host
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                nullable: true
                type: array
              files:
                description: Which files the sandbox may read and write.
                nullable: true
                properties:
                  allowRead:
                    description: Paths that are secret by default, such as those in
                      `.ssh`, but that the sandbox may read.
                    items:
                      nullable: true
                      type: string
                    nullable: true
                    type: array
                  containerLayer:
                    description: '`writable` lets a container change its own root
                      file system, but none of its volumes. Defaults to `listed`.'
                    enum:
                    - listed
                    - writable
                    - null
                    nullable: true
                    type: string
                  mode:
                    enum:
                    - enforce
                    - audit
                    - null
                    nullable: true
                    type: string
                  read:
                    description: Paths that may be read even though they are in a
                      home directory or `readDefault` is `deny`.
                    items:
                      nullable: true
                      type: string
                    nullable: true
                    type: array
                  readDefault:
                    description: '`deny` makes everything unreadable except `read`,
                      `write` and the system directories. Defaults to `allow`.'
                    enum:
                    - allow
                    - deny
                    - null
                    nullable: true
                    type: string
                  readOnly:
                    description: Paths that stay read-only inside the `write` paths.
                      A leading `**/` matches at any depth.
                    items:
                      nullable: true
                      type: string
                    nullable: true
                    type: array
                  secret:
                    description: Paths that can be neither read nor written. A leading
                      `**/` matches at any depth.
                    items:
                      nullable: true
                      type: string
                    nullable: true
                    type: array
                  use:
                    description: Presets, which are built-in lists of paths, such
                      as a language's package caches.
                    items:
                      enum:
                      - python
                      - node
                      - rust
                      - go
                      - java
                      - protect-workspace
                      nullable: true
                      type: string
                    nullable: true
                    type: array
                  write:
                    description: Paths that may be read and written, with everything
                      below them. Each component may contain one `*`.
                    items:
                      nullable: true
                      type: string
                    nullable: true
                    type: array
                type: object
                x-kubernetes-preserve-unknown-fields: true
              handOverTo:
                description: The names of the policies that a pod may move to when
                  its labels change.
                items:
                  nullable: true
                  x-kubernetes-preserve-unknown-fields: true
                nullable: true
                type: array
              match:
                description: The workloads that this policy confines. A workload must
                  match at least one entry.
                items:
                  nullable: true
                  properties:
                    cgroup:
                      description: A cgroup path, relative to the cgroup v2 root.
                        With a final `*`, each child cgroup is a separate sandbox.
                      nullable: true
                      type: string
                    container:
                      description: Matches Docker or Podman containers. Every field
                        that is set must match.
                      nullable: true
                      properties:
                        image:
                          description: The container's image reference. A registry
                            or a tag that is omitted matches any.
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                        labels:
                          additionalProperties:
                            nullable: true
                            x-kubernetes-preserve-unknown-fields: true
                          description: Labels that the container must have. Values
                            may contain `*` and `?`.
                          nullable: true
                          type: object
                        name:
                          description: The container's name. `*` matches any text,
                            and `?` matches one character.
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    pod:
                      description: Matches Kubernetes pods. Every field that is set
                        must match.
                      nullable: true
                      properties:
                        labels:
                          additionalProperties:
                            nullable: true
                            x-kubernetes-preserve-unknown-fields: true
                          description: Labels that the pod must have. Values may contain
                            `*` and `?`.
                          nullable: true
                          type: object
                        matchExpressions:
                          description: Label requirements, as in a Kubernetes label
                            selector.
                          items:
                            nullable: true
                            properties:
                              key:
                                nullable: true
                                type: string
                              operator:
                                enum:
                                - In
                                - NotIn
                                - Exists
                                - DoesNotExist
                                nullable: true
                                type: string
                              values:
                                description: The label values, for the operators `In`
                                  and `NotIn`.
                                items:
                                  nullable: true
                                  x-kubernetes-preserve-unknown-fields: true
                                nullable: true
                                type: array
                            required:
                            - key
                            - operator
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          minItems: 1
                          nullable: true
                          type: array
                        matchLabels:
                          additionalProperties:
                            nullable: true
                            x-kubernetes-preserve-unknown-fields: true
                          description: Another name for `labels`. Use only one of
                            the two.
                          nullable: true
                          type: object
                        namespace:
                          description: The pod's namespace. `*` matches any text.
                            A namespace that starts with `kube-` matches only by its
                            exact name.
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                nullable: true
                type: array
              mode:
                description: '`enforce`, the default, stops violations. `audit` only
                  reports them.'
                enum:
                - enforce
                - audit
                - null
                nullable: true
                type: string
              name:
                description: 'The policy''s name: 1 to 63 letters, digits, `-`, `_`
                  or `.`.'
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
              network:
                description: Which destinations the sandbox may connect to.
                nullable: true
                properties:
                  allow:
                    description: The destinations that are allowed.
                    items:
                      nullable: true
                      properties:
                        cidr:
                          description: A CIDR prefix, or a single IP address.
                          nullable: true
                          type: string
                        host:
                          description: A DNS name. With a leading `*.`, it matches
                            every subdomain of the name instead.
                          nullable: true
                          type: string
                        methods:
                          description: The HTTP methods that the proxy allows. Defaults
                            to all methods.
                          items:
                            nullable: true
                            type: string
                          minItems: 1
                          nullable: true
                          type: array
                        paths:
                          description: The URL paths that the proxy allows, each with
                            everything below it. Defaults to all paths.
                          items:
                            nullable: true
                            type: string
                          minItems: 1
                          nullable: true
                          type: array
                        ports:
                          description: Port numbers, or ranges such as 8000-8100.
                            Defaults to all ports.
                          items:
                            nullable: true
                            x-kubernetes-preserve-unknown-fields: true
                          minItems: 1
                          nullable: true
                          type: array
                        programs:
                          description: The executables that the rule applies to, with
                            their children. The sandbox must not be able to write
                            them. Defaults to all.
                          items:
                            nullable: true
                            type: string
                          minItems: 1
                          nullable: true
                          type: array
                        protocol:
                          description: The IP protocol. Defaults to TCP and UDP if
                            `ports` is set, and otherwise to all protocols.
                          enum:
                          - tcp
                          - udp
                          - icmp
                          - TCP
                          - UDP
                          - ICMP
                          nullable: true
                          type: string
                        proxy:
                          description: If true, `host` is reachable only through the
                            proxy, which checks the host name.
                          nullable: true
                          type: boolean
                        within:
                          description: The CIDR prefixes that `host` may resolve to.
                            Defaults to public addresses only.
                          items:
                            nullable: true
                            type: string
                          minItems: 1
                          nullable: true
                          type: array
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    nullable: true
                    type: array
                  default:
                    description: '`deny`, the default, allows only the destinations
                      in `allow`. `public` also allows every public address.'
                    enum:
                    - deny
                    - public
                    - null
                    nullable: true
                    type: string
                  deny:
                    description: The destinations that are refused.
                    items:
                      nullable: true
                      properties:
                        cidr:
                          description: A CIDR prefix, or a single IP address.
                          nullable: true
                          type: string
                        host:
                          description: A DNS name. With a leading `*.`, it matches
                            every subdomain of the name instead.
                          nullable: true
                          type: string
                        methods:
                          description: The HTTP methods that the proxy allows. Defaults
                            to all methods.
                          items:
                            nullable: true
                            type: string
                          minItems: 1
                          nullable: true
                          type: array
                        paths:
                          description: The URL paths that the proxy allows, each with
                            everything below it. Defaults to all paths.
                          items:
                            nullable: true
                            type: string
                          minItems: 1
                          nullable: true
                          type: array
                        ports:
                          description: Port numbers, or ranges such as 8000-8100.
                            Defaults to all ports.
                          items:
                            nullable: true
                            x-kubernetes-preserve-unknown-fields: true
                          minItems: 1
                          nullable: true
                          type: array
                        programs:
                          description: The executables that the rule applies to, with
                            their children. The sandbox must not be able to write
                            them. Defaults to all.
                          items:
                            nullable: true
                            type: string
                          minItems: 1
                          nullable: true
                          type: array
                        protocol:
                          description: The IP protocol. Defaults to TCP and UDP if
                            `ports` is set, and otherwise to all protocols.
                          enum:
                          - tcp
                          - udp
                          - icmp
                          - TCP
                          - UDP
                          - ICMP
                          nullable: true
                          type: string
                        proxy:
                          description: If true, `host` is reachable only through the
                            proxy, which checks the host name.
                          nullable: true
                          type: boolean
                        within:
                          description: The CIDR prefixes that `host` may resolve to.
                            Defaults to public addresses only.
                          items:
                            nullable: true
                            type: string
                          minItems: 1
                          nullable: true
                          type: array
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    nullable: true
                    type: array
                  lookups:
                    description: 'Which DNS queries are allowed: `listed` for only
                      the names in `host` rules, or `any`.'
                    enum:
                    - listed
                    - any
                    - null
                    nullable: true
                    type: string
                  mode:
                    enum:
                    - enforce
                    - audit
                    - null
                    nullable: true
                    type: string
                  quiet:
                    description: Destinations that a program can do without, such
                      as its telemetry. Their refusals have the severity `noise`.
                    items:
                      nullable: true
                      properties:
                        host:
                          description: A DNS name. With a leading `*.`, it matches
                            every subdomain of the name instead.
                          nullable: true
                          type: string
                        paths:
                          description: The URL paths, each with everything below it,
                            if `allow` lists other paths of this host.
                          items:
                            nullable: true
                            type: string
                          minItems: 1
                          nullable: true
                          type: array
                      required:
                      - host
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    nullable: true
                    type: array
                  registries:
                    additionalProperties:
                      items:
                        nullable: true
                        type: string
                      nullable: true
                      type: array
                    description: For each of a language's profiles, such as `python`,
                      the URLs of the package registries to allow downloads from.
                    nullable: true
                    type: object
                  resolvers:
                    description: 'The DNS servers whose answers are trusted: `auto`
                      for the host''s, or a list of addresses that may include `auto`.'
                    nullable: true
                    x-kubernetes-preserve-unknown-fields: true
                  search:
                    description: DNS search suffixes that may be appended to an allowlisted
                      name in a query.
                    items:
                      nullable: true
                      type: string
                    nullable: true
                    type: array
                  unixSockets:
                    description: Unix sockets outside the sandbox that it may connect
                      to, each as a path or an abstract `@name`.
                    items:
                      nullable: true
                      type: string
                    nullable: true
                    type: array
                type: object
                x-kubernetes-preserve-unknown-fields: true
              priority:
                description: When several policies match the same cgroup, the one
                  with the highest priority applies. Defaults to 0.
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
              process:
                description: Which programs may run, limits on processes, and permission
                  to use ptrace and to mount.
                nullable: true
                properties:
                  exec:
                    description: Which programs and libraries the sandbox may run.
                    nullable: true
                    properties:
                      allow:
                        description: The only programs and libraries that may run,
                          each with everything below it. Defaults to all.
                        items:
                          nullable: true
                          type: string
                        minItems: 1
                        nullable: true
                        type: array
                      deny:
                        description: Programs that may be neither run nor copied,
                          each with everything below it. It takes precedence over
                          `allow`.
                        items:
                          nullable: true
                          type: string
                        nullable: true
                        type: array
                      fromWritable:
                        description: '`deny` refuses to run anything that the sandbox
                          could have written, memfds included. Defaults to `allow`.'
                        enum:
                        - allow
                        - deny
                        - null
                        nullable: true
                        type: string
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  forksPerSecond:
                    description: The maximum number of forks per second. Defaults
                      to 2000.
                    nullable: true
                    x-kubernetes-preserve-unknown-fields: true
                  maxProcesses:
                    description: The maximum number of live processes, not counting
                      threads. Defaults to 1024.
                    nullable: true
                    x-kubernetes-preserve-unknown-fields: true
                  maxThreads:
                    description: The maximum number of live threads across all of
                      the sandbox's processes.
                    nullable: true
                    x-kubernetes-preserve-unknown-fields: true
                  mode:
                    description: Overrides the policy's `mode` for this section.
                    enum:
                    - enforce
                    - audit
                    - null
                    nullable: true
                    type: string
                  mount:
                    description: '`nested` allows mounting inside a user namespace
                      that the sandbox creates. Defaults to `deny`.'
                    enum:
                    - deny
                    - nested
                    - null
                    nullable: true
                    type: string
                  ptrace:
                    description: '`inside` allows ptrace between processes of the
                      same sandbox. Defaults to `deny`.'
                    enum:
                    - deny
                    - inside
                    - null
                    nullable: true
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              profiles:
                description: Profiles, which are named sets of rules for an agent
                  or a tool. `paddock profiles` lists them.
                items:
                  nullable: true
                  type: string
                nullable: true
                type: array
              record:
                description: 'Which allowed activity the journal records: `all` (the
                  default), `none`, or a map. Violations are always recorded.'
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
              respond:
                description: Rules that freeze, isolate or kill a sandbox in response
                  to violations.
                items:
                  nullable: true
                  properties:
                    count:
                      description: How many violations trigger the response. Defaults
                        to 1.
                      nullable: true
                      x-kubernetes-preserve-unknown-fields: true
                    do:
                      description: What to do to the sandbox.
                      enum:
                      - freeze
                      - isolate
                      - kill
                      nullable: true
                      type: string
                    when:
                      description: Which violations count towards this rule. Defaults
                        to all denied violations, except those of severity `noise`.
                      nullable: true
                      properties:
                        action:
                          description: The actions that count. Defaults to `denied`.
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                        control:
                          description: The controls whose violations count. Defaults
                            to all.
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                        reason:
                          description: The reasons that count. Defaults to all.
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                        severity:
                          description: The severities that count. Defaults to all
                            except `noise`.
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    within:
                      description: The time window in which the violations must occur,
                        from 1s to 24h, such as 30s. Defaults to 1m.
                      nullable: true
                      type: string
                  required:
                  - do
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                nullable: true
                type: array
              version:
                description: The version of the policy format. Must be 1.
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
            required: []
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            properties:
              conditions:
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      description: The error in the policy, or its warnings.
                      type: string
                    observedGeneration:
                      type: integer
                    reason:
                      description: Valid or Invalid.
                      type: string
                    status:
                      description: True or False.
                      type: string
                    type:
                      description: The condition's type, which is always Accepted.
                      type: string
                  type: object
                type: array
              lastGood:
                description: The last valid spec. It stays in force while the current
                  spec is invalid, including on nodes that join in the meantime.
                properties:
                  generation:
                    type: integer
                  spec:
                    description: The spec, encoded as JSON.
                    type: string
                type: object
              node:
                description: The node that reported this status.
                type: string
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: paddock
rules:
  # Each daemon requests only its own node's pods, but RBAC cannot express that restriction.
  - { apiGroups: [""], resources: [pods], verbs: [list, watch] }
  - { apiGroups: [paddock.internal], resources: [sandboxpolicies], verbs: [list, watch] }
  - { apiGroups: [paddock.internal], resources: [sandboxpolicies/status], verbs: [patch] }
  # The API server's own addresses, which may be public ones.
  - { apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [list, watch] }
  - { apiGroups: [""], resources: [events], verbs: [create] }
  # A ValidatingAdmissionPolicy restricts what a patch may change.
  - { apiGroups: [""], resources: [nodes], verbs: [patch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: paddock
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: paddock }
subjects:
  - { kind: ServiceAccount, name: paddock, namespace: paddock }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: paddock
  namespace: paddock
  labels:
    app.kubernetes.io/name: paddock
    app.kubernetes.io/instance: paddock
rules:
  # On OpenShift, no other built-in SCC admits the pod's capabilities and its SELinux type. Elsewhere this has no effect,
  # so it is always rendered, and manifests that were made without a cluster work on OpenShift too.
  - { apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use] }
  # The Secrets that policies may name in `secretKeyRef`, from the chart's `credentialSecrets` value.
  - { apiGroups: [""], resources: [secrets], resourceNames: ["paddock-credentials"], verbs: [list, watch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: paddock
  namespace: paddock
  labels:
    app.kubernetes.io/name: paddock
    app.kubernetes.io/instance: paddock
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: paddock }
subjects:
  - { kind: ServiceAccount, name: paddock, namespace: paddock }
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: paddock
  namespace: paddock
  labels:
    app.kubernetes.io/name: paddock
    app.kubernetes.io/instance: paddock
spec:
  selector:
    matchLabels:
      app.kubernetes.io/instance: paddock
      app.kubernetes.io/name: paddock
  minReadySeconds: 10
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 10%
      maxSurge: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: paddock
        app.kubernetes.io/name: paddock
      annotations:
        # If the runtime requires the NRI plugin, this pod must still start without it.
        paddock.internal/may-start-without-nri: "true"
    spec:
      serviceAccountName: paddock
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: system-node-critical
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: kubernetes.io/arch
                operator: In
                values:
                - amd64
                - arm64
              - key: paddock.internal/cannot-enforce
                operator: DoesNotExist
      tolerations:
        - { key: "paddock.internal/not-enforcing", operator: Exists }
        - operator: Exists
      # The BPF programs report the node's pids, and the daemon needs the node's addresses in order to refuse them.
      hostPID: true
      hostNetwork: true
      # This makes `resolvers: auto` find the cluster's DNS servers.
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: paddock
          image: "registry.example.org/paddock:0.2.0"
          imagePullPolicy: IfNotPresent
          # If it exits with an error, `kubectl describe` shows the cause.
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - daemon
            - --kubernetes-node=$(NODE_NAME)
            - --listen=[::]:9744
            - --cannot-enforce-label=paddock.internal/cannot-enforce
            - --nri-socket=/run/nri/nri.sock
            - "--nri-gate=/var/lib/paddock"
            - "--nri-plugin-dir=/opt/nri/plugins"
          env:
            - name: NODE_NAME
              valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
          ports:
            - { name: http, containerPort: 9744 }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            failureThreshold: 30
            periodSeconds: 10
            timeoutSeconds: 10
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            failureThreshold: 12
            periodSeconds: 10
            timeoutSeconds: 10
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 10
            timeoutSeconds: 10
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 20m
              memory: 128Mi
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            # The self-test must see Paddock's own hooks refuse each operation, so no profile may refuse it first.
            seccompProfile: { type: Unconfined }
            appArmorProfile: { type: Unconfined }
            seLinuxOptions: { type: spc_t }
            capabilities:
              drop: [ALL]
              add:
                - BPF # Loading the BPF programs and their maps.
                - PERFMON # The programs' reads of kernel memory, and the tracing hooks.
                - NET_ADMIN # The network hooks, and gVisor's tc filters.
                - SYS_ADMIN # Entering the host's cgroup namespace, and creating the self-test's namespaces.
                - SYS_CHROOT # Mounting a BPF file system on a node that is a container, as on kind. It is then dropped.
                - SYS_PTRACE # Reading other processes' entries in /proc.
                - DAC_OVERRIDE # Creating the self-test's cgroup in the root cgroup, whose mode allows no writes.
                - NET_RAW # The self-test's raw socket.
          volumeMounts:
            - { name: bpf, mountPath: /sys/fs/bpf }
            - { name: cgroup, mountPath: /sys/fs/cgroup }
            - { name: run, mountPath: /run/paddock }
            - { name: state, mountPath: /var/lib/paddock }
            - { name: trust, mountPath: /run/paddock-trust }
            - { name: nri, mountPath: /run/nri, readOnly: true }
      volumes:
        # The BPF pins, which keep enforcement on while the pod is not running.
        - name: bpf
          hostPath: { path: /sys/fs/bpf, type: Directory }
        # For finding and freezing sandboxes, and for the self-test.
        - name: cgroup
          hostPath: { path: /sys/fs/cgroup, type: Directory }
        # The lock that allows only one daemon per node, and the socket that `paddock hook` uses.
        - name: run
          hostPath: { path: /run/paddock, type: DirectoryOrCreate }
        # The journal, the last good policies, and the labels that confined each pod.
        - name: state
          hostPath: { path: "/var/lib/paddock", type: DirectoryOrCreate }
        # The proxy's CA certificate and `paddock why`, which the runtime mounts from here into matched pods.
        - name: trust
          hostPath: { path: /run/paddock-trust, type: DirectoryOrCreate }
        # Mount the directory, because the runtime recreates its socket each time it starts.
        - name: nri
          hostPath: { path: "/var/run/nri", type: DirectoryOrCreate }
---
# The same pod, for the nodes that cannot enforce. It is never ready there, so in the first DaemonSet it would count
# against maxUnavailable and stall every rollout.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: paddock-cannot-enforce
  namespace: paddock
  labels:
    app.kubernetes.io/name: paddock
    app.kubernetes.io/instance: paddock
spec:
  selector:
    matchLabels:
      app.kubernetes.io/instance: paddock-cannot-enforce
      app.kubernetes.io/name: paddock
  minReadySeconds: 10
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 100%
      maxSurge: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: paddock-cannot-enforce
        app.kubernetes.io/name: paddock
      annotations:
        # If the runtime requires the NRI plugin, this pod must still start without it.
        paddock.internal/may-start-without-nri: "true"
    spec:
      serviceAccountName: paddock
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: system-node-critical
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: kubernetes.io/arch
                operator: In
                values:
                - amd64
                - arm64
              - key: paddock.internal/cannot-enforce
                operator: Exists
      tolerations:
        - { key: "paddock.internal/not-enforcing", operator: Exists }
        - operator: Exists
      # The BPF programs report the node's pids, and the daemon needs the node's addresses in order to refuse them.
      hostPID: true
      hostNetwork: true
      # This makes `resolvers: auto` find the cluster's DNS servers.
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: paddock
          image: "registry.example.org/paddock:0.2.0"
          imagePullPolicy: IfNotPresent
          # If it exits with an error, `kubectl describe` shows the cause.
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - daemon
            - --kubernetes-node=$(NODE_NAME)
            - --listen=[::]:9744
            - --cannot-enforce-label=paddock.internal/cannot-enforce
            - --nri-socket=/run/nri/nri.sock
            - "--nri-gate=/var/lib/paddock"
            - "--nri-plugin-dir=/opt/nri/plugins"
          env:
            - name: NODE_NAME
              valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
          ports:
            - { name: http, containerPort: 9744 }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            failureThreshold: 30
            periodSeconds: 10
            timeoutSeconds: 10
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            failureThreshold: 12
            periodSeconds: 10
            timeoutSeconds: 10
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 10
            timeoutSeconds: 10
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 20m
              memory: 128Mi
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            # The self-test must see Paddock's own hooks refuse each operation, so no profile may refuse it first.
            seccompProfile: { type: Unconfined }
            appArmorProfile: { type: Unconfined }
            seLinuxOptions: { type: spc_t }
            capabilities:
              drop: [ALL]
              add:
                - BPF # Loading the BPF programs and their maps.
                - PERFMON # The programs' reads of kernel memory, and the tracing hooks.
                - NET_ADMIN # The network hooks, and gVisor's tc filters.
                - SYS_ADMIN # Entering the host's cgroup namespace, and creating the self-test's namespaces.
                - SYS_CHROOT # Mounting a BPF file system on a node that is a container, as on kind. It is then dropped.
                - SYS_PTRACE # Reading other processes' entries in /proc.
                - DAC_OVERRIDE # Creating the self-test's cgroup in the root cgroup, whose mode allows no writes.
                - NET_RAW # The self-test's raw socket.
          volumeMounts:
            - { name: bpf, mountPath: /sys/fs/bpf }
            - { name: cgroup, mountPath: /sys/fs/cgroup }
            - { name: run, mountPath: /run/paddock }
            - { name: state, mountPath: /var/lib/paddock }
            - { name: trust, mountPath: /run/paddock-trust }
            - { name: nri, mountPath: /run/nri, readOnly: true }
      volumes:
        # The BPF pins, which keep enforcement on while the pod is not running.
        - name: bpf
          hostPath: { path: /sys/fs/bpf, type: Directory }
        # For finding and freezing sandboxes, and for the self-test.
        - name: cgroup
          hostPath: { path: /sys/fs/cgroup, type: Directory }
        # The lock that allows only one daemon per node, and the socket that `paddock hook` uses.
        - name: run
          hostPath: { path: /run/paddock, type: DirectoryOrCreate }
        # The journal, the last good policies, and the labels that confined each pod.
        - name: state
          hostPath: { path: "/var/lib/paddock", type: DirectoryOrCreate }
        # The proxy's CA certificate and `paddock why`, which the runtime mounts from here into matched pods.
        - name: trust
          hostPath: { path: /run/paddock-trust, type: DirectoryOrCreate }
        # Mount the directory, because the runtime recreates its socket each time it starts.
        - name: nri
          hostPath: { path: "/var/run/nri", type: DirectoryOrCreate }
---
# The gate holds the containers of matched pods while the daemon is away, so it must not share the daemon's pod.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: paddock-gate
  namespace: paddock
  labels:
    app.kubernetes.io/name: paddock
    app.kubernetes.io/instance: paddock
spec:
  selector:
    matchLabels:
      app.kubernetes.io/component: gate
      app.kubernetes.io/instance: paddock-gate
      app.kubernetes.io/name: paddock
  minReadySeconds: 10
  updateStrategy:
    type: RollingUpdate
    # A node's old gate stops only once its new one is ready.
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/component: gate
        app.kubernetes.io/instance: paddock-gate
        app.kubernetes.io/name: paddock
      annotations:
        # If the runtime requires the NRI plugin, this pod must still start without it.
        paddock.internal/may-start-without-nri: "true"
    spec:
      serviceAccountName: paddock
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: system-node-critical
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: kubernetes.io/arch
                operator: In
                values:
                - amd64
                - arm64
      tolerations:
        - { key: "paddock.internal/not-enforcing", operator: Exists }
        - operator: Exists
      # It must start before the network plugin does.
      hostNetwork: true
      containers:
        - name: gate
          image: "registry.example.org/paddock:0.2.0"
          imagePullPolicy: IfNotPresent
          # If it exits with an error, `kubectl describe` shows the cause.
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - nri-gate
            - --kubernetes-node=$(NODE_NAME)
            - "--nri-socket=/run/nri/nri.sock"
          env:
            - name: NODE_NAME
              valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
          # It is ready once it has listed the pods and the policies, and the runtime has accepted it. Two gates share a
          # node's ports, so the probe is a command. A gate that is not ready still holds pods, and must not be killed.
          startupProbe:
            exec: { command: [paddock, nri-gate, --probe] }
            periodSeconds: 5
            timeoutSeconds: 30
            failureThreshold: 1000000
          resources:
            limits:
              memory: 128Mi
            requests:
              cpu: 10m
              memory: 16Mi
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            seLinuxOptions: { type: spc_t }
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: nri, mountPath: /run/nri, readOnly: true }
            - { name: state, mountPath: /var/lib/paddock/kubernetes }
            - { name: ready, mountPath: /run/gate }
      volumes:
        - name: ready
          emptyDir: { medium: Memory }
        - name: nri
          hostPath: { path: "/var/run/nri", type: DirectoryOrCreate }
        # Which pods the policies match, and the lock that shows the daemon that a gate is connected.
        - name: state
          hostPath: { path: "/var/lib/paddock/kubernetes", type: DirectoryOrCreate }
---
# RBAC lets each daemon patch every node. This keeps a compromised node from using that against the others.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: paddock
spec:
  matchConstraints:
    resourceRules:
      - { apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE] }
  matchConditions:
    - name: by-paddock
      expression: request.userInfo.username == 'system:serviceaccount:paddock:paddock'
  validations:
    - message: Paddock may change only its own node
      expression: >-
        request.userInfo.extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]
    - message: Paddock may change no labels but paddock.internal/cannot-enforce
      expression: >-
        [object, oldObject].all(node, node.metadata.?labels.orValue({}).all(key,
        key == 'paddock.internal/cannot-enforce' || object.metadata.?labels[?key] == oldObject.metadata.?labels[?key]))
    - message: Paddock may change no annotations but paddock.internal/cannot-enforce
      expression: >-
        [object, oldObject].all(node, node.metadata.?annotations.orValue({}).all(key,
        key == 'paddock.internal/cannot-enforce' || object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key]))
    - message: Paddock may change no taints, except to remove its start-up taint
      expression: >-
        object.spec.?taints == oldObject.spec.?taints || object.spec.?taints.orValue([]) ==
        oldObject.spec.?taints.orValue([]).filter(taint, taint.key != 'paddock.internal/not-enforcing')
    - message: Paddock may not change whether a node is schedulable, or when it is deleted
      expression: >-
        object.spec.?unschedulable == oldObject.spec.?unschedulable &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: paddock
spec:
  policyName: paddock
  validationActions: [Deny]
