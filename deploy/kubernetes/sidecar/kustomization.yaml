apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
configMapGenerator:
  - name: nnservice-example
    files:
      - app.py
images:
  - name: nnservice
    newName: nnservice  # put your registry here
    newTag: 0.1.0
