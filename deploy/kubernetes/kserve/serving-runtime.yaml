apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: nnservice
spec:
  annotations:
    prometheus.kserve.io/port: "9100"
    prometheus.kserve.io/path: /metrics
  protocolVersions: [v2, grpc-v2]
  # Not selected automatically: an InferenceService asks for it with `runtime: nnservice`.
  supportedModelFormats:
    - {name: onnx, version: "1"}
    - {name: nnapi, version: "1"}
  containers:
    - name: kserve-container
      image: nnservice
      args:
        - serve
        - --models=/mnt/models
        - --listen=:8001
        # KServe's router speaks plain text to its runtimes, so the gateway or the mesh must authenticate callers.
        - --insecure
        - --metrics=:9100
        - --log-format=json
        - --drain-delay=5
        - --drain-timeout=20
      # Knative allows one port, and takes it for HTTP/2 by this name. It serves both gRPC and REST, by HTTP/1.1 too.
      ports:
        - {name: h2c, containerPort: 8001, protocol: TCP}
      # The port opens before the models have loaded, so the default probe would be ready too soon.
      readinessProbe:
        httpGet: {path: /readyz, port: 9100}
        periodSeconds: 5
        timeoutSeconds: 3
      resources:
        requests: {cpu: "2", memory: 2Gi}
        limits: {cpu: "2", memory: 2Gi}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
        seccompProfile:
          type: RuntimeDefault
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
  volumes:
    - name: tmp  # OpenVINO needs it to open a .tflite file
      emptyDir: {sizeLimit: 16Mi}
