# For Kubeflow's Training Operator 1.x, which sets torchrun's options through PET_ variables.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: train
spec:
  nprocPerNode: "8"
  runPolicy:
    cleanPodPolicy: None # When a worker fails, keep the master running so that it can print the finding.
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: Never
      template:
        metadata:
          labels:
            rankwatch: watched # Only the master has this label, because only it serves metrics.
        spec: &pod
          terminationGracePeriodSeconds: 60 # Leaves time for the summary and the last scrape.
          containers:
            - name: pytorch
              image: training-image
              command: [rankwatch, exec, --, torchrun, -m, rankwatch.run, train.py]
              env:
                - name: RANKWATCH_LISTEN
                  value: 0.0.0.0:29590
                - name: RANKWATCH_RUN
                  valueFrom: {fieldRef: {fieldPath: "metadata.labels['training.kubeflow.org/job-name']"}}
                - name: RANKWATCH_NODE
                  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
              ports:
                - {name: pytorchjob-port, containerPort: 23456} # The operator looks for this name.
                - {name: rankwatch, containerPort: 29590}
              resources:
                limits: {nvidia.com/gpu: "8"}
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - {name: shm, emptyDir: {medium: Memory}}
    Worker:
      replicas: 1
      restartPolicy: Never
      template:
        spec: *pod
