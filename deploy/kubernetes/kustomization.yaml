apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: monitoring
resources:
  - daemonset.yaml
  - podmonitor.yaml
  - prometheusrule.yaml
configMapGenerator:
  - name: proftail
    files: [proftail.toml]
images:
  - name: proftail
    newName: registry.example.com/proftail
