# Prometheus alert rules. A service is one (namespace, job), which is how the chart's PodMonitor labels its gateways.
# Every gateway reports every worker, so workers' figures are reduced with max before they are summed.
groups:
  - name: kvferry
    rules:
      - alert: KvferryGatewayDown
        expr: |
          max by (namespace, job) (up) == 0
            and on (namespace, job) last_over_time(kvferry:workers[1d])
          or
          max by (namespace, job) (last_over_time(kvferry:workers[15m])) unless on (namespace, job) up
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway of {{ $labels.job }} answers.
          description: Every scrape fails, or there is no pod to scrape. Read the service's status and the gateways' logs.

      - alert: KvferryNoDecodeWorker
        expr: min by (namespace, job) (kvferry:workers{role="decode"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A gateway of {{ $labels.job }} has no decode worker.
          description: It can answer no request. The workers are loading, failing, or cut off from it.

      - alert: KvferryRequestsFailing
        expr: |
          sum by (namespace, job) (rate(kvferry:request_failure_total{status=~"5.."}[5m]))
            / (
              sum by (namespace, job) (rate(kvferry:request_failure_total{status=~"5.."}[5m]))
              + sum by (namespace, job) (rate(kvferry:request_success_total[5m]))
            ) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.job }} fail on the server's side."
          description: The gateways log the cause of each. Clients' own errors and hang-ups are not counted.

      - alert: KvferryFetchesBroken
        expr: |
          max by (namespace, job, worker, reason) (
            rate(kvferry:fetch_failures_total{reason=~"unreachable|timeout|transfer"}[5m])
          ) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} of {{ $labels.job }} keeps failing to fetch pages ({{ $labels.reason }})."
          description: >-
            It computes them again, so answers are right but slow, and more workers will not help. Check the network
            between the workers, and their transports in /fleet.

      - alert: KvferryHostCacheCrowded
        expr: |
          max by (namespace, job, worker, reason) (
            rate(kvferry:fetch_failures_total{reason=~"lease|slab_full"}[5m])
          ) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} of {{ $labels.job }} keeps giving up fetches under load ({{ $labels.reason }})."
          description: Pages travel through the host cache. Raise hostCacheSize, or add workers.

      - alert: KvferryDiskBehind
        expr: max by (namespace, job, worker) (min_over_time(kvferry:unsaved_pages[5m])) > 1000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The disk of {{ $labels.worker }} of {{ $labels.job }} is slower than its model.
          description: Pages that are evicted before they are written are lost to the cache. Use a faster volume.

      - alert: KvferryRequestsWaiting
        expr: min by (namespace, job, role) (kvferry:num_requests_waiting) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Every {{ $labels.role }} worker of {{ $labels.job }} has a queue.
          description: Add workers of that role.

      - alert: KvferryPreempting
        expr: max by (namespace, job, worker) (rate(kvferry:num_preemptions_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} of {{ $labels.job }} keeps preempting requests."
          description: Its running requests outgrow its KV cache. Raise kvCacheSize, lower maxNumSeqs, or add workers.

      - alert: KvferrySlowFirstToken
        expr: |
          histogram_quantile(
            0.95, sum by (namespace, job, le) (rate(kvferry:time_to_first_token_seconds_bucket[5m]))
          ) > 15
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty to {{ $labels.job }} waits {{ $value | humanizeDuration }} for its first token.
          description: Look at the queues, the cache hit rate and the fetches that fell back.
