{{/* The daemon does not confine pods that have this name label in its own namespace. */}}
{{- define "paddock.selector" -}}
app.kubernetes.io/name: paddock
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{/* The key of the label and the annotation that a daemon gives its node if that cannot enforce. */}}
{{- define "paddock.cannotEnforceKey" -}}
paddock.internal/cannot-enforce
{{- end }}

{{/* The name and the instance label of the DaemonSet for those nodes. A label has at most 63 characters. */}}
{{- define "paddock.cannotEnforceName" -}}
{{ trunc 48 .Release.Name }}-cannot-enforce
{{- end }}

{{/*
The user's affinity, narrowed to the image's architectures. Takes a list of the root context and any further
requirements. A node must satisfy only one term, so each term gets them all.
*/}}
{{- define "paddock.affinity" -}}
{{- $affinity := deepCopy ((first .).Values.affinity | default dict) }}
{{- $ours := prepend (rest .) (dict "key" "kubernetes.io/arch" "operator" "In" "values" (list "amd64" "arm64")) }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $terms := dig "nodeAffinity" $required "nodeSelectorTerms" list $affinity | default (list dict) }}
{{- range $terms }}{{ $_ := set . "matchExpressions" (concat (.matchExpressions | default list) $ours) }}{{ end }}
{{- mergeOverwrite $affinity (dict "nodeAffinity" (dict $required (dict "nodeSelectorTerms" $terms))) | toYaml }}
{{- end }}

{{/* An object's metadata. Takes a list of the root context, the name, and any extra labels. */}}
{{- define "paddock.metadata" -}}
{{- $root := index . 0 -}}
name: {{ index . 1 }}
namespace: {{ $root.Release.Namespace }}
labels:
  {{- include "paddock.selector" $root | nindent 2 }}
  {{- range slice . 2 }}{{ with . }}{{ toYaml . | nindent 2 }}{{ end }}{{ end }}
{{- end }}

{{/*
The start of a pod template: its metadata, and where it runs. Takes a list of the root context, the pod's selector, and
the requirements that its nodes must meet.
*/}}
{{- define "paddock.pod" -}}
{{- $selector := index . 1 }}
{{- $requirements := index . 2 }}
{{- with first . -}}
metadata:
  labels:
    {{- toYaml $selector | nindent 4 }}
    {{- with .Values.podLabels }}{{ toYaml . | nindent 4 }}{{ end }}
  annotations:
    # If the runtime requires the NRI plugin, this pod must still start without it.
    paddock.internal/may-start-without-nri: "true"
    {{- with .Values.podAnnotations }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  serviceAccountName: {{ .Release.Name }}
  enableServiceLinks: false
  {{- range $key, $value := pick .Values "priorityClassName" "imagePullSecrets" "nodeSelector" }}
  {{- with $value }}{{ dict $key . | toYaml | nindent 2 }}{{ end }}
  {{- end }}
  affinity:
    {{- include "paddock.affinity" (prepend $requirements .) | nindent 4 }}
  tolerations:
    - { key: {{ .Values.startupTaint.key | quote }}, operator: Exists }
    {{- with .Values.tolerations }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
{{- end }}

{{- define "paddock.image" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
# If it exits with an error, `kubectl describe` shows the cause.
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* The privileges and mounts that a container needs to load or unload the node's BPF programs. */}}
{{- define "paddock.access" -}}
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
{{- end }}

{{/* The volume of the policy files. Takes a list of the root context, and whether a ConfigMap may be missing. */}}
{{- define "paddock.policyVolume" -}}
{{- $root := first . }}
{{- $isOptional := last . -}}
- name: policies
  projected:
    sources:
      {{- if $root.Values.policies }}
      - configMap: { name: {{ $root.Release.Name }}-policies }
      {{- end }}
      {{- range $root.Values.policyConfigMaps }}
      - configMap: { name: {{ quote . }}{{ if $isOptional }}, optional: true{{ end }} }
      {{- end }}
{{- end }}
