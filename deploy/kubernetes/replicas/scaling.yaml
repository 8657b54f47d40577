apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: nnservice
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: nnservice}
  minReplicas: 3
  maxReplicas: 12
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: nnservice
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: nnservice
