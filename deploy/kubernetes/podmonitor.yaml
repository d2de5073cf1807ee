apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: rankwatch
spec:
  selector:
    matchLabels:
      rankwatch: watched
  podMetricsEndpoints:
    - port: rankwatch
      interval: 5s
      honorLabels: true
      relabelings:
        # Only rank 0's pod has a hub. It has index 0, or no index if it is a PyTorchJob's master.
        - action: keep
          sourceLabels: [__meta_kubernetes_pod_annotation_batch_kubernetes_io_job_completion_index]
          regex: "0|"
        - action: replace
          targetLabel: job
          replacement: rankwatch
