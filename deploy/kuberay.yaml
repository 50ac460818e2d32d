# This manifest is untested: it has never been applied. See docs/hosts.md.
# It needs the KubeRay operator, an image built from the Dockerfile, and an API key:
#   kubectl create secret generic kvbaton --from-literal=api-key=KEY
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
    prefill: {replicas: 2, gpus: 1, resources: {prefill: 1}}
    decode: {replicas: 1, gpus: 1, resources: {decode: 1}}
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
    template:
      metadata:
        labels: {app: kvbaton-router}
      spec:
        terminationGracePeriodSeconds: 60
        containers:
          - name: head
            image: kvbaton
            env:
              - name: KVBATON_API_KEY
                valueFrom: {secretKeyRef: {name: kvbaton, key: api-key}}
              - name: POD_IP
                valueFrom: {fieldRef: {fieldPath: status.podIP}}
            lifecycle:
              # The command runs in the background, because the workers' pods cannot find the head
              # until this hook returns.
              postStart:
                exec:
                  command:
                    - sh
                    - -c
                    - >-
                      (until ray health-check; do sleep 1; done;
                      cluster up /config/cluster.yaml --set ray.address=$POD_IP:6379 --detach)
                      > up.log 2>&1 &
              preStop:
                exec: {command: [cluster, down]}
            resources:
              limits: {cpu: "4", memory: 8Gi}
            volumeMounts:
              - {name: config, mountPath: /config}
        volumes:
          - {name: config, configMap: {name: kvbaton}}
  workerGroupSpecs:
    - groupName: prefill
      replicas: 2
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {resources: '"{\"prefill\": 1}"'}
      template:
        spec:
          containers:
            - name: worker
              image: kvbaton
              resources:
                limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: 1}
    - groupName: decode
      replicas: 1
      minReplicas: 1
      maxReplicas: 8
      rayStartParams: {resources: '"{\"decode\": 1}"'}
      template:
        spec:
          containers:
            - name: worker
              image: kvbaton
              resources:
                limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: 1}
---
apiVersion: v1
kind: Service
metadata:
  name: kvbaton
spec:
  selector: {app: kvbaton-router}
  ports:
    - {name: http, port: 8000}
