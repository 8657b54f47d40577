apiVersion: v1
kind: Service
metadata:
  name: nnservice
  labels:
    app.kubernetes.io/name: nnservice
spec:
  # Headless, so that clients see every replica. A cluster IP would tie each client to one.
  clusterIP: None
  selector:
    app.kubernetes.io/name: nnservice
  ports:
    - {name: grpc, port: 8001, targetPort: grpc}
    - {name: metrics, port: 9100, targetPort: metrics}
