{{- if and .Values.nri.enabled (not .Values.unload) }}
{{- $name := print (trunc 58 .Release.Name) "-gate" }}
{{- $selector := dict "app.kubernetes.io/name" "paddock" "app.kubernetes.io/instance" $name "app.kubernetes.io/component" "gate" -}}
# The gate holds the containers of matched pods while the daemon is away, so it must not share the daemon's pod.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "paddock.metadata" (list . $name) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  minReadySeconds: {{ .Values.minReadySeconds }}
  updateStrategy:
    type: RollingUpdate
    # A node's old gate stops only once its new one runs.
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: {{ .Values.maxUnavailable }}
  template:
    {{- include "paddock.pod" (list . $selector list) | nindent 4 }}
      # It must start before the network plugin does.
      hostNetwork: true
      containers:
        - name: gate
          {{- include "paddock.image" . | nindent 10 }}
          args: [nri-gate, {{ print "--nri-socket=/run/nri/" (base .Values.nri.socket) | quote }}]
          resources:
            {{- dig "gateResources" dict .Values.nri | toYaml | nindent 12 }}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            seLinuxOptions: { type: spc_t }
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: nri, mountPath: /run/nri, readOnly: true }
            - { name: state, mountPath: /var/lib/paddock/kubernetes }
      volumes:
        - name: nri
          hostPath: { path: {{ dir .Values.nri.socket | quote }}, type: DirectoryOrCreate }
        # Which pods the policies match, and the lock that shows the daemon that a gate is connected.
        - name: state
          hostPath: { path: {{ print .Values.stateDir "/kubernetes" | quote }}, type: DirectoryOrCreate }
{{- end }}
