apiVersion: apps/v1
kind: Deployment
metadata:
  name: nnservice-example
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nnservice-example
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nnservice-example
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        # The sockets take this group from their volume, and every container of the pod is in it.
        fsGroup: 10000
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        # A native sidecar: it starts before the application, and is stopped after it.
        - name: nnservice
          image: nnservice
          restartPolicy: Always
          args:
            - serve
            - --socket=/run/nnservice/nn.sock
            # On the pod's address, since the kubelet reaches neither a socket nor loopback. It runs no models.
            - --metrics=:9100
            - --log-format=json
          ports:
            - name: metrics
              containerPort: 9100
          # Only this probe makes the application wait.
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 5
          # The daemon takes its threads and its memory limits from these.
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {cpu: "2", memory: 1Gi}
          securityContext:
            runAsUser: 10001
            runAsGroup: 10001
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: socket, mountPath: /run/nnservice}
            - {name: tmp, mountPath: /tmp}
      containers:
        # Put your own here. This one borrows the image for its Python client.
        - name: app
          image: nnservice
          command: [python3, /app/app.py]
          env:
            - {name: NNSERVICE_TARGET, value: "unix:/run/nnservice/nn.sock"}
          # Pools are charged to the application, which allocates them.
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 512Mi}
          securityContext:
            runAsUser: 10002
            runAsGroup: 10002
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            # Read-only lets it connect, but not replace the sockets.
            - {name: socket, mountPath: /run/nnservice, readOnly: true}
            - {name: app, mountPath: /app, readOnly: true}
      volumes:
        - name: socket
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
        - name: tmp  # OpenVINO needs it to open a .tflite file
          emptyDir: {sizeLimit: 16Mi}
        - name: app
          configMap: {name: nnservice-example}
