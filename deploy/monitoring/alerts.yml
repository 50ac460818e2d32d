groups:
  - name: kvbaton
    rules:
      - alert: KvbatonRouterDown
        expr: up{job="kvbaton"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No router answers at {{ $labels.instance }}, or the dispatcher is down."
          description: "See `cluster status` and `cluster logs --worker router`."

      - alert: KvbatonRouterReplicaDown
        expr: kvbaton_router_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.router }} of {{ $labels.instance }} has not come back."
          description: "See `cluster logs --worker {{ $labels.router }}`."

      - alert: KvbatonRoutersKeepRestarting
        expr: increase(kvbaton_router_restarts_total[15m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "The routers of {{ $labels.instance }} keep restarting, which breaks streams."
          description: "`cluster status` says why each last died."

      - alert: KvbatonDispatcherKeepsRestarting
        expr: increase(kvbaton_dispatcher_restarts_total[15m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "The dispatcher of {{ $labels.instance }} keeps restarting."
          description: "See `cluster logs --worker dispatcher`."

      - alert: KvbatonSupervisorKeepsRestarting
        expr: increase(kvbaton_supervisor_restarts_total[15m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "The supervisor of {{ $labels.instance }} keeps being replaced."
          description: "See `cluster logs --worker supervisor`."

      - alert: KvbatonChangeRolledBack
        expr: increase(kvbaton_applies_total{outcome="rolled_back"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A change to {{ $labels.instance }} did not start, and was rolled back."
          description: "The cluster differs from that file. See `cluster logs --worker supervisor`."

      - alert: KvbatonChangeStuck
        expr: kvbaton_apply_in_progress == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "A change to {{ $labels.instance }} has been under way for half an hour."
          description: "`cluster status` says what it waits for."

      - alert: KvbatonNotReady
        expr: kvbaton_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no worker that can answer, or is starting or stopping."
          description: "`cluster status` gives each worker's state and why it last died."

      - alert: KvbatonRequestsFailing
        expr: increase(kvbaton_requests_failed_total[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Requests on {{ $labels.instance }} keep ending in errors."
          description: "Look for `failed` in `cluster logs --worker router`."

      - alert: KvbatonWorkerDown
        expr: kvbaton_worker_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.engine_id }} on {{ $labels.instance }} has not come back."
          description: "See `cluster logs --worker {{ $labels.engine_id }}`."

      - alert: KvbatonWorkerKeepsRestarting
        expr: increase(kvbaton_worker_restarts_total[15m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.engine_id }} on {{ $labels.instance }} keeps restarting."
          description: "`cluster status` says why it last died."

      - alert: KvbatonHandoffsFailing
        expr: increase(kvbaton_kv_transfer_failures_total[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "KV handoffs keep failing on {{ $labels.engine_id }}."
          description: "`cluster doctor` tries every link."

      - alert: KvbatonOverloaded
        expr: increase(kvbaton_requests_refused_total{status="429"}[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The queue of {{ $labels.instance }} is full, and it refuses requests."
          description: "Add workers to the busier role with `cluster scale`."

      - alert: KvbatonAutoscaleHeld
        expr: avg_over_time(kvbaton_autoscale_held[10m]) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} needs more workers, but is held by {{ $labels.reason }}."
          description: "`cluster status` says more. Raise autoscale.max_workers, or add hosts."

      - alert: KvbatonSlowFirstToken
        expr: histogram_quantile(0.95, rate(vllm:time_to_first_token_seconds_bucket[5m])) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One in twenty requests to {{ $labels.instance }} waits over 10 s for a token."
          description: "Compare queue and prefill time. Set this limit to your own target."

      - alert: KvbatonPreempting
        expr: increase(vllm:num_preemptions_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The decode workers of {{ $labels.instance }} keep running out of KV cache."
          description: "Raise decode.kv_cache_memory_bytes, or add a decode worker."

      - alert: KvbatonStepsNotReplayed
        expr: rate(kvbaton_decode_steps_total{mode="eager"}[5m]) > 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.engine_id }} runs decode steps without a graph."
          description: "Its batches exceed decode.cudagraph_capture_sizes, or it has no graphs."

      - alert: KvbatonTenantAtItsLimit
        expr: increase(kvbaton_tenant_requests_refused_total{reason=~"tenant_.*"}[5m]) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.tenant }} keeps getting 429 with {{ $labels.reason }}."
          description: "Raise its limit in router.tenants, or ask it to send less."

      - alert: KvbatonTenantStarved
        expr: >-
          (min_over_time(kvbaton_tenant_queued_requests[2m])
          * (increase(kvbaton_tenant_tokens_total[2m]) == bool 0)) > 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tenant }} has requests in the queue, and gets no tokens."
          description: "Raise its weight, or add workers with `cluster scale`."

      - alert: KvbatonCertificateExpiring
        expr: time() + 14 * 86400 - kvbaton_tls_certificate_expiry_timestamp_seconds > 0
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.instance }} expires within 14 days."
          description: "Replace its files. If you have, see `cluster logs --worker router`."

      - alert: KvbatonTracesLost
        expr: increase(kvbaton_trace_export_failures_total[5m]) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "The collector keeps failing to take the spans of {{ $labels.instance }}."
          description: "Look for `opentelemetry` in `cluster logs --worker router`."
