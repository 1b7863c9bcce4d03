# Prometheus alert rules. They expect the daemon's scrape job to be called "inferd".
groups:
  - name: inferd
    rules:
      - alert: InferdDown
        expr: up{job="inferd"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "inferd on {{ $labels.instance }} does not answer"}
      - alert: InferdModelFailed
        expr: inferd_model_failed == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model }} {{ $labels.version }} is refused or set aside; `inferd status` says why"}
      - alert: InferdInternalErrors
        expr: sum by (instance, model) (rate(inferd_requests_total{status="500"}[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "Requests to {{ $labels.model }} keep failing within the daemon"}
      - alert: InferdOverloaded
        expr: >
          sum by (instance, model) (rate(inferd_requests_dropped_total{cause!="superseded"}[5m]))
          / sum by (instance, model) (rate(inferd_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Over 5% of the requests to {{ $labels.model }} are turned away"}
      - alert: InferdSlowQueue
        expr: histogram_quantile(0.99, sum by (instance, model, le) (rate(inferd_queue_duration_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Requests to {{ $labels.model }} wait for over a second"}
      - alert: InferdWorkersDying
        expr: sum by (instance) (increase(inferd_worker_deaths_total[15m])) > 2
        labels: {severity: warning}
        annotations: {summary: "Workers on {{ $labels.instance }} keep dying"}
      - alert: InferdLeftGpu
        expr: inferd_fallbacks_total > 0 and on (instance, model, version) inferd_model_on_device == 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model }} has left the GPU after a fault: {{ $labels.cause }}"}
      - alert: InferdThrottled
        expr: inferd_throttled == 1 or inferd_shedding == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} is too hot, or short of power"}
      # A weak supply dips under load and recovers within seconds, so the rule above would miss it.
      - alert: InferdUnderVoltage
        expr: max_over_time(inferd_throttled{by="under_voltage"}[30m]) == 1
        labels: {severity: warning}
        annotations: {summary: "The supply voltage of {{ $labels.instance }} has dipped; it needs a stronger power supply"}
      # A Raspberry Pi's firmware slows the cores from 80 degrees on, and current kernels do not report that.
      - alert: InferdPiTooHot
        expr: inferd_temperature_celsius >= 80 and on (instance) inferd_throttled{by="under_voltage"}
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} is so hot that its firmware slows the cores"}
      - alert: InferdConfigNotReloaded
        expr: inferd_config_current == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The last reload on {{ $labels.instance }} found a bad config, on which a restart would fail"}
