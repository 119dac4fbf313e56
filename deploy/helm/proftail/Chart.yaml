apiVersion: v2
name: proftail
description: Per-kernel metrics from Ascend NPU profiler output
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.25.0-0"
