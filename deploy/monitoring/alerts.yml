# For one cluster. With several, add their label to each aggregation.
groups:
  - name: gpulease
    rules:
      - alert: GpuleaseNoLeader
        expr: (max(gpulease_is_leader * gpulease_is_ready) or vector(0)) == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "No coordinator leads a quorum. Jobs run on, and nothing starts."

      - alert: GpuleaseHalted
        expr: max(gpulease_is_halted) == 1
        for: 0m
        labels:
          severity: critical
        annotations:
          summary: "The cluster has lost changes, and grants nothing until an admin acts. `gpulease status` says how."

      - alert: GpuleaseCoordinatorDiverged
        expr: gpulease_is_diverged == 1
        for: 0m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} differs from the others, and has stopped serving. `gpulease status` says how to recover it."

      - alert: GpuleaseCoordinatorDown
        expr: up{job="gpulease"} == 0 or gpulease_is_ready == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is down, cut off or catching up."

      - alert: GpuleaseLeaderFlapping
        expr: increase(gpulease_leader_changes_total[15m]) > 6
        for: 0m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has seen many leaders. Look at the network and the disks."

      - alert: GpuleaseSlowDisk
        expr: histogram_quantile(0.99, rate(gpulease_log_sync_seconds_bucket[5m])) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Syncs on {{ $labels.instance }} take over 100 ms."

      - alert: GpuleaseDiskAlmostFull
        expr: gpulease_disk_free_bytes < 2 * 1024 ^ 3
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has under 2 GiB of disk left, and stops when that is gone."

      - alert: GpuleaseCaRotationDue
        expr: max(gpulease_ca_rotation_due) > 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "A coordinator that was removed has the CA's key. `gpulease cluster rotate-ca` replaces it."

      - alert: GpuleaseCertificateExpiring
        expr: gpulease_certificate_left_seconds{certificate="own"} < 86400 or gpulease_certificate_left_seconds{certificate="ca"} < 90 * 86400 or gpulease_certificate_left_seconds{certificate="dashboard"} < 7 * 86400
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "The {{ $labels.certificate }} certificate of {{ $labels.instance }} expires soon."

      - alert: GpuleaseBackupOverdue
        expr: time() - gpulease_backup_timestamp_seconds > 2 * gpulease_backup_interval_seconds
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has missed its backups. Its log says why."

      - alert: GpuleaseUpgradeUnfinished
        expr: gpulease_max_format > gpulease_format
        for: 1d
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is upgraded, and another coordinator or an agent is not."

      - alert: GpuleaseNodesSilent
        expr: max(gpulease_nodes{state="silent"}) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} nodes are silent. `gpulease nodes` lists them."

      - alert: GpuleaseGpusSick
        expr: sum(gpulease_gpus{state="sick"}) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} GPUs are sick. `gpulease health` says why."

      - alert: GpuleaseGpusUnreachable
        expr: sum(gpulease_gpus{state="unreachable"}) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} GPUs cannot be given work. `gpulease nodes` says why."

      - alert: GpuleaseJobsQuiet
        expr: max by (queue) (gpulease_queue_quiet{parent=""}) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} jobs in the queue {{ $labels.queue }} make no progress, and may have hung. `gpulease ls` marks them as quiet."

      - alert: GpuleaseSparesUsedUp
        expr: max by (pool) (gpulease_spare_nodes{pool!="",state="ready"}) == 0
        for: 1h
        labels:
          severity: info
        annotations:
          summary: "The pool {{ $labels.pool }} has no spare ready. `gpulease nodes` shows its nodes."

      - alert: GpuleaseUserThrottled
        expr: rate(gpulease_throttled_calls_total[5m]) > 1
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "Some user keeps calling faster than max_calls."

      - alert: GpuleaseWebhookFailing
        expr: increase(gpulease_webhook_failures_total[5m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "A webhook of {{ $labels.instance }} keeps failing."
