{{- if and .Values.nri.enabled (not .Values.unload) }}
{{- $name := print (trunc 58 .Release.Name) "-gate" }}
{{- $hasFiles := or .Values.policies .Values.policyConfigMaps }}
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
    # A node's old gate stops only once its new one is ready.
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
          args:
            - nri-gate
            - --kubernetes-node=$(NODE_NAME)
            - {{ print "--nri-socket=/run/nri/" (base .Values.nri.socket) | quote }}
            {{- if $hasFiles }}
            - --policy=/etc/paddock/policies
            {{- end }}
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
            - { name: ready, mountPath: /run/gate }
            {{- if $hasFiles }}
            - { name: policies, mountPath: /etc/paddock/policies, readOnly: true }
            {{- end }}
      volumes:
        - name: ready
          emptyDir: { medium: Memory }
        {{- if $hasFiles }}
        {{- include "paddock.policyVolume" (list . true) | nindent 8 }}
        {{- end }}
        - name: nri
          hostPath: { path: {{ dir .Values.nri.socket | quote }}, type: DirectoryOrCreate }
        # Which pods the policies match, and the lock that shows the daemon that a gate is connected.
        - name: state
          hostPath: { path: {{ print .Values.stateDir "/kubernetes" | quote }}, type: DirectoryOrCreate }
{{- end }}
