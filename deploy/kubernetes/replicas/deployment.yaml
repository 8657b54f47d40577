apiVersion: apps/v1
kind: Deployment
metadata:
  name: nnservice
spec:
  # No `replicas`: that is the autoscaler's.
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: nnservice
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nnservice
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # More than --drain-delay and --drain-timeout together.
      terminationGracePeriodSeconds: 35
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: nnservice
      securityContext:
        runAsNonRoot: true
        fsGroup: 10000
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: nnservice
          image: nnservice
          args:
            - serve
            - --listen=:8001
            - --tls-cert=/etc/nnservice/tls/tls.crt
            - --tls-key=/etc/nnservice/tls/tls.key
            - --tokens=/etc/nnservice/tokens/tokens
            - --metrics=:9100
            - --log-format=json
            - --connection-age=30
            - --drain-delay=5
            - --drain-timeout=25
          ports:
            - name: grpc
              containerPort: 8001
            - name: metrics
              containerPort: 9100
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 1
            failureThreshold: 600
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 5
          # The daemon takes its threads and its memory limits from these.
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext:
            runAsUser: 10001
            runAsGroup: 10001
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          # Whole folders: a file mounted by subPath would never be rotated.
          volumeMounts:
            - {name: tls, mountPath: /etc/nnservice/tls, readOnly: true}
            - {name: tokens, mountPath: /etc/nnservice/tokens, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp  # OpenVINO needs it to open a .tflite file
          emptyDir: {sizeLimit: 16Mi}
        - name: tls
          secret: {secretName: nnservice-tls, defaultMode: 0440}
        - name: tokens
          secret: {secretName: nnservice-tokens, defaultMode: 0440}
