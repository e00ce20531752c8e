{{/*
A DaemonSet of Paddock. Takes a dictionary of the `root` context, its `name`, its `maxUnavailable`, and the `requirements`
that its nodes must meet.
*/}}
{{- define "paddock.daemonSet" -}}
{{- $set := . }}
{{- $selector := dict "app.kubernetes.io/name" "paddock" "app.kubernetes.io/instance" .name }}
{{- with .root }}
{{- $hasFiles := or .Values.policies .Values.policyConfigMaps }}
{{- $pluginDir := dig "pluginDir" "/opt/nri/plugins" .Values.nri -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "paddock.metadata" (list . $set.name) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  minReadySeconds: {{ .Values.minReadySeconds }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ $set.maxUnavailable }}
      maxSurge: 0
  template:
    {{- include "paddock.pod" (list . $selector $set.requirements) | nindent 4 }}
      # The BPF programs report the node's pids, and the daemon needs the node's addresses in order to refuse them.
      hostPID: true
      hostNetwork: true
      # This makes `resolvers: auto` find the cluster's DNS servers.
      dnsPolicy: ClusterFirstWithHostNet
      {{- if .Values.unload }}
      # The pod is ready only once this has succeeded.
      initContainers:
        - name: unload
          {{- include "paddock.image" . | nindent 10 }}
          args: [unload{{ with $pluginDir }}, {{ print "--nri-plugin-dir=" . | quote }}{{ end }}]
          {{- include "paddock.access" . | nindent 10 }}
      containers:
        - name: unloaded
          {{- include "paddock.image" . | nindent 10 }}
          args: [idle]
          securityContext: { runAsUser: 65534, readOnlyRootFilesystem: true, capabilities: { drop: [ALL] } }
      {{- else }}
      containers:
        - name: paddock
          {{- include "paddock.image" . | nindent 10 }}
          args:
            - daemon
            - --kubernetes-node=$(NODE_NAME)
            - --listen={{ .Values.listen.address }}:{{ .Values.listen.port }}
            - --cannot-enforce-label={{ include "paddock.cannotEnforceKey" . }}
            {{- if $hasFiles }}
            - --policy=/etc/paddock/policies
            {{- end }}
            {{- if .Values.nri.enabled }}
            - --nri-socket=/run/nri/{{ base .Values.nri.socket }}
            - {{ print "--nri-gate=" .Values.stateDir | quote }}
            {{- with $pluginDir }}
            - {{ print "--nri-plugin-dir=" . | quote }}
            {{- end }}
            {{- end }}
            {{- if .Values.startupTaint.enabled }}
            - --startup-taint={{ .Values.startupTaint.key }}
            {{- end }}
            {{- with .Values.pageTokenKey }}
            - --page-token-file=/etc/paddock/secrets/{{ . }}
            {{- end }}
            {{- with .Values.upstreamProxy }}
            {{- with .url }}
            - {{ print "--upstream-proxy=" . | quote }}
            {{- end }}
            {{- with .authKey }}
            - --upstream-proxy-auth=/etc/paddock/secrets/{{ . }}
            {{- end }}
            {{- range .noProxy }}
            - {{ print "--upstream-no-proxy=" . | quote }}
            {{- end }}
            {{- if .resolves }}
            - --upstream-proxy-resolves
            {{- end }}
            {{- end }}
            {{- range .Values.clusterNetworks }}
            - {{ print "--cluster-network=" . | quote }}
            {{- end }}
            {{- range .Values.runtimes }}
            - {{ print "--runtime=" . | quote }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
            {{- with .Values.caKey }}
            - { name: SSL_CERT_FILE, value: /etc/paddock/secrets/{{ . }} }
            {{- end }}
          ports:
            - { name: http, containerPort: {{ .Values.listen.port }} }
          {{- with .Values.probes }}
          {{- $timing := pick . "periodSeconds" "timeoutSeconds" }}
          startupProbe:
            httpGet: { path: /healthz, port: http }
            failureThreshold: {{ .startupFailures }}
            {{- toYaml $timing | nindent 12 }}
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            failureThreshold: {{ .livenessFailures }}
            {{- toYaml $timing | nindent 12 }}
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            {{- toYaml $timing | nindent 12 }}
          {{- end }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          {{- include "paddock.access" . | nindent 10 }}
            - { name: state, mountPath: /var/lib/paddock }
            - { name: trust, mountPath: /run/paddock-trust }
            {{- if .Values.nri.enabled }}
            - { name: nri, mountPath: /run/nri, readOnly: true }
            {{- end }}
            {{- if $hasFiles }}
            - { name: policies, mountPath: /etc/paddock/policies, readOnly: true }
            {{- end }}
            {{- if .Values.profiles }}
            - { name: profiles, mountPath: /etc/paddock/profiles, readOnly: true }
            {{- end }}
            {{- if .Values.secret }}
            - { name: secrets, mountPath: /etc/paddock/secrets, readOnly: true }
            {{- end }}
      {{- end }}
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
        {{- if not .Values.unload }}
        # The journal, the last good policies, and the labels that confined each pod.
        - name: state
          hostPath: { path: {{ quote .Values.stateDir }}, type: DirectoryOrCreate }
        # The proxy's CA certificate and `paddock why`, which the runtime mounts from here into matched pods.
        - name: trust
          hostPath: { path: /run/paddock-trust, type: DirectoryOrCreate }
        {{- if .Values.nri.enabled }}
        # Mount the directory, because the runtime recreates its socket each time it starts.
        - name: nri
          hostPath: { path: {{ dir .Values.nri.socket | quote }}, type: DirectoryOrCreate }
        {{- end }}
        {{- if $hasFiles }}
        {{- include "paddock.policyVolume" (list . false) | nindent 8 }}
        {{- end }}
        {{- if .Values.profiles }}
        - name: profiles
          configMap: { name: {{ .Release.Name }}-profiles }
        {{- end }}
        {{- with .Values.secret }}
        - name: secrets
          secret: { secretName: {{ quote . }}, defaultMode: 256 }
        {{- end }}
        {{- end }}
{{- end }}
{{- end }}
