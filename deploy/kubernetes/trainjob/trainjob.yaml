apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
spec:
  runtimeRef:
    kind: TrainingRuntime
    name: torch-rankwatch
  trainer:
    numNodes: 2
    command: [rankwatch, exec, --, torchrun, -m, rankwatch.run, train.py]
    resourcesPerNode:
      limits: {nvidia.com/gpu: "8"}
