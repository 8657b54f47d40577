# It needs two Secrets: nnservice-tls (tls.crt and tls.key) and nnservice-tokens (tokens).
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - scaling.yaml
  - network-policy.yaml
images:
  - name: nnservice
    newName: nnservice  # put your registry here
    newTag: 0.1.0
