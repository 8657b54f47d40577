# NnserviceDown expects the scrape job to be named nnservice.
groups:
  - name: nnservice
    rules:
      - alert: NnserviceDown
        expr: up{job="nnservice"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: NnserviceNotReady
        expr: nnservice_ready == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not ready; its /readyz says why."

      # Only the failures that are not the caller's own.
      - alert: NnserviceExecutionsFailing
        expr: |
          sum by (instance, model) (rate(nnservice_execution_errors_total{kind=~"engine|worker_lost"}[5m]))
            / sum by (instance, model) (rate(nnservice_executions_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of executions fail on {{ $labels.instance }}."

      - alert: NnserviceWorkersDying
        expr: sum by (instance) (increase(nnservice_worker_exits_total{cause=~"crash|hang"}[10m])) > 3
        labels: {severity: warning}
        annotations:
          summary: "Workers keep dying on {{ $labels.instance }}; its log has the models and the reasons."

      - alert: NnserviceSheddingLoad
        expr: |
          sum by (instance) (rate(nnservice_requests_total{code="RESOURCE_EXHAUSTED"}[5m])) > 0
            or sum by (instance) (rate(nnservice_execution_errors_total{kind="resource_exhausted"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing work at one of its limits."

      - alert: NnserviceQueueing
        expr: avg_over_time(nnservice_executions_queued[5m]) > 16
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Executions are waiting on {{ $labels.instance }}; it needs more cores or more replicas."

      - alert: NnserviceModelWaiting
        expr: |
          sum by (instance, model) (rate(nnservice_queue_seconds_sum[5m]))
            > 4 * sum by (instance, model) (rate(nnservice_engine_seconds_sum[5m]))
          and sum by (instance, model) (rate(nnservice_queue_seconds_sum[5m]))
            > 0.1 * sum by (instance, model) (rate(nnservice_queue_seconds_count[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests for {{ $labels.model }} on {{ $labels.instance }} spend most of their time in its queue."

      - alert: NnserviceMemoryNearLimit
        expr: nnservice_memory_bytes / nnservice_memory_limit_bytes > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} holds {{ $value | humanizePercentage }} of --max-memory."

      - alert: NnserviceCredentialsStale
        expr: nnservice_credentials_stale == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use its new certificates or tokens, and still serves the old."

      - alert: NnserviceRefusingCallers
        expr: sum by (instance) (rate(nnservice_refusals_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Callers keep failing to authenticate to {{ $labels.instance }}."
