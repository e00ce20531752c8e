{{/* The daemon spares the pods that have this name in its own namespace. */}}
{{- define "paddock.selector" -}}
app.kubernetes.io/name: paddock
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{/* Takes the root, the name, and any more labels. */}}
{{- define "paddock.metadata" -}}
{{- $root := index . 0 -}}
name: {{ index . 1 }}
namespace: {{ $root.Release.Namespace }}
labels:
  {{- include "paddock.selector" $root | nindent 2 }}
  {{- range slice . 2 }}{{ with . }}{{ toYaml . | nindent 2 }}{{ end }}{{ end }}
{{- end }}

{{- define "paddock.image" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* What a container needs to change the node's programs. */}}
{{- define "paddock.access" -}}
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
{{- end }}
