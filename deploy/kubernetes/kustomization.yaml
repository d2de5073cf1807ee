# What Prometheus, Alertmanager and Grafana need, once for each namespace that trains. The jobs are in the folders below.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
  - pairs:
      release: kube-prometheus-stack # That chart takes only monitors and rules that name its Helm release.
resources:
  - podmonitor.yaml
  - prometheusrule.yaml
  - alertmanagerconfig.yaml
  - ../../grafana
