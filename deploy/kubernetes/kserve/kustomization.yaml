apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - serving-runtime.yaml
images:
  - name: nnservice
    newName: nnservice  # put your registry here
    newTag: 0.1.0
