# KV crosses over InfiniBand or RoCE. A device plugin must offer the resource, and the namespace must allow IPC_LOCK:
#   kubectl label namespace NAMESPACE pod-security.kubernetes.io/enforce=privileged --overwrite
apiVersion: serving.kvferry.dev/v1alpha1
kind: InferenceService
metadata:
  name: qwen-rdma
spec:
  model:
    name: Qwen/Qwen3-8B
  rdma: {resource: rdma/hca_shared_devices_a}
  engine:
    hostCacheSize: 16Gi
  prefill:
    gpus: 1
    resources:
      requests: {cpu: 4}
      limits: {memory: 64Gi}
    # RoCE needs a network of its own in the pod, from Multus. On InfiniBand, leave both templates out.
    podTemplate:
      metadata:
        annotations: {k8s.v1.cni.cncf.io/networks: roce}
  decode:
    gpus: 1
    resources:
      requests: {cpu: 4}
      limits: {memory: 64Gi}
    podTemplate:
      metadata:
        annotations: {k8s.v1.cni.cncf.io/networks: roce}
