groups:
  - name: nextwatch-trainer
    rules:
      - alert: NextwatchTrainerDown
        expr: up{job="nextwatch-trainer"} == 0 or absent(up{job="nextwatch-trainer"})
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The trainer does not answer, so the model learns nothing new.
          description: The last line of its log says why it stopped.

      - alert: NextwatchTrainerRestarting
        expr: changes(process_start_time_seconds{job="nextwatch-trainer"}[30m]) >= 3
        labels: { severity: warning }
        annotations:
          summary: The trainer has restarted {{ $value }} times in half an hour.
          description: Read its log, and check its memory limit.

      - alert: NextwatchTrainerBlocked
        expr: nextwatch_alert{name=~"kafka|stalled|no_watches|held_back"} == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The trainer has raised the alert {{ $labels.name }}, so servers get no new weights.
          description: "`nextwatch status` gives the details."

      - alert: NextwatchTrainerWarning
        expr: nextwatch_alert{name!~"kafka|stalled|no_watches|held_back"} == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The trainer has raised the alert {{ $labels.name }}.
          description: "`nextwatch status` gives the details."

      - alert: NextwatchTrainerBehind
        expr: nextwatch_lag_messages > 60 * nextwatch_events_per_second
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Over a minute's work is waiting in Kafka.
          description: Unless it is catching up after a stop, give the trainer more cores or more ranks.

      - alert: NextwatchBadEvents
        expr: |
          sum without (fate) (rate(nextwatch_events_total{fate=~"rejected|too_late"}[10m]))
            / sum without (fate) (rate(nextwatch_events_total[10m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the events are rejected or too late."
          description: dead-letters.jsonl in the model directory gives the reasons.

      # A trainer with nothing to learn rightly writes no checkpoint.
      - alert: NextwatchNoCheckpoint
        expr: nextwatch_checkpoint_age_seconds > 1800 and nextwatch_events_per_second > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The newest checkpoint is {{ $value | humanizeDuration }} old, though events arrive.
          description: Check the disk, and whether nearly all events are bad.

      - alert: NextwatchTableFull
        expr: nextwatch_occupancy{table=~"users|items"} > 0.9
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The table of {{ $labels.table }} is {{ $value | humanizePercentage }} full.
          description: Raise memory.{{ $labels.table }}, or the stalest will be dropped.

      - alert: NextwatchStillPinned
        expr: nextwatch_pinned_version
        for: 1d
        labels: { severity: warning }
        annotations:
          summary: A rollback has pinned servers to old weights for a day.
          description: "`nextwatch rollback --release` lets them follow the trainer again."

  - name: nextwatch-server
    rules:
      - alert: NextwatchServerDown
        expr: up{job="nextwatch-server"} == 0 or absent(up{job="nextwatch-server"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: A server does not answer.
          description: Read its log. If it runs, check that Prometheus has its token.

      - alert: NextwatchServerStale
        expr: |
          nextwatch_serving_following == 0
            or nextwatch_serving_version < on (site) group_left max by (site) (nextwatch_version offset 1m)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The server {{ $labels.instance }} answers from an old version, or has none.
          description: Its log and its page say why it cannot load newer ones.

      - alert: NextwatchServerErrors
        expr: |
          sum by (site) (rate(nextwatch_request_seconds_count{status=~"5..", route!="/healthz"}[5m]))
            / sum by (site) (rate(nextwatch_request_seconds_count{route!~"/|/healthz|/metrics|/status"}[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests fail."
          description: A 503 means that a server is overloaded or has no model yet.
