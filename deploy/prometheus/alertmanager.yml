# A whole Alertmanager configuration. To extend your own, take `group_by`, `routes` and `inhibit_rules`.
route:
  receiver: on-call
  # A kernel that regresses on every device of every host is one notification.
  group_by: [alertname, namespace, workload]
  group_wait: 30s
  group_interval: 5m
  repeat_interval: 4h
  routes:
    # What may only be a change of load is shown, and sent to nobody.
    - matchers: ['severity="info"']
      receiver: nobody

receivers:
  - name: on-call
    webhook_configs:
      - url: http://127.0.0.1:5001/
  - name: nobody

# While a cause pages, its symptoms stay quiet.
inhibit_rules:
  # Every rank of the job waits for the slow one.
  - source_matchers: ['alertname=~"Npu.*"', 'severity="critical"']
    target_matchers: ['alertname=~"NpuStepsSlower|NpuCommunicationTimeRose|NpuIdleTimeRose"']
    equal: [namespace, workload]
  - source_matchers: ['alertname=~"NpuDeviceStraggler|NpuDeviceSlow|NpuHostSlow"']
    target_matchers: ['alertname=~"NpuKernelOverBudget|NpuKernelMacRatioFell"']
    equal: [workload, instance]
  - source_matchers: ['alertname="ProftailRunsIncomplete"']
    target_matchers: ['alertname="ProftailLosingData"']
    equal: [instance]
  # A sudden change is drift too. That warning takes over when the page fades.
  - source_matchers: ['alertname=~"NpuDeviceStraggler|NpuDeviceSlow"']
    target_matchers: ['alertname=~"Npu(Device|Kernel)Drift"']
    equal: [workload, instance, device]
  - source_matchers: ['alertname="NpuHostSlow"']
    target_matchers: ['alertname="NpuDeviceDrift"']
    equal: [workload, instance]
  - source_matchers: ['alertname="NpuKernelRegression"']
    target_matchers: ['alertname="NpuKernelDrift"']
    equal: [workload, instance, device, kernel]
