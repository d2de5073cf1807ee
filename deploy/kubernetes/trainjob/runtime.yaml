# For Kubeflow Trainer 2.x. Any TrainJob that names this runtime, and starts with `rankwatch exec`, is watched.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: torch-rankwatch
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              template:
                metadata:
                  labels:
                    rankwatch: watched
                spec:
                  terminationGracePeriodSeconds: 60 # Leaves time for the summary and the last scrape.
                  containers:
                    - name: node
                      image: training-image
                      env:
                        - name: RANKWATCH_LISTEN
                          value: 0.0.0.0:29590
                        - name: RANKWATCH_RUN
                          valueFrom: {fieldRef: {fieldPath: "metadata.labels['jobset.sigs.k8s.io/jobset-name']"}}
                        - name: RANKWATCH_NODE
                          valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
                      ports:
                        - {name: rankwatch, containerPort: 29590, protocol: TCP}
                      volumeMounts:
                        - {name: shm, mountPath: /dev/shm}
                  volumes:
                    - {name: shm, emptyDir: {medium: Memory}}
