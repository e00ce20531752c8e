{{/* Not in crds/, which an upgrade leaves as it was. */}}
{{- .Files.Get "files/crd.json" | fromJson | toYaml }}
