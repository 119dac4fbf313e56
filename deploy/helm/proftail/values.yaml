image:
  repository: registry.example.com/proftail
  tag: "" # The chart's appVersion.
  pullSecrets: []

# On each node: where jobs write, and where the daemon keeps its state.
profilesPath: /var/lib/npu-prof
statePath: /var/lib/proftail

# The whole of proftail.toml, in place of files/proftail.toml. It must listen on 0.0.0.0:10910.
config: ""

# Basic authentication for every route but the probes. The PodMonitor sends the credentials.
authentication:
  # `false` opens the port to the whole cluster network. Unset means `true`, except in an upgrade of a
  # release that runs without authentication, or if `config` sets its own web_config_file.
  enabled: null
  # A Secret with the keys username, password and web.yml, in place of RELEASE-web and its random password.
  existingSecret: ""

# Alerts link to NODE:10910. This opens that port to all who can reach the node.
hostPort: false

nodeSelector:
  proftail/enabled: "true"
tolerations:
  - {operator: Exists, effect: NoSchedule}
resources:
  requests: {cpu: 100m, memory: 256Mi}
  limits: {memory: 1Gi}

# A second container, which deletes finished runs that the daemon has fully read.
prune:
  enabled: false
  intervalSeconds: 3600
  args: [--older-than, 1d]
  resources:
    requests: {cpu: 10m, memory: 16Mi}
    limits: {memory: 1Gi}

# A PodMonitor and a PrometheusRule, with the labels that your Prometheus selects.
prometheusOperator:
  enabled: true
  labels: {}

# For each workload, the ConfigMap RELEASE-sidecars holds a patch that gives its pods their folder
# and a sidecar that opens windows. It needs Kubernetes 1.29. For example:
#   llama: {container: train, runAsUser: 0}
#   qwen: {container: server, shmVolume: dshm, args: [--every, 10m, --spread]}
workloads: {}

# What a workload has unless it says otherwise.
sidecar:
  args: [--every, 10m]
  env: {} # For the job's container.
  # The sidecar must run as the job's user. Unset, it inherits the `runAsUser` of the pod's securityContext.
  runAsUser: null
  # The pod's volume that the job mounts at /dev/shm, if it has one.
  shmVolume: ""
  # The requests equal these limits, so that a Guaranteed pod remains Guaranteed.
  resources:
    limits: {cpu: 250m, memory: 512Mi}
  # For a job without CPU and memory requests: the sidecar gets none either, so that the pod remains BestEffort.
  bestEffort: false
