{{/* An IPv4 range as JSON numbers. It fails on one that no member could read. */}}
{{- define "tombolo.parseRange" -}}
{{- $byte := "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])" }}
{{- if not (regexMatch (printf "^(%s\\.){3}%s/(3[0-2]|[12]?[0-9])$" $byte $byte) .) }}
  {{- fail (printf "%q is not an address range: write it like 248.1.0.0/16" .) }}
{{- end }}
{{- $parts := splitList "/" . }}
{{- $first := 0 }}
{{- range splitList "." (first $parts) }}{{ $first = add (mul $first 256) (atoi .) }}{{ end }}
{{- $size := 1 }}
{{- range until (sub 32 (atoi (last $parts)) | int) }}{{ $size = mul $size 2 }}{{ end }}
{{- if mod $first $size }}
  {{- fail (printf "%s has host bits set: write the range's first address" .) }}
{{- end }}
{{- dict "first" $first "size" $size | toJson }}
{{- end }}

{{/* It fails on an IPv6 range that no member could read. */}}
{{- define "tombolo.checkIPv6Range" -}}
{{- if not (regexMatch "^([0-9a-fA-F]{1,4}:){1,7}:/(12[0-8]|1[01][0-9]|[1-9]?[0-9])$" .) }}
  {{- fail (printf "write the IPv6 range %q so that its address ends in two colons, like fd74:6f6d:8001::/48" .) }}
{{- end }}
{{- $parts := splitList "::/" . }}
{{- range $at, $group := splitList ":" (first $parts) }}
  {{- $size := 1 }}
  {{- range until (sub (mul 16 (add1 $at)) (atoi (last $parts)) | min 16 | max 0 | int) }}{{ $size = mul $size 2 }}{{ end }}
  {{- if mod (int (printf "0x%s" $group)) $size }}
    {{- fail (printf "%s has host bits set: write the range's first address" $) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* A member's block of a pool, as `tombolo invite` would cut it. Takes a dict of pool, size, prefix, index and name. */}}
{{- define "tombolo.block" -}}
{{- $pool := include "tombolo.parseRange" .pool | fromJson }}
{{- if gt (mul (add1 .index) .size) (int64 $pool.size) }}
  {{- fail (printf "the pool %s has no room for %s's index %d: lower the index, or widen the pool" .pool .name .index) }}
{{- end }}
{{- $first := add (int64 $pool.first) (mul .index .size) }}
{{- printf "%d.%d.%d.0/%d" (div $first 16777216) (mod (div $first 65536) 256) (mod (div $first 256) 256) .prefix }}
{{- end }}
