# Made from deploy/chart by `cargo xtask generate`.
apiVersion: v1
kind: Namespace
metadata:
  name: paddock
  labels: { pod-security.kubernetes.io/enforce: privileged }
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
                description: Where an editor finds this schema.
                nullable: true
                type: string
              credentials:
                description: Secrets that the proxy adds to requests.
                items:
                  nullable: true
                  properties:
                    env:
                      description: A variable to hold the placeholder.
                      nullable: true
                      type: string
                    file:
                      description: Holds the secret, for root alone.
                      nullable: true
                      type: string
                    header:
                      description: Left out, `Authorization`.
                      nullable: true
                      type: string
                    host:
                      description: The one host that gets the secret.
                      nullable: true
                      type: string
                    ports:
                      description: Left out, 443.
                      items:
                        nullable: true
                        x-kubernetes-preserve-unknown-fields: true
                      minItems: 1
                      nullable: true
                      type: array
                    scheme:
                      description: A word before the secret, such as `Bearer`.
                      nullable: true
                      type: string
                    username:
                      description: Makes the secret the password of basic authentication.
                      nullable: true
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - host
                  - file
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                nullable: true
                type: array
              files:
                nullable: true
                properties:
                  allowRead:
                    description: Makes a default secret readable.
                    items:
                      nullable: true
                      type: string
                    nullable: true
                    type: array
                  mode:
                    enum:
                    - enforce
                    - audit
                    - null
                    nullable: true
                    type: string
                  read:
                    description: What may be read, although it is in a home directory
                      or `readDefault` is `deny`.
                    items:
                      nullable: true
                      type: string
                    nullable: true
                    type: array
                  readDefault:
                    description: '`deny` closes everything but `read`, `write` and
                      the system''s directories.'
                    enum:
                    - allow
                    - deny
                    - null
                    nullable: true
                    type: string
                  readOnly:
                    description: Exceptions inside those. A leading `**/` matches
                      at any depth.
                    items:
                      nullable: true
                      type: string
                    nullable: true
                    type: array
                  secret:
                    description: Neither readable nor writable.
                    items:
                      nullable: true
                      type: string
                    nullable: true
                    type: array
                  use:
                    description: Ready-made lists.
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
                    description: What may be read and changed. A component may have
                      one `*`.
                    items:
                      nullable: true
                      type: string
                    nullable: true
                    type: array
                type: object
                x-kubernetes-preserve-unknown-fields: true
              handOverTo:
                description: The policies that a change of its labels may move a pod
                  to.
                items:
                  nullable: true
                  x-kubernetes-preserve-unknown-fields: true
                nullable: true
                type: array
              match:
                description: 'What it confines: any of these.'
                items:
                  nullable: true
                  properties:
                    cgroup:
                      description: A path below the cgroup v2 root. A final `*` makes
                        each child a sandbox.
                      nullable: true
                      type: string
                    container:
                      description: Containers of Docker or Podman for which all the
                        given parts hold.
                      nullable: true
                      properties:
                        image:
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                        labels:
                          additionalProperties:
                            nullable: true
                            x-kubernetes-preserve-unknown-fields: true
                          nullable: true
                          type: object
                        name:
                          description: '`*` stands for any text, and `?` for one character.'
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    pod:
                      description: Pods of Kubernetes for which all the given parts
                        hold.
                      nullable: true
                      properties:
                        labels:
                          additionalProperties:
                            nullable: true
                            x-kubernetes-preserve-unknown-fields: true
                          nullable: true
                          type: object
                        matchExpressions:
                          description: As in a label selector of Kubernetes.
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
                                description: For `In` and `NotIn`.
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
                        namespace:
                          description: '`*` stands for any text. A `kube-` namespace
                            is matched only by its exact name.'
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                nullable: true
                type: array
              mode:
                description: '`audit` reports what `enforce` would stop.'
                enum:
                - enforce
                - audit
                - null
                nullable: true
                type: string
              name:
                description: 1 to 63 letters, digits, `-`, `_` or `.`.
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
              network:
                nullable: true
                properties:
                  allow:
                    items:
                      nullable: true
                      properties:
                        cidr:
                          description: A prefix, or one address.
                          nullable: true
                          type: string
                        host:
                          description: A name, or with `*.` before it every name below
                            it.
                          nullable: true
                          type: string
                        methods:
                          description: Left out, all.
                          items:
                            nullable: true
                            type: string
                          minItems: 1
                          nullable: true
                          type: array
                        paths:
                          description: Each covers all below it. Left out, all.
                          items:
                            nullable: true
                            type: string
                          minItems: 1
                          nullable: true
                          type: array
                        ports:
                          description: Numbers, or ranges such as 8000-8100. Left
                            out, all.
                          items:
                            nullable: true
                            x-kubernetes-preserve-unknown-fields: true
                          minItems: 1
                          nullable: true
                          type: array
                        protocol:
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
                          description: Only through the proxy, which checks the name.
                          nullable: true
                          type: boolean
                        within:
                          description: The prefixes that the name may lead to. Left
                            out, only public addresses.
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
                    description: '`deny` allows only the list, and `public` also every
                      public address.'
                    enum:
                    - deny
                    - public
                    - null
                    nullable: true
                    type: string
                  deny:
                    items:
                      nullable: true
                      properties:
                        cidr:
                          description: A prefix, or one address.
                          nullable: true
                          type: string
                        host:
                          description: A name, or with `*.` before it every name below
                            it.
                          nullable: true
                          type: string
                        methods:
                          description: Left out, all.
                          items:
                            nullable: true
                            type: string
                          minItems: 1
                          nullable: true
                          type: array
                        paths:
                          description: Each covers all below it. Left out, all.
                          items:
                            nullable: true
                            type: string
                          minItems: 1
                          nullable: true
                          type: array
                        ports:
                          description: Numbers, or ranges such as 8000-8100. Left
                            out, all.
                          items:
                            nullable: true
                            x-kubernetes-preserve-unknown-fields: true
                          minItems: 1
                          nullable: true
                          type: array
                        protocol:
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
                          description: Only through the proxy, which checks the name.
                          nullable: true
                          type: boolean
                        within:
                          description: The prefixes that the name may lead to. Left
                            out, only public addresses.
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
                    description: Which queries may leave.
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
                  resolvers:
                    description: The name servers whose answers count.
                    nullable: true
                    x-kubernetes-preserve-unknown-fields: true
                  search:
                    description: Search suffixes that a listed name may be tried with.
                    items:
                      nullable: true
                      type: string
                    nullable: true
                    type: array
                  unixSockets:
                    description: Listeners outside the sandbox that it may reach,
                      by path or `@name`.
                    items:
                      nullable: true
                      type: string
                    nullable: true
                    type: array
                type: object
                x-kubernetes-preserve-unknown-fields: true
              priority:
                description: Among the policies that match one cgroup, the highest
                  wins.
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
              process:
                nullable: true
                properties:
                  forksPerSecond:
                    nullable: true
                    x-kubernetes-preserve-unknown-fields: true
                  maxProcesses:
                    description: Live processes; threads do not count.
                    nullable: true
                    x-kubernetes-preserve-unknown-fields: true
                  maxThreads:
                    description: Live threads of all its processes.
                    nullable: true
                    x-kubernetes-preserve-unknown-fields: true
                  mode:
                    enum:
                    - enforce
                    - audit
                    - null
                    nullable: true
                    type: string
                  mount:
                    description: '`nested` allows mounting in a user namespace of
                      its own.'
                    enum:
                    - deny
                    - nested
                    - null
                    nullable: true
                    type: string
                  ptrace:
                    description: '`inside` allows tracing within the sandbox.'
                    enum:
                    - deny
                    - inside
                    - null
                    nullable: true
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              record:
                description: Which allowed activity the journal keeps. Violations
                  are always recorded.
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
              respond:
                description: What to do to a sandbox that makes violations.
                items:
                  nullable: true
                  properties:
                    count:
                      description: How many of them it takes. Left out, 1.
                      nullable: true
                      x-kubernetes-preserve-unknown-fields: true
                    do:
                      enum:
                      - freeze
                      - isolate
                      - kill
                      nullable: true
                      type: string
                    when:
                      description: Which violations count. Left out, all that were
                        stopped, but for noise.
                      nullable: true
                      properties:
                        action:
                          description: Left out, denied.
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                        control:
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                        reason:
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                        severity:
                          description: Left out, all but noise.
                          nullable: true
                          x-kubernetes-preserve-unknown-fields: true
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    within:
                      description: In how short a time, such as 30s. Left out, 1m.
                      nullable: true
                      type: string
                  required:
                  - do
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                nullable: true
                type: array
              version:
                description: The version of this format.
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
                      description: What is wrong, or doubtful.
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
                      description: Accepted.
                      type: string
                  type: object
                type: array
              lastGood:
                description: What is in force while the spec is invalid, on nodes
                  that join meanwhile too.
                properties:
                  generation:
                    type: integer
                  spec:
                    description: As JSON.
                    type: string
                type: object
              node:
                description: The node that reported it.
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
  # A daemon asks only for its node's, which a role cannot say.
  - { apiGroups: [""], resources: [pods], verbs: [list, watch] }
  - { apiGroups: [paddock.internal], resources: [sandboxpolicies], verbs: [list, watch] }
  - { apiGroups: [paddock.internal], resources: [sandboxpolicies/status], verbs: [patch] }
  # The API server's own addresses, which may be public ones.
  - { apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [list, watch] }
  - { apiGroups: [""], resources: [events], verbs: [create] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: paddock
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: paddock }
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
      app.kubernetes.io/name: paddock
      app.kubernetes.io/instance: paddock
  minReadySeconds: 10
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 10%
      maxSurge: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: paddock
        app.kubernetes.io/instance: paddock
      annotations:
        # For a runtime that requires the plugin: this pod is what brings it.
        paddock.internal/may-start-without-nri: "true"
    spec:
      serviceAccountName: paddock
      # The kernel's process ids are the node's, and so are the addresses to refuse.
      hostPID: true
      hostNetwork: true
      # `resolvers: auto` then gives the cluster's DNS.
      dnsPolicy: ClusterFirstWithHostNet
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: system-node-critical
      tolerations:
        - { key: "paddock.internal/not-enforcing", operator: Exists }
        - operator: Exists
      containers:
        - name: paddock
          image: "registry.example.org/paddock:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - daemon
            - --kubernetes-node=$(NODE_NAME)
            - --listen=0.0.0.0:9744
            - --nri-socket=/run/nri/nri.sock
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
            # The proof must see Paddock's own hooks refuse each act, so no profile may refuse it first.
            seccompProfile: { type: Unconfined }
            appArmorProfile: { type: Unconfined }
            seLinuxOptions: { type: spc_t }
            capabilities:
              drop: [ALL]
              add:
                - BPF # Loading the programs and their maps.
                - PERFMON # Their reads of kernel memory, and the tracing hooks.
                - NET_ADMIN # The network hooks, and gVisor's filters.
                - SYS_ADMIN # The host's cgroup namespace, and the proof's own namespaces.
                - SYS_PTRACE # Other processes' entries in /proc.
                - DAC_OVERRIDE # Making the proof's cgroup below the root, which nobody may write.
                - NET_RAW # The proof's raw socket.
          volumeMounts:
            - { name: bpf, mountPath: /sys/fs/bpf }
            - { name: cgroup, mountPath: /sys/fs/cgroup }
            - { name: run, mountPath: /run/paddock }
            - { name: state, mountPath: /var/lib/paddock }
            - { name: trust, mountPath: /run/paddock-trust }
            - { name: nri, mountPath: /run/nri, readOnly: true }
      volumes:
        # The pins, which keep enforcement on while there is no pod.
        - name: bpf
          hostPath: { path: /sys/fs/bpf, type: Directory }
        # Finding sandboxes, freezing them, and the proof.
        - name: cgroup
          hostPath: { path: /sys/fs/cgroup, type: Directory }
        # The lock that keeps a node to one daemon, and the socket of `paddock hook`.
        - name: run
          hostPath: { path: /run/paddock, type: DirectoryOrCreate }
        # The journal, the last good policies, and the labels that confined each pod.
        - name: state
          hostPath: { path: "/var/lib/paddock", type: DirectoryOrCreate }
        - name: trust
          emptyDir: { medium: Memory, sizeLimit: 4Mi }
        # The folder, as the runtime makes its socket anew at each start.
        - name: nri
          hostPath: { path: "/var/run/nri", type: DirectoryOrCreate }
