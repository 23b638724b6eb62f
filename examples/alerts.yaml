# Prometheus rules for `eqdv stream` and `eqdv convert --every`, scraped as the job "eqdv".
#   promtool check rules examples/alerts.yaml
groups:
  - name: eqdv
    rules:
      - alert: EqdvDown
        expr: up{job="eqdv"} == 0 or absent(up{job="eqdv"})
        for: 5m
        labels: { severity: page }
        annotations:
          summary: eqdv does not answer, so equality deletes are piling up.

      - alert: EqdvStuck
        expr: eqdv_healthy == 0
        for: 5m
        labels: { severity: page }
        annotations:
          summary: eqdv runs, but gets nowhere. Check its catalog and storage, and restart it.

      # A --metrics-file outlives its job, and its last values look healthy.
      - alert: EqdvSilent
        expr: time() - eqdv_heartbeat_timestamp_seconds > 300
        labels: { severity: page }
        annotations:
          summary: eqdv has stopped writing its metrics.

      # After a kill the job starts again and looks healthy, so no other rule sees a crash loop.
      - alert: EqdvRestarting
        expr: changes(eqdv_start_timestamp_seconds[1h]) > 2
        labels: { severity: ticket }
        annotations:
          summary: eqdv keeps restarting. The first lines of its log name the work that was running when it was killed.

      # A lag that the commit budget has chosen is no fault.
      - alert: EqdvTableLagging
        expr: eqdv_lag_seconds > 900 unless eqdv_paused == 1 unless eqdv_deferred == 1
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "The oldest change of {{ $labels.table }} has waited {{ $value | humanizeDuration }}."
          command: "eqdv status '{{ $labels.table }}'"

      # A changelog's commits go to another table and always land, so the last line looks at conversions alone.
      - alert: EqdvLosingEveryCommit
        expr: |
          increase(eqdv_conflicts_total[5m]) > 10 and (
            increase(eqdv_commits_total[5m]) == 0
            or (eqdv_lag_seconds > 300 unless eqdv_deferred == 1 unless increase(eqdv_cycle_seconds_count[5m]) > 0)
          )
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "The writer of {{ $labels.table }} commits too often for eqdv to get a commit in. Have it commit less often."

      - alert: EqdvTableFailing
        expr: eqdv_failing == 1
        for: 15m
        labels: { severity: page }
        annotations:
          summary: "Every try on {{ $labels.table }} has failed for 15 minutes. The job's log has the cause."
          command: "eqdv status '{{ $labels.table }}'"

      - alert: EqdvMaintenanceFailing
        expr: eqdv_maintenance_failing == 1
        for: 2h
        labels: { severity: ticket }
        annotations:
          summary: "The compaction, expiry or changelog of {{ $labels.table }} has failed for two hours. The job's log has the cause."

      - alert: EqdvCompactionAbandoned
        expr: increase(eqdv_groups_abandoned_total[6h]) > 2 unless increase(eqdv_groups_committed_total[6h]) > 0
        labels: { severity: ticket }
        annotations:
          summary: "For six hours, compaction has given up every group of files of {{ $labels.table }} that it began."
          command: "eqdv compact '{{ $labels.table }}' --dry-run"

      - alert: EqdvFilesLeft
        expr: increase(eqdv_files_left_total[6h]) > 0
        labels: { severity: ticket }
        annotations:
          summary: "Expiry has left unused files of {{ $labels.table }}, since they may be another table's. The job's log names them."

      - alert: EqdvHistoryHeld
        expr: eqdv_snapshots_held > 0
        for: 1h
        labels: { severity: ticket }
        annotations:
          summary: "{{ $value }} snapshots of {{ $labels.table }} cannot expire. They are held for {{ $labels.holder }}."
          command: "eqdv status '{{ $labels.table }}'"

      - alert: EqdvMetadataTooLarge
        expr: eqdv_metadata_bytes > 0.9 * (eqdv_metadata_limit_bytes > 0)
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "The metadata file of {{ $labels.table }} has {{ $value | humanize1024 }}B, which is near its limit."
          command: "eqdv status '{{ $labels.table }}'"

      - alert: EqdvTableLeftPaused
        expr: eqdv_paused == 1
        for: 12h
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.table }} has been paused for twelve hours."
          command: "eqdv resume '{{ $labels.table }}'"

      - alert: EqdvCleanReadsStale
        expr: (eqdv_tag_lag_seconds > 1800 or eqdv_mirror_lag_seconds > 1800) unless eqdv_paused == 1
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "The tag or mirror of {{ $labels.table }} is {{ $value | humanizeDuration }} behind."
          command: "eqdv status '{{ $labels.table }}'"

      # Until the changelog has logged a snapshot, that snapshot cannot expire.
      - alert: EqdvChangelogStale
        expr: eqdv_changelog_lag_seconds > 1800 unless eqdv_paused == 1
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "The changelog of {{ $labels.table }} is {{ $value | humanizeDuration }} behind."
          command: "eqdv status '{{ $labels.table }}'"
