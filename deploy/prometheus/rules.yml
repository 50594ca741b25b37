# About oddflow itself. Alerts about traffic go to eve.json, syslog and webhooks.
groups:
  - name: oddflow-detection
    rules:
      # It lasts longer than its window, so that one uploaded capture cannot set it off.
      - alert: OddflowAnomalySurge
        expr: >-
          sum(rate(oddflow_anomalies_total[5m])) / sum(rate(oddflow_flows_scored_total[5m]))
            > 10 * max(oddflow_false_alarm_rate)
          and sum(increase(oddflow_anomalies_total[5m])) > 25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of flows are flagged"
          description: That is over ten times the false-alarm rate. Look at the open incidents.

      - alert: OddflowDrift
        expr: max(oddflow_drift) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The network no longer looks like the one that the model learned
          description: If the change is harmless, train again with POST /model/train.

      - alert: OddflowLearningFailed
        expr: max(oddflow_learning_state{state="failed"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Training failed
          description: GET /learning says why. Until a first model is trained, there are no alerts.

      - alert: OddflowModelRefused
        expr: increase(oddflow_models_refused_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused a model"
          description: The old model goes on. The log says what is wrong with the new one.

  - name: oddflow-tap
    rules:
      - alert: OddflowTapSilent
        expr: rate(oddflow_packets_total[10m]) == 0 and oddflow_tap_up == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The tap on {{ $labels.instance }} has seen no packet for 15 minutes"
          description: Check the mirror port, the cable and --filter.

      - alert: OddflowTapDown
        expr: oddflow_tap_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The interface of {{ $labels.instance }} is down"
          description: Capture resumes when the interface is back.

      - alert: OddflowTapIncomplete
        expr: oddflow_tap_warning == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The tap on {{ $labels.instance }} warns of {{ $labels.kind }}"
          description: Scores are wrong unless it sees both directions and enough of each packet.

      - alert: OddflowPacketsDropped
        expr: >-
          sum without (reason) (rate(oddflow_packets_dropped_total[5m]))
            > 0.001 * rate(oddflow_packets_total[5m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops {{ $value | humanize }} packets a second"
          description: That is over 0.1%. Add capture workers, or leave out traffic with --filter.

      - alert: OddflowFlowsDropped
        expr: increase(oddflow_flows_dropped_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} dropped flows unscored: {{ $labels.reason }}"
          description: Check Redis and the scoring workers.

      - alert: OddflowTrafficLost
        expr: >-
          increase(oddflow_results_lost_total[30m]) > 0
          or increase(oddflow_records_dropped_total[30m]) > 0
          or increase(oddflow_files_lost_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Traffic that {{ $labels.instance }} was to read did not reach the monitor"
          description: It raised no alert. Redis restarted or is full, or a followed file was lost.

  - name: oddflow-pipeline
    rules:
      - alert: OddflowNoWorker
        expr: max(oddflow_workers) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No scoring worker is ready
          description: Nothing is scored, and taps shed flows once their buffers are full.

      - alert: OddflowQueueLag
        expr: >-
          histogram_quantile(0.9, sum by (le, queue) (rate(oddflow_queue_lag_seconds_bucket[5m])))
            > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Batches wait {{ $value | humanizeDuration }} on the {{ $labels.queue }} queue"
          description: Add scoring workers or a GPU. Clocks that disagree look the same.

      # A worker that is behind saves time this way, which hides the lag.
      - alert: OddflowNetworksSkipped
        expr: >-
          sum(rate(oddflow_flows_without_networks_total[5m]))
            / sum(rate(oddflow_flows_scored_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Only the neighbour detector sees {{ $value | humanizePercentage }} of flows"
          description: Add scoring workers or a GPU.

      - alert: OddflowNoMonitor
        expr: absent(oddflow_monitor == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No gateway keeps the alerts
          description: Scores wait in Redis, and no alert is sent. If the gateway has a new state folder, its log says what to do.

      - alert: OddflowBusDown
        expr: oddflow_bus_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach Redis"
          description: It goes on by itself when Redis is back.

      # A target that never answered is a role that is not deployed.
      - alert: OddflowRoleDown
        expr: up{job="oddflow"} == 0 and max_over_time(up{job="oddflow"}[7d]) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"
          description: It has stopped, or it refuses the token.

      # In this rule and the next three, the second line is for a series that starts above 0.
      - alert: OddflowBug
        expr: >-
          increase(oddflow_internal_errors_total[30m]) > 0
          or (oddflow_internal_errors_total > 0 unless oddflow_internal_errors_total offset 30m)
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} met a bug in oddflow"
          description: Its log has the traceback. Please report it.

      - alert: OddflowBatchesSetAside
        expr: >-
          increase(oddflow_batches_set_aside_total[30m]) > 0
          or (oddflow_batches_set_aside_total > 0 unless oddflow_batches_set_aside_total offset 30m)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} gave up on a batch: {{ $labels.reason }}"
          description: Its flows raised no alert. The log says why.

      - alert: OddflowWritesFailing
        expr: >-
          increase(oddflow_write_errors_total[15m]) > 0
          or (oddflow_write_errors_total > 0 unless oddflow_write_errors_total offset 15m)
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write {{ $labels.what }}"
          description: The disk is probably full. What is not saved is lost at a restart.

      - alert: OddflowAlertsLost
        expr: >-
          increase(oddflow_alerts_lost_total[30m]) > 0
          or (oddflow_alerts_lost_total > 0 unless oddflow_alerts_lost_total offset 30m)
        labels: {severity: critical}
        annotations:
          summary: "Alerts for {{ $labels.output }} were lost: {{ $labels.reason }}"
          description: GET /alerts still has them. Try the output with `oddflow test-alert`.

      - alert: OddflowAlertsStuck
        expr: oddflow_alerts_waiting > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} alerts wait for {{ $labels.output }}"
          description: The receiver is away or, for eve, the disk is full.
