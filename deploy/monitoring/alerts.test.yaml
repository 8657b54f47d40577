# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
tests:
  - name: another job's target is not ours
    interval: 1m
    input_series:
      - {series: 'up{job="nnservice", instance="a"}', values: 0x30}
      - {series: 'up{job="nnservice", instance="b"}', values: 1x30}
      - {series: 'up{job="other", instance="c"}', values: 0x30}
    alert_rule_test:
      - {alertname: NnserviceDown, eval_time: 1m}
      - alertname: NnserviceDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, job: nnservice}
            exp_annotations: {summary: "a does not answer."}

  - name: five minutes of loading are no alert
    interval: 1m
    input_series:
      - {series: 'nnservice_ready{instance="a"}', values: 0x30}
      - {series: 'nnservice_ready{instance="b"}', values: 0x5 1x25}
    alert_rule_test:
      - {alertname: NnserviceNotReady, eval_time: 9m}
      - alertname: NnserviceNotReady
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "a is not ready; its /readyz says why."}

  - name: callers' own mistakes do not count
    interval: 1m
    input_series:
      - {series: 'nnservice_executions_total{instance="a", model="m"}', values: 0+100x30}
      - {series: 'nnservice_execution_errors_total{instance="a", model="m", kind="engine"}', values: 0+10x30}
      - {series: 'nnservice_executions_total{instance="b", model="m"}', values: 0+100x30}
      - {series: 'nnservice_execution_errors_total{instance="b", model="m", kind="invalid_argument"}', values: 0+50x30}
    alert_rule_test:
      - {alertname: NnserviceExecutionsFailing, eval_time: 4m}
      - alertname: NnserviceExecutionsFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: m}
            exp_annotations: {summary: "10% of executions fail on a."}

  - name: evictions do not count
    interval: 1m
    input_series:
      - {series: 'nnservice_worker_exits_total{instance="a", cause="crash"}', values: 0+1x30}
      - {series: 'nnservice_worker_exits_total{instance="b", cause="stop"}', values: 0+9x30}
    alert_rule_test:
      - {alertname: NnserviceWorkersDying, eval_time: 2m}
      - alertname: NnserviceWorkersDying
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "Workers keep dying on a; its log has the models and the reasons."}

  - name: on gRPC or on bursts, but not for one spike
    interval: 1m
    input_series:
      - {series: 'nnservice_requests_total{instance="a", code="RESOURCE_EXHAUSTED"}', values: 0+5x30}
      - {series: 'nnservice_execution_errors_total{instance="b", kind="resource_exhausted"}', values: 0+5x30}
      - {series: 'nnservice_requests_total{instance="c", code="RESOURCE_EXHAUSTED"}', values: 0 50x29}
    alert_rule_test:
      - {alertname: NnserviceSheddingLoad, eval_time: 9m}
      - alertname: NnserviceSheddingLoad
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a keeps refusing work at one of its limits."}
          - exp_labels: {severity: warning, instance: b}
            exp_annotations: {summary: "b keeps refusing work at one of its limits."}

  - name: a queue that clears is no alert
    interval: 1m
    input_series:
      - {series: 'nnservice_executions_queued{instance="a"}', values: 40x30}
      - {series: 'nnservice_executions_queued{instance="b"}', values: 200 2x29}
    alert_rule_test:
      - {alertname: NnserviceQueueing, eval_time: 9m}
      - alertname: NnserviceQueueing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "Executions are waiting on a; it needs more cores or more replicas."}

  - name: memory is measured against each daemon's own limit
    interval: 1m
    input_series:
      - {series: 'nnservice_memory_bytes{instance="a"}', values: 95x30}
      - {series: 'nnservice_memory_limit_bytes{instance="a"}', values: 100x30}
      - {series: 'nnservice_memory_bytes{instance="b"}', values: 95x30}
      - {series: 'nnservice_memory_limit_bytes{instance="b"}', values: 200x30}
    alert_rule_test:
      - {alertname: NnserviceMemoryNearLimit, eval_time: 9m}
      - alertname: NnserviceMemoryNearLimit
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a holds 95% of --max-memory."}

  - name: a rotation under way is no alert
    interval: 1m
    input_series:
      - {series: 'nnservice_credentials_stale{instance="a"}', values: 1x30}
      - {series: 'nnservice_credentials_stale{instance="b"}', values: 1 0x29}
    alert_rule_test:
      - {alertname: NnserviceCredentialsStale, eval_time: 9m}
      - alertname: NnserviceCredentialsStale
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a cannot use its new certificates or tokens, and still serves the old."}

  - name: one refusal a minute is no alert
    interval: 1m
    input_series:
      - {series: 'nnservice_refusals_total{instance="a", reason="wrong_token"}', values: 0+60x30}
      - {series: 'nnservice_refusals_total{instance="b", reason="wrong_token"}', values: 0+1x30}
    alert_rule_test:
      - {alertname: NnserviceRefusingCallers, eval_time: 9m}
      - alertname: NnserviceRefusingCallers
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "Callers keep failing to authenticate to a."}

  - interval: 1m
    input_series:
      - {series: 'nnservice_queue_seconds_sum{instance="a", model="waits"}', values: 0+50x30}
      - {series: 'nnservice_queue_seconds_count{instance="a", model="waits"}', values: 0+100x30}
      - {series: 'nnservice_engine_seconds_sum{instance="a", model="waits"}', values: 0+5x30}
      - {series: 'nnservice_queue_seconds_sum{instance="a", model="computes"}', values: 0+50x30}
      - {series: 'nnservice_queue_seconds_count{instance="a", model="computes"}', values: 0+100x30}
      - {series: 'nnservice_engine_seconds_sum{instance="a", model="computes"}', values: 0+50x30}
    alert_rule_test:
      - {eval_time: 9m, alertname: NnserviceModelWaiting}
      - eval_time: 15m
        alertname: NnserviceModelWaiting
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: waits}
            exp_annotations: {summary: Requests for waits on a spend most of their time in its queue.}
