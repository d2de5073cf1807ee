apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [pytorchjob.yaml]
images:
  # Your image, with your script and rankwatch in it.
  - {name: training-image, newName: example.com/training, newTag: "1"}
