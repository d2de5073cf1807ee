# The dashboards as ConfigMaps, with the label that the sidecar in Grafana's Helm chart looks for.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
generatorOptions:
  disableNameSuffixHash: true
  labels:
    grafana_dashboard: "1"
configMapGenerator:
  - {name: rankwatch-fleet, files: [rankwatch-fleet.json=dashboards/fleet.json]}
  - {name: rankwatch-run, files: [rankwatch-run.json=dashboards/run.json]}
  - {name: rankwatch-rank, files: [rankwatch-rank.json=dashboards/rank.json]}
  - {name: rankwatch-gpus, files: [rankwatch-gpus.json=dashboards/gpus.json]}
