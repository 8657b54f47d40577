apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: nnservice
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: nnservice
  # No egress at all: the daemon connects to nothing.
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              nnservice-client: "true"
      ports:
        - port: grpc
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - port: metrics
