# Two nodes, with no operator. The Service gives each pod a name, and torchrun reads the PET_ variables.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimitPerIndex: 0 # With `backoffLimit`, one failed pod would delete the others, and the log with the verdict.
  template:
    metadata:
      labels:
        rankwatch: watched
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 60 # Leaves time for the summary and the last scrape.
      initContainers:
        # Tests the GPUs and the network. If a node is bad, the pods fail here, and pod 0's log of `check` names it.
        - name: check
          image: training-image
          command: [torchrun, -m, rankwatch.check]
          env:
            - name: RANKWATCH_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: PET_NODE_RANK
              valueFrom: {fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
            - {name: PET_NNODES, value: "2"}
            - {name: PET_NPROC_PER_NODE, value: gpu}
            - {name: PET_MASTER_ADDR, value: train-0.train}
            - {name: PET_MASTER_PORT, value: "29400"} # Another port, or a quick pod's trainer could join the check.
          resources:
            limits: {nvidia.com/gpu: "8"}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      containers:
        - name: trainer
          image: training-image
          command: [rankwatch, exec, --, torchrun, -m, rankwatch.run, train.py]
          terminationMessagePolicy: FallbackToLogsOnError # Puts the verdict in `kubectl describe pod`.
          env:
            - name: RANKWATCH_LISTEN
              value: 0.0.0.0:29590
            - name: RANKWATCH_RUN
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}
            - name: RANKWATCH_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: PET_NODE_RANK
              valueFrom: {fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
            - {name: PET_NNODES, value: "2"}
            - {name: PET_NPROC_PER_NODE, value: gpu}
            - {name: PET_MASTER_ADDR, value: train-0.train}
            - {name: PET_MASTER_PORT, value: "29500"}
          ports:
            - {name: rankwatch, containerPort: 29590}
          resources:
            limits: {nvidia.com/gpu: "8"}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
