# Configures Prometheus, Alertmanager and Grafana. Apply it once in each namespace that runs jobs.
# Example jobs are in the subfolders.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
  - pairs:
      release: kube-prometheus-stack # The chart's Prometheus ignores monitors and rules without its Helm release name.
resources:
  - podmonitor.yaml
  - prometheusrule.yaml
  - alertmanagerconfig.yaml
  - ../../grafana
