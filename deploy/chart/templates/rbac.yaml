apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "paddock.metadata" (list . .Release.Name) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}
rules:
  # Each daemon requests only its own node's pods, but RBAC cannot express that restriction.
  - { apiGroups: [""], resources: [pods], verbs: [list, watch] }
  - { apiGroups: [paddock.internal], resources: [sandboxpolicies], verbs: [list, watch] }
  - { apiGroups: [paddock.internal], resources: [sandboxpolicies/status], verbs: [patch] }
  # The API server's own addresses, which may be public ones.
  - { apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [list, watch] }
  - { apiGroups: [""], resources: [events], verbs: [create] }
  # A ValidatingAdmissionPolicy restricts what a patch may change.
  - { apiGroups: [""], resources: [nodes], verbs: [{{ if .Values.startupTaint.enabled }}get, {{ end }}patch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ .Release.Name }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .Release.Name }} }
subjects:
  - { kind: ServiceAccount, name: {{ .Release.Name }}, namespace: {{ .Release.Namespace }} }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "paddock.metadata" (list . .Release.Name) | nindent 2 }}
rules:
  # On OpenShift, no other built-in SCC admits the pod's capabilities and its SELinux type. Elsewhere this has no effect,
  # so it is always rendered, and manifests that were made without a cluster work on OpenShift too.
  - { apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use] }
  {{- /* An empty `resourceNames` would allow every Secret. */}}
  {{- with .Values.credentialSecrets }}
  # The Secrets that policies may name in `secretKeyRef`, from the chart's `credentialSecrets` value.
  - { apiGroups: [""], resources: [secrets], resourceNames: {{ toJson . }}, verbs: [list, watch] }
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "paddock.metadata" (list . .Release.Name) | nindent 2 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }} }
subjects:
  - { kind: ServiceAccount, name: {{ .Release.Name }}, namespace: {{ .Release.Namespace }} }
