{{- with .Values.policies -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "paddock.metadata" (list $ (print $.Release.Name "-policies")) | nindent 2 }}
data:
  {{- range $name, $policy := . }}
  {{ quote $name }}: {{ kindIs "string" $policy | ternary $policy (toPrettyJson $policy) | toJson }}
  {{- end }}
{{- end }}
