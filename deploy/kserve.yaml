# Set `image` to where you pushed `make image`, and `storageUri` to your model repository.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: triton-rustops
spec:
  annotations:
    prometheus.kserve.io/port: "8002"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - name: triton
      version: "2"
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: registry.example.com/triton-rustops:gpu
      args: [rustops, serve, /mnt/models, --http-port=8080, --grpc-port=9000]
      ports:
        - { containerPort: 8080, protocol: TCP }
      readinessProbe:
        httpGet: { path: /v2/health/ready, port: 8080 }
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: { drop: [ALL] }
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: text-detector
spec:
  predictor:
    minReplicas: 1
    maxReplicas: 8
    # Requests in flight per replica: one batch of 4 running, and one waiting.
    scaleMetric: concurrency
    scaleTarget: 8
    model:
      runtime: triton-rustops
      modelFormat: { name: triton }
      protocolVersion: v2
      storageUri: pvc://models/model_repository
      resources:
        requests: { cpu: "4", memory: 8Gi }
        limits: { cpu: "4", memory: 8Gi, nvidia.com/gpu: "1" }
