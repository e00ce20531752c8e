{{- if and .Values.pageTokenKey (not .Values.secret) }}{{ fail "pageTokenKey names a key of `secret`, which is not set" }}{{ end }}
{{- if and .Values.caKey (not .Values.secret) }}{{ fail "caKey names a key of `secret`, which is not set" }}{{ end }}
{{- with .Values.upstreamProxy }}
{{- if and .authKey (not $.Values.secret) }}{{ fail "upstreamProxy.authKey names a key of `secret`, which is not set" }}{{ end }}
{{- if and (or .authKey .noProxy .resolves) (not .url) }}{{ fail "upstreamProxy.url is not set" }}{{ end }}
{{- if contains "@" (.url | default "") }}{{ fail "upstreamProxy.url must hold no login; put that in `secret`, and set upstreamProxy.authKey" }}{{ end }}
{{- end }}
{{- if .Values.unload }}
{{- include "paddock.daemonSet" (dict "root" . "name" .Release.Name "maxUnavailable" "100%" "requirements" list) }}
{{- else }}
{{- $key := include "paddock.cannotEnforceKey" . }}
{{- $able := list (dict "key" $key "operator" "DoesNotExist") }}
{{- $unable := list (dict "key" $key "operator" "Exists") }}
{{- include "paddock.daemonSet" (dict "root" . "name" .Release.Name "maxUnavailable" .Values.maxUnavailable "requirements" $able) }}
---
# The same pod, for the nodes that cannot enforce. It is never ready there, so in the first DaemonSet it would count
# against maxUnavailable and stall every rollout.
{{ include "paddock.daemonSet" (dict "root" . "name" (include "paddock.cannotEnforceName" .) "maxUnavailable" "100%" "requirements" $unable) }}
{{- end }}
