# This manifest fits the schemas of KubeRay 1.7 and Kubernetes, but has never been applied.
# See docs/hosts.md. It needs the KubeRay operator, an image built from the Dockerfile, and a Secret:
#   kubectl create secret generic kvbaton-keys --from-literal=api-key=KEY --from-literal=hf-token=TOKEN
# Only a gated model needs hf-token. KubeRay keeps Ray's token in a Secret named as the RayCluster.
apiVersion: v1
kind: ConfigMap
metadata:
  name: kvbaton
data:
  cluster.yaml: |
    version: 1
    name: kvbaton
    model: Qwen/Qwen3-8B
    backend: triton
    max_model_len: 16384
    router: {host: 0.0.0.0, port: 8000}
    ray: {address: "localhost:6379", wait_s: 1800}
    # `auto` would ask the head, where Mooncake's CUDA build finds no driver.
    kv_transfer: {transport: mooncake}
    prefill: {replicas: 2, gpus: 1, resources: {prefill: 1}}
    decode: {replicas: 1, gpus: 1, resources: {decode: 1}}
---
# All pods share this cache, so the model is downloaded once and outlives them.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kvbaton-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 50Gi}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: kvbaton
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}
  headGroupSpec:
    # The head offers no CPUs, so it runs only the router and the supervisor.
    rayStartParams: {num-cpus: "0"}
    # The head is ready only once it has workers, so they must be able to find it before that.
    headService:
      spec: {clusterIP: None, publishNotReadyAddresses: true}
    template:
      metadata:
        labels: {app: kvbaton-router}
        annotations: {ray.io/overwrite-container-cmd: "true"}
      spec:
        terminationGracePeriodSeconds: 60
        # The image's user is in this group, and so may write to the cache.
        securityContext: &cache-owner {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
        containers:
          - name: head
            image: &image kvbaton:0.7.0
            # `cluster up` is the container's process. Its errors are in the pod's log, SIGTERM
            # drains it, and the container restarts if it ends.
            command: [bash, -ec]
            args:
              - |
                ulimit -n 65536 || true
                eval "${KUBERAY_GEN_RAY_START_CMD/--block/}"
                exec cluster up /config/cluster.yaml --set "ray.address=$POD_IP:6379"
            env:
              - &cache-folder {name: HF_HOME, value: /models}
              - &hub-token
                name: HF_TOKEN
                valueFrom: {secretKeyRef: {name: kvbaton-keys, key: hf-token, optional: true}}
              - name: KVBATON_API_KEY
                valueFrom: {secretKeyRef: {name: kvbaton-keys, key: api-key}}
              - name: POD_IP
                valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # A start may take an hour: ray.wait_s for the pods, and as long again for the weights.
            startupProbe:
              httpGet: {path: /ready, port: 8000}
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 720
            readinessProbe:
              httpGet: {path: /ready, port: 8000}
              periodSeconds: 5
              timeoutSeconds: 5
            # The supervisor restarts a dead router far sooner than this restarts everything.
            livenessProbe:
              httpGet: {path: /health, port: 8000}
              periodSeconds: 10
              timeoutSeconds: 5
              failureThreshold: 18
            resources:
              limits: {cpu: "4", memory: 8Gi}
            volumeMounts:
              - &cache-mount {name: models, mountPath: /models}
              - {name: config, mountPath: /config}
        volumes:
          - &cache {name: models, persistentVolumeClaim: {claimName: kvbaton-models}}
          - {name: config, configMap: {name: kvbaton}}
  workerGroupSpecs:
    - groupName: prefill
      replicas: 2
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {resources: '"{\"prefill\": 1}"'}
      template: &worker
        spec:
          securityContext: *cache-owner
          containers:
            - name: worker
              image: *image
              env: [*cache-folder, *hub-token]
              resources:
                limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: 1}
              volumeMounts: [*cache-mount]
          volumes: [*cache]
    - groupName: decode
      replicas: 1
      minReplicas: 1
      maxReplicas: 8
      rayStartParams: {resources: '"{\"decode\": 1}"'}
      template: *worker
---
apiVersion: v1
kind: Service
metadata:
  name: kvbaton
spec:
  selector: {app: kvbaton-router}
  ports:
    - {name: http, port: 8000}
