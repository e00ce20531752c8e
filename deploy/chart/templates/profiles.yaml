{{- with .Values.profiles -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "paddock.metadata" (list $ (print $.Release.Name "-profiles")) | nindent 2 }}
data:
  {{- range $name, $profile := . }}
  {{ quote $name }}: {{ kindIs "string" $profile | ternary $profile (toPrettyJson $profile) | toJson }}
  {{- end }}
{{- end }}
