# Prometheus rules. They expect the labels job, node and role, which the PodMonitor sets.
groups:
  - name: tombolo
    rules:
      - alert: TomboloMemberUnreachable
        expr: tombolo_member_reached < 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No tunnel to {{ $labels.member }} works. Run tombolo diagnose."
      - alert: TomboloTunnelDown
        expr: tombolo_tunnel_up < 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The tunnel from {{ $labels.node }} to slot {{ $labels.remote_slot }} of {{ $labels.member }} is down. Run tombolo diagnose."
      - alert: TomboloTunnelLossy
        expr: tombolo_tunnel_loss_ratio > 0.02
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The tunnel from {{ $labels.member }} to {{ $labels.node }} loses {{ $value | humanizePercentage }} of its probes. Run tombolo diagnose."
      - alert: TomboloTunnelsFlapping
        expr: increase(tombolo_tunnel_changes_total{change="Down"}[15m]) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The tunnels of {{ $labels.node }} keep failing. Run tombolo diagnose."
      - alert: TomboloNodeCutOff
        expr: tombolo_node_gateways{answering="true"} < 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No gateway answers {{ $labels.node }}. Run tombolo diagnose."
      - alert: TomboloNodesSilent
        expr: tombolo_silent_nodes > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "No probes pass between the gateway {{ $labels.node }} and {{ $value }} nodes. Run tombolo diagnose."
      - alert: TomboloDaemonNotReady
        expr: tombolo_ready < 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} on {{ $labels.node }} is not ready. Run tombolo diagnose."
      - alert: TomboloDaemonSilent
        expr: up{job="tombolo"} < 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} on {{ $labels.node }} cannot be scraped. Run tombolo diagnose."
      - alert: TomboloNoLeader
        expr: (sum(tombolo_leader) or vector(0)) < 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No controller leads. Run tombolo diagnose."
      - alert: TomboloConditionFalse
        expr: tombolo_condition < 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The condition {{ $labels.condition }} of the LocalCluster is false. Run tombolo diagnose."
      - alert: TomboloCredentialExpiring
        expr: tombolo_credential_expiry_timestamp_seconds - time() < 14400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The credential for the broker runs out in {{ $value | humanizeDuration }}. Run tombolo diagnose."
