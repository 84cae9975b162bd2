# promtool test rules alerts.test.yml
rule_files:
  - alerts.yml

tests:
  - name: a leader that has lost its quorum, and then no coordinator at all
    interval: 1m
    input_series:
      - series: gpulease_is_leader{instance="a"}
        values: 1x10
      - series: gpulease_is_ready{instance="a"}
        values: 1x4 0+0x5
    alert_rule_test:
      - eval_time: 4m
        alertname: GpuleaseNoLeader
      - &firing
        eval_time: 7m
        alertname: GpuleaseNoLeader
        exp_alerts:
          - exp_labels:
              severity: critical
            exp_annotations:
              summary: No coordinator leads a quorum. Jobs run on, and nothing starts.
      - <<: *firing
        eval_time: 30m

  - name: a backup that was due every ten minutes
    interval: 1m
    input_series:
      - series: gpulease_backup_timestamp_seconds{instance="a"}
        values: 1x60
      - series: gpulease_backup_interval_seconds{instance="a"}
        values: 600x60
    alert_rule_test:
      - eval_time: 25m
        alertname: GpuleaseBackupOverdue
      - eval_time: 35m
        alertname: GpuleaseBackupOverdue
        exp_alerts:
          - exp_labels:
              severity: warning
              instance: a
            exp_annotations:
              summary: a has missed its backups. Its log says why.

  - name: a member diverges, the others halt, and an admin recovers both
    interval: 1m
    input_series:
      - series: gpulease_is_diverged{instance="a"}
        values: 0 1 1 0
      - series: gpulease_is_diverged{instance="b"}
        values: 0 0 0 0
      - series: gpulease_is_halted{instance="a"}
        values: 0 0 0 0
      - series: gpulease_is_halted{instance="b"}
        values: 0 0 1 0
    alert_rule_test:
      - eval_time: 1m
        alertname: GpuleaseCoordinatorDiverged
        exp_alerts:
          - exp_labels:
              severity: critical
              instance: a
            exp_annotations:
              summary: a differs from the others, and has stopped serving. `gpulease status` says how to recover it.
      - eval_time: 1m
        alertname: GpuleaseHalted
      - eval_time: 2m
        alertname: GpuleaseHalted
        exp_alerts:
          - exp_labels:
              severity: critical
            exp_annotations:
              summary: The cluster has lost changes, and grants nothing until an admin acts. `gpulease status` says how.
      - eval_time: 3m
        alertname: GpuleaseCoordinatorDiverged
      - eval_time: 3m
        alertname: GpuleaseHalted

  - name: a job in a lower queue goes quiet
    interval: 1m
    input_series:
      - series: gpulease_queue_quiet{instance="a",parent="",queue="lab"}
        values: 0 1x20
      - series: gpulease_queue_quiet{instance="a",parent="lab",queue="vision"}
        values: 0 1x20
    alert_rule_test:
      - eval_time: 10m
        alertname: GpuleaseJobsQuiet
      - eval_time: 20m
        alertname: GpuleaseJobsQuiet
        exp_alerts:
          - exp_labels:
              severity: warning
              queue: lab
            exp_annotations:
              summary: 1 jobs in the queue lab make no progress, and may have hung. `gpulease ls` marks them as quiet.
