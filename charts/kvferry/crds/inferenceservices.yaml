# Generated from operator/kvferry_operator/spec.py by crds/generate. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferenceservices.serving.kvferry.dev
spec:
  group: serving.kvferry.dev
  scope: Namespaced
  names:
    kind: InferenceService
    plural: inferenceservices
    singular: inferenceservice
    shortNames:
    - kvf
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.decode.replicas
        statusReplicasPath: .status.decode.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
      priority: 0
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
      priority: 0
    - name: Prefill
      type: integer
      jsonPath: .status.prefill.readyReplicas
      priority: 0
    - name: Decode
      type: integer
      jsonPath: .status.decode.readyReplicas
      priority: 0
    - name: URL
      type: string
      jsonPath: .status.url
      priority: 0
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    - name: Gateways
      type: integer
      jsonPath: .status.gateway.readyReplicas
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        type: object
        description: A language model served by prefill and decode pods behind an OpenAI-compatible gateway.
        required:
        - spec
        properties:
          spec:
            properties:
              model:
                properties:
                  name:
                    description: A Hugging Face model id; with a volume, just the model's name.
                    maxLength: 256
                    minLength: 1
                    type: string
                  revision:
                    description: The hub branch, tag or commit to load.
                    minLength: 1
                    type: string
                  tokenSecretRef:
                    properties:
                      name:
                        description: The name of a Secret in the service's namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                      key:
                        description: 'The key in that Secret. Default: "token".'
                        minLength: 1
                        type: string
                        default: token
                    required:
                    - name
                    type: object
                    description: A hub token, for gated and private models.
                  cache:
                    description: 'A writable volume into which one pod downloads the model for all: one source as in a pod''s
                      volumes, such as {persistentVolumeClaim: {claimName: hub-cache}}. Default: each pod downloads its own
                      copy.'
                    maxProperties: 1
                    minProperties: 1
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  volume:
                    description: 'A volume that holds the model, in place of the hub: one source as in a pod''s volumes, such
                      as {persistentVolumeClaim: {claimName: weights}}. It is mounted read-only in gateways and workers.'
                    maxProperties: 1
                    minProperties: 1
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  path:
                    description: 'The model''s folder inside the volume. Default: its root.'
                    maxLength: 1024
                    type: string
                required:
                - name
                type: object
                x-kubernetes-validations:
                - message: path is a folder inside volume, so volume must be set
                  rule: '!has(self.path) || has(self.volume)'
                - message: revision applies to the hub, so it cannot go with volume
                  rule: '!has(self.revision) || !has(self.volume)'
                - message: path must stay inside the volume
                  rule: '!has(self.path) || !self.path.matches(''(^|/)[.][.](/|$)'')'
                - message: cache holds hub downloads, so it cannot go with volume
                  rule: '!has(self.cache) || !has(self.volume)'
                description: The model to serve.
              engine:
                properties:
                  device:
                    description: 'Where to run; auto takes a GPU if it can. Default: "auto".'
                    enum:
                    - auto
                    - cpu
                    - cuda
                    type: string
                  dtype:
                    description: 'Type of the weights and the KV cache; auto is the checkpoint''s 16-bit type, or bfloat16.
                      Default: "auto".'
                    enum:
                    - auto
                    - float32
                    - bfloat16
                    - float16
                    type: string
                  quantization:
                    description: Quantize a 16-bit checkpoint while loading it. A quantized one loads by its own config.
                    enum:
                    - fp8
                    - int8
                    - int4
                    type: string
                  kvCacheDtype:
                    description: 'Type of the KV cache; auto is that of the weights, and fp8 takes half of a 16-bit one. Default:
                      "auto".'
                    enum:
                    - auto
                    - fp8
                    type: string
                  tensorParallelSize:
                    description: 'How many devices one worker divides the model over. Default: 1.'
                    maximum: 64
                    minimum: 1
                    type: integer
                  enableDpAttention:
                    description: 'With latent attention, let each device attend for its own requests and hold their KV. Default:
                      false.'
                    type: boolean
                  loadFormat:
                    description: 'auto reads safetensors weights; dummy makes random ones, for benchmarks. Default: "auto".'
                    enum:
                    - auto
                    - dummy
                    type: string
                  hfOverrides:
                    description: A JSON object that replaces fields of the model's config.json.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  maxModelLen:
                    description: 'Most tokens of prompt and answer together. Default: the model''s limit, or what fits.'
                    minimum: 2
                    type: integer
                  maxNumBatchedTokens:
                    description: 'Most tokens computed in one step. Default: by device and role.'
                    minimum: 1
                    type: integer
                  maxNumSeqs:
                    description: 'Most requests running at once. Default: by device.'
                    minimum: 1
                    type: integer
                  maxQueuedRequests:
                    description: 'Most requests waiting on one worker; more get 429. Default: 512, or 8 for each seat.'
                    minimum: 1
                    type: integer
                  maxQueuedTokens:
                    description: 'Most prompt tokens waiting on one worker; more get 429. Default: 1,048,576, or 1,024 full
                      steps.'
                    minimum: 1
                    type: integer
                  pageSize:
                    description: 'Tokens in one page of KV cache. Default: 16.'
                    enum:
                    - 16
                    - 32
                    - 64
                    - 128
                    type: integer
                  kvCacheSize:
                    description: 'KV cache on the device, per worker, such as 4GiB. Default: from the memory available.'
                    pattern: ^\s*(?i:(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?)\s*$
                    x-kubernetes-int-or-string: true
                    minimum: 0
                    exclusiveMinimum: true
                  hostCacheSize:
                    description: 'Host memory per worker for evicted and travelling pages. Default: from the memory available.'
                    pattern: ^\s*(?i:(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?)\s*$
                    x-kubernetes-int-or-string: true
                    minimum: 0
                    exclusiveMinimum: true
                  gpuMemoryUtilization:
                    description: 'Share of a GPU''s memory that the workers on it use in all. Default: 0.9.'
                    exclusiveMinimum: true
                    maximum: 1
                    type: number
                    minimum: 0
                  enforceEager:
                    description: 'Run every operation on its own, without CUDA graphs or recording. Default: false.'
                    type: boolean
                  speculation:
                    description: 'Check guessed tokens in the same step while that is faster. Answers stay the same. Default:
                      "auto".'
                    enum:
                    - auto
                    - 'off'
                    type: string
                  enableReturnDsaTopkIndices:
                    description: 'Let requests ask for the positions that sparse attention chose for each token. Default:
                      false.'
                    type: boolean
                  enableReturnRoutedExperts:
                    description: 'Let requests ask for the experts that each token was routed to. Default: false.'
                    type: boolean
                type: object
                description: How workers of both roles run the model.
              api:
                properties:
                  servedModelName:
                    description: 'The model''s name in the API. Default: the model as given.'
                    type: string
                  chatTemplate:
                    description: 'A Jinja chat template, or a file that holds one. Default: the model''s own.'
                    type: string
                  toolCallParser:
                    description: 'The format of the model''s tool calls; auto tells it from the model. Default: "auto".'
                    enum:
                    - auto
                    - hermes
                    - llama3_json
                    - mistral
                    - deepseek_v3
                    - deepseek_v31
                    - deepseek_v32
                    - openai
                    type: string
                  reasoningParser:
                    description: 'The format of the model''s reasoning; auto tells it from the model. Default: "auto".'
                    enum:
                    - auto
                    - none
                    - deepseek_r1
                    - qwen3
                    - mistral
                    - openai_gptoss
                    type: string
                  disaggregate:
                    description: 'When a prefill worker computes the prompt; auto does so where it pays. Default: "auto".'
                    enum:
                    - auto
                    - always
                    - never
                    type: string
                  routingPolicy:
                    description: 'How workers are chosen; round-robin is a baseline that never fetches from a peer. Default:
                      "cache-aware".'
                    enum:
                    - cache-aware
                    - round-robin
                    type: string
                  restartTimeout:
                    description: 'Seconds that requests wait for a decode worker once all are lost. Default: 120.'
                    minimum: 0
                    type: number
                type: object
                description: How the gateways present the model.
              prefill:
                properties:
                  resources:
                    properties:
                      requests:
                        description: What each pod is sure to get, as in a container.
                        type: object
                        additionalProperties:
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          x-kubernetes-int-or-string: true
                      limits:
                        description: The most that each pod may use, as in a container.
                        type: object
                        additionalProperties:
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          x-kubernetes-int-or-string: true
                    type: object
                    description: 'CPU and memory of each pod. Default: small requests.'
                  podTemplate:
                    properties:
                      metadata:
                        properties:
                          labels:
                            description: More labels. Those that the operator sets cannot be changed.
                            type: object
                            additionalProperties:
                              type: string
                          annotations:
                            description: More annotations.
                            type: object
                            additionalProperties:
                              type: string
                        type: object
                        description: The pods' labels and annotations.
                      spec:
                        description: 'Any fields of a pod''s spec, merged as by kubectl patch: containers, env and volumes
                          merge by name. The container is named after its component: gateway, prefill, decode or redis.'
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    description: An overlay on the pods, for all that has no field.
                  replicas:
                    description: 'How many workers. Default: one, or whatever else scales the role''s Deployment.'
                    minimum: 0
                    type: integer
                  minReplicas:
                    description: 'The fewest workers that the autoscaler keeps; 0 scales to zero. Default: 1.'
                    minimum: 0
                    type: integer
                  maxReplicas:
                    description: The most workers that the autoscaler starts. Setting it turns the autoscaler on.
                    minimum: 1
                    type: integer
                  gpus:
                    description: 'GPUs for each worker: none, or one for each rank. Default: engine.tensorParallelSize if
                      that is set and engine.device is not cpu, and otherwise 0.'
                    maximum: 64
                    minimum: 0
                    type: integer
                  gpuResource:
                    description: 'The name under which nodes offer GPUs, such as amd.com/gpu. Default: "nvidia.com/gpu".'
                    maxLength: 317
                    minLength: 1
                    type: string
                    default: nvidia.com/gpu
                  engine:
                    properties:
                      device:
                        description: 'Where to run; auto takes a GPU if it can. Default: "auto".'
                        enum:
                        - auto
                        - cpu
                        - cuda
                        type: string
                      dtype:
                        description: 'Type of the weights and the KV cache; auto is the checkpoint''s 16-bit type, or bfloat16.
                          Default: "auto".'
                        enum:
                        - auto
                        - float32
                        - bfloat16
                        - float16
                        type: string
                      quantization:
                        description: Quantize a 16-bit checkpoint while loading it. A quantized one loads by its own config.
                        enum:
                        - fp8
                        - int8
                        - int4
                        type: string
                      kvCacheDtype:
                        description: 'Type of the KV cache; auto is that of the weights, and fp8 takes half of a 16-bit one.
                          Default: "auto".'
                        enum:
                        - auto
                        - fp8
                        type: string
                      tensorParallelSize:
                        description: 'How many devices one worker divides the model over. Default: 1.'
                        maximum: 64
                        minimum: 1
                        type: integer
                      enableDpAttention:
                        description: 'With latent attention, let each device attend for its own requests and hold their KV.
                          Default: false.'
                        type: boolean
                      loadFormat:
                        description: 'auto reads safetensors weights; dummy makes random ones, for benchmarks. Default: "auto".'
                        enum:
                        - auto
                        - dummy
                        type: string
                      hfOverrides:
                        description: A JSON object that replaces fields of the model's config.json.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      maxModelLen:
                        description: 'Most tokens of prompt and answer together. Default: the model''s limit, or what fits.'
                        minimum: 2
                        type: integer
                      maxNumBatchedTokens:
                        description: 'Most tokens computed in one step. Default: by device and role.'
                        minimum: 1
                        type: integer
                      maxNumSeqs:
                        description: 'Most requests running at once. Default: by device.'
                        minimum: 1
                        type: integer
                      maxQueuedRequests:
                        description: 'Most requests waiting on one worker; more get 429. Default: 512, or 8 for each seat.'
                        minimum: 1
                        type: integer
                      maxQueuedTokens:
                        description: 'Most prompt tokens waiting on one worker; more get 429. Default: 1,048,576, or 1,024
                          full steps.'
                        minimum: 1
                        type: integer
                      pageSize:
                        description: 'Tokens in one page of KV cache. Default: 16.'
                        enum:
                        - 16
                        - 32
                        - 64
                        - 128
                        type: integer
                      kvCacheSize:
                        description: 'KV cache on the device, per worker, such as 4GiB. Default: from the memory available.'
                        pattern: ^\s*(?i:(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?)\s*$
                        x-kubernetes-int-or-string: true
                        minimum: 0
                        exclusiveMinimum: true
                      hostCacheSize:
                        description: 'Host memory per worker for evicted and travelling pages. Default: from the memory available.'
                        pattern: ^\s*(?i:(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?)\s*$
                        x-kubernetes-int-or-string: true
                        minimum: 0
                        exclusiveMinimum: true
                      gpuMemoryUtilization:
                        description: 'Share of a GPU''s memory that the workers on it use in all. Default: 0.9.'
                        exclusiveMinimum: true
                        maximum: 1
                        type: number
                        minimum: 0
                      enforceEager:
                        description: 'Run every operation on its own, without CUDA graphs or recording. Default: false.'
                        type: boolean
                      speculation:
                        description: 'Check guessed tokens in the same step while that is faster. Answers stay the same. Default:
                          "auto".'
                        enum:
                        - auto
                        - 'off'
                        type: string
                      enableReturnDsaTopkIndices:
                        description: 'Let requests ask for the positions that sparse attention chose for each token. Default:
                          false.'
                        type: boolean
                      enableReturnRoutedExperts:
                        description: 'Let requests ask for the experts that each token was routed to. Default: false.'
                        type: boolean
                    type: object
                    description: Settings for this role, which win over spec.engine.
                  diskCache:
                    properties:
                      size:
                        description: Disk for each worker, such as 100Gi.
                        pattern: ^\s*(?i:(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?)\s*$
                        x-kubernetes-int-or-string: true
                        minimum: 0
                        exclusiveMinimum: true
                      volume:
                        description: 'Where the pages are kept: one source as in a pod''s volumes. With a persistent one they
                          outlive the pod. Default: an emptyDir.'
                        maxProperties: 1
                        minProperties: 1
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    required:
                    - size
                    type: object
                    description: A tier of KV cache on disk, below host memory.
                type: object
                x-kubernetes-validations:
                - message: ask for GPUs with gpus, not in resources.limits
                  rule: '!has(self.resources) || !has(self.resources.limits) || !((has(self.gpuResource) ? self.gpuResource
                    : ''nvidia.com/gpu'') in self.resources.limits)'
                - message: set replicas for a fixed count or maxReplicas, not both
                  rule: '!has(self.replicas) || !has(self.maxReplicas)'
                - message: minReplicas needs maxReplicas
                  rule: '!has(self.minReplicas) || has(self.maxReplicas)'
                - message: minReplicas must not exceed maxReplicas
                  rule: '!has(self.minReplicas) || !has(self.maxReplicas) || self.minReplicas <= self.maxReplicas'
                description: The workers that compute prompts. With none, decode does so.
                default: {}
              decode:
                properties:
                  resources:
                    properties:
                      requests:
                        description: What each pod is sure to get, as in a container.
                        type: object
                        additionalProperties:
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          x-kubernetes-int-or-string: true
                      limits:
                        description: The most that each pod may use, as in a container.
                        type: object
                        additionalProperties:
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          x-kubernetes-int-or-string: true
                    type: object
                    description: 'CPU and memory of each pod. Default: small requests.'
                  podTemplate:
                    properties:
                      metadata:
                        properties:
                          labels:
                            description: More labels. Those that the operator sets cannot be changed.
                            type: object
                            additionalProperties:
                              type: string
                          annotations:
                            description: More annotations.
                            type: object
                            additionalProperties:
                              type: string
                        type: object
                        description: The pods' labels and annotations.
                      spec:
                        description: 'Any fields of a pod''s spec, merged as by kubectl patch: containers, env and volumes
                          merge by name. The container is named after its component: gateway, prefill, decode or redis.'
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    description: An overlay on the pods, for all that has no field.
                  replicas:
                    description: 'How many workers. Default: one, or whatever else scales the role''s Deployment.'
                    minimum: 0
                    type: integer
                  minReplicas:
                    description: 'The fewest workers that the autoscaler keeps; 0 scales to zero. Default: 1.'
                    minimum: 0
                    type: integer
                  maxReplicas:
                    description: The most workers that the autoscaler starts. Setting it turns the autoscaler on.
                    minimum: 1
                    type: integer
                  gpus:
                    description: 'GPUs for each worker: none, or one for each rank. Default: engine.tensorParallelSize if
                      that is set and engine.device is not cpu, and otherwise 0.'
                    maximum: 64
                    minimum: 0
                    type: integer
                  gpuResource:
                    description: 'The name under which nodes offer GPUs, such as amd.com/gpu. Default: "nvidia.com/gpu".'
                    maxLength: 317
                    minLength: 1
                    type: string
                    default: nvidia.com/gpu
                  engine:
                    properties:
                      device:
                        description: 'Where to run; auto takes a GPU if it can. Default: "auto".'
                        enum:
                        - auto
                        - cpu
                        - cuda
                        type: string
                      dtype:
                        description: 'Type of the weights and the KV cache; auto is the checkpoint''s 16-bit type, or bfloat16.
                          Default: "auto".'
                        enum:
                        - auto
                        - float32
                        - bfloat16
                        - float16
                        type: string
                      quantization:
                        description: Quantize a 16-bit checkpoint while loading it. A quantized one loads by its own config.
                        enum:
                        - fp8
                        - int8
                        - int4
                        type: string
                      kvCacheDtype:
                        description: 'Type of the KV cache; auto is that of the weights, and fp8 takes half of a 16-bit one.
                          Default: "auto".'
                        enum:
                        - auto
                        - fp8
                        type: string
                      tensorParallelSize:
                        description: 'How many devices one worker divides the model over. Default: 1.'
                        maximum: 64
                        minimum: 1
                        type: integer
                      enableDpAttention:
                        description: 'With latent attention, let each device attend for its own requests and hold their KV.
                          Default: false.'
                        type: boolean
                      loadFormat:
                        description: 'auto reads safetensors weights; dummy makes random ones, for benchmarks. Default: "auto".'
                        enum:
                        - auto
                        - dummy
                        type: string
                      hfOverrides:
                        description: A JSON object that replaces fields of the model's config.json.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      maxModelLen:
                        description: 'Most tokens of prompt and answer together. Default: the model''s limit, or what fits.'
                        minimum: 2
                        type: integer
                      maxNumBatchedTokens:
                        description: 'Most tokens computed in one step. Default: by device and role.'
                        minimum: 1
                        type: integer
                      maxNumSeqs:
                        description: 'Most requests running at once. Default: by device.'
                        minimum: 1
                        type: integer
                      maxQueuedRequests:
                        description: 'Most requests waiting on one worker; more get 429. Default: 512, or 8 for each seat.'
                        minimum: 1
                        type: integer
                      maxQueuedTokens:
                        description: 'Most prompt tokens waiting on one worker; more get 429. Default: 1,048,576, or 1,024
                          full steps.'
                        minimum: 1
                        type: integer
                      pageSize:
                        description: 'Tokens in one page of KV cache. Default: 16.'
                        enum:
                        - 16
                        - 32
                        - 64
                        - 128
                        type: integer
                      kvCacheSize:
                        description: 'KV cache on the device, per worker, such as 4GiB. Default: from the memory available.'
                        pattern: ^\s*(?i:(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?)\s*$
                        x-kubernetes-int-or-string: true
                        minimum: 0
                        exclusiveMinimum: true
                      hostCacheSize:
                        description: 'Host memory per worker for evicted and travelling pages. Default: from the memory available.'
                        pattern: ^\s*(?i:(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?)\s*$
                        x-kubernetes-int-or-string: true
                        minimum: 0
                        exclusiveMinimum: true
                      gpuMemoryUtilization:
                        description: 'Share of a GPU''s memory that the workers on it use in all. Default: 0.9.'
                        exclusiveMinimum: true
                        maximum: 1
                        type: number
                        minimum: 0
                      enforceEager:
                        description: 'Run every operation on its own, without CUDA graphs or recording. Default: false.'
                        type: boolean
                      speculation:
                        description: 'Check guessed tokens in the same step while that is faster. Answers stay the same. Default:
                          "auto".'
                        enum:
                        - auto
                        - 'off'
                        type: string
                      enableReturnDsaTopkIndices:
                        description: 'Let requests ask for the positions that sparse attention chose for each token. Default:
                          false.'
                        type: boolean
                      enableReturnRoutedExperts:
                        description: 'Let requests ask for the experts that each token was routed to. Default: false.'
                        type: boolean
                    type: object
                    description: Settings for this role, which win over spec.engine.
                  diskCache:
                    properties:
                      size:
                        description: Disk for each worker, such as 100Gi.
                        pattern: ^\s*(?i:(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?)\s*$
                        x-kubernetes-int-or-string: true
                        minimum: 0
                        exclusiveMinimum: true
                      volume:
                        description: 'Where the pages are kept: one source as in a pod''s volumes. With a persistent one they
                          outlive the pod. Default: an emptyDir.'
                        maxProperties: 1
                        minProperties: 1
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    required:
                    - size
                    type: object
                    description: A tier of KV cache on disk, below host memory.
                type: object
                x-kubernetes-validations:
                - message: ask for GPUs with gpus, not in resources.limits
                  rule: '!has(self.resources) || !has(self.resources.limits) || !((has(self.gpuResource) ? self.gpuResource
                    : ''nvidia.com/gpu'') in self.resources.limits)'
                - message: set replicas for a fixed count or maxReplicas, not both
                  rule: '!has(self.replicas) || !has(self.maxReplicas)'
                - message: minReplicas needs maxReplicas
                  rule: '!has(self.minReplicas) || has(self.maxReplicas)'
                - message: minReplicas must not exceed maxReplicas
                  rule: '!has(self.minReplicas) || !has(self.maxReplicas) || self.minReplicas <= self.maxReplicas'
                description: The workers that generate tokens.
                default: {}
              gateway:
                properties:
                  resources:
                    properties:
                      requests:
                        description: What each pod is sure to get, as in a container.
                        type: object
                        additionalProperties:
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          x-kubernetes-int-or-string: true
                      limits:
                        description: The most that each pod may use, as in a container.
                        type: object
                        additionalProperties:
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          x-kubernetes-int-or-string: true
                    type: object
                    description: 'CPU and memory of each pod. Default: small requests.'
                  podTemplate:
                    properties:
                      metadata:
                        properties:
                          labels:
                            description: More labels. Those that the operator sets cannot be changed.
                            type: object
                            additionalProperties:
                              type: string
                          annotations:
                            description: More annotations.
                            type: object
                            additionalProperties:
                              type: string
                        type: object
                        description: The pods' labels and annotations.
                      spec:
                        description: 'Any fields of a pod''s spec, merged as by kubectl patch: containers, env and volumes
                          merge by name. The container is named after its component: gateway, prefill, decode or redis.'
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    description: An overlay on the pods, for all that has no field.
                  replicas:
                    description: 'How many gateways. Default: 2.'
                    minimum: 1
                    type: integer
                    default: 2
                type: object
                description: The pods that serve the API and route requests.
                default: {}
              autoscaling:
                properties:
                  firstTokenSeconds:
                    description: 'The target for the time to an answer''s first token. Default: 2.'
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  interTokenSeconds:
                    description: 'The target for the time between its tokens. Default: 0.1.'
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  idleSeconds:
                    description: 'How long without a request before a role scales to zero. Default: 900.'
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  wakeSeconds:
                    description: 'How long a request waits for a decode worker to start. Default: 600, or api.restartTimeout
                      if that is set and decode.minReplicas is not 0.'
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  startupSeconds:
                    description: 'How long a new worker takes to become ready. Default: as measured.'
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                type: object
                description: The targets for roles that set maxReplicas.
              rdma:
                properties:
                  resource:
                    description: The name under which nodes offer RDMA devices, such as rdma/hca_shared_devices_a.
                    maxLength: 317
                    pattern: ^[-a-z0-9.]+/[-\w.]+$
                    type: string
                  count:
                    description: 'How many of them each worker asks for. Default: 1.'
                    minimum: 1
                    type: integer
                    default: 1
                required:
                - resource
                type: object
                description: 'Carry KV over RDMA. Workers then get the IPC_LOCK capability, which only the privileged Pod
                  Security level allows. Default: TCP.'
              redis:
                properties:
                  resources:
                    properties:
                      requests:
                        description: What each pod is sure to get, as in a container.
                        type: object
                        additionalProperties:
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          x-kubernetes-int-or-string: true
                      limits:
                        description: The most that each pod may use, as in a container.
                        type: object
                        additionalProperties:
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          x-kubernetes-int-or-string: true
                    type: object
                    description: 'CPU and memory of each pod. Default: small requests.'
                  podTemplate:
                    properties:
                      metadata:
                        properties:
                          labels:
                            description: More labels. Those that the operator sets cannot be changed.
                            type: object
                            additionalProperties:
                              type: string
                          annotations:
                            description: More annotations.
                            type: object
                            additionalProperties:
                              type: string
                        type: object
                        description: The pods' labels and annotations.
                      spec:
                        description: 'Any fields of a pod''s spec, merged as by kubectl patch: containers, env and volumes
                          merge by name. The container is named after its component: gateway, prefill, decode or redis.'
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    description: An overlay on the pods, for all that has no field.
                  urlSecretRef:
                    properties:
                      name:
                        description: The name of a Secret in the service's namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                      key:
                        description: 'The key in that Secret. Default: "url".'
                        minLength: 1
                        type: string
                        default: url
                    required:
                    - name
                    type: object
                    description: 'The redis:// or rediss:// URL of an outside Redis. Default: the operator runs one.'
                type: object
                x-kubernetes-validations:
                - message: urlSecretRef names an outside Redis, so resources and podTemplate have no pod to apply to
                  rule: '!has(self.urlSecretRef) || !(has(self.resources) || has(self.podTemplate))'
                description: The Redis in which workers publish the pages they hold.
              ingress:
                properties:
                  host:
                    description: The host name at which clients reach the service.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  className:
                    description: 'The IngressClass. Default: the cluster''s default.'
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  tlsSecretRef:
                    properties:
                      name:
                        description: The name of a Secret in the service's namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                    required:
                    - name
                    type: object
                    description: A TLS certificate for the host.
                  annotations:
                    description: Annotations for the Ingress, which win over the operator's.
                    type: object
                    additionalProperties:
                      type: string
                required:
                - host
                type: object
                description: 'An Ingress for the API. Default: only a Service.'
              httpRoute:
                properties:
                  parentRefs:
                    description: The Gateways to attach to.
                    items:
                      properties:
                        name:
                          description: The name of a Gateway.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                        namespace:
                          description: 'Its namespace. Default: the service''s.'
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                        sectionName:
                          description: 'One of its listeners. Default: all that admit the route.'
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                        port:
                          description: The port of the listeners to attach to.
                          maximum: 65535
                          minimum: 1
                          type: integer
                      required:
                      - name
                      type: object
                    maxItems: 32
                    minItems: 1
                    type: array
                  hostnames:
                    description: 'The host names at which clients reach the service. Default: the listeners''.'
                    items:
                      maxLength: 253
                      pattern: ^(\*\.)?[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                      type: string
                    maxItems: 16
                    type: array
                  scheme:
                    description: 'What the listeners speak, for status.url. Default: "http".'
                    enum:
                    - http
                    - https
                    type: string
                    default: http
                  timeoutSeconds:
                    description: 'The longest that an answer may take; 0 leaves it to the Gateway. Default: 3600.'
                    maximum: 99999
                    minimum: 0
                    type: integer
                    default: 3600
                  annotations:
                    description: Annotations for the HTTPRoute.
                    type: object
                    additionalProperties:
                      type: string
                required:
                - parentRefs
                type: object
                description: A Gateway API HTTPRoute for the API.
              tenantsSecretRef:
                properties:
                  name:
                    description: The name of a Secret in the service's namespace.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  key:
                    description: 'The key in that Secret. Default: "tenants.yaml".'
                    minLength: 1
                    type: string
                    default: tenants.yaml
                required:
                - name
                type: object
                description: 'A file of named tenants and their keys. Default: one key, generated into NAME-keys.'
              networkPolicy:
                properties:
                  enabled:
                    description: 'Let only this service''s pods reach its workers and its Redis. Default: true.'
                    type: boolean
                    default: true
                type: object
                description: Who may connect to the pods.
                default: {}
              image:
                description: 'The kvferry image. Default: the operator''s.'
                minLength: 1
                type: string
              imagePullPolicy:
                description: 'When nodes pull the image. Default: as for the operator.'
                enum:
                - Always
                - IfNotPresent
                - Never
                type: string
              imagePullSecrets:
                description: Credentials for the image's registry.
                items:
                  properties:
                    name:
                      description: The name of a Secret in the service's namespace.
                      maxLength: 253
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                      type: string
                  required:
                  - name
                  type: object
                type: array
              logLevel:
                description: 'The least level to log. Default: "info".'
                enum:
                - debug
                - info
                - warning
                - error
                type: string
                default: info
            required:
            - model
            type: object
            x-kubernetes-validations:
            - message: prefill.gpus must be 0 or the role's engine.tensorParallelSize, which is 1 unless set; leave gpus out
                to get one for each rank
              rule: '!has(self.prefill) || !has(self.prefill.gpus) || self.prefill.gpus in [0, has(self.prefill.engine) &&
                has(self.prefill.engine.tensorParallelSize) ? self.prefill.engine.tensorParallelSize : (has(self.engine) &&
                has(self.engine.tensorParallelSize) ? self.engine.tensorParallelSize : 1)]'
            - message: decode.gpus must be 0 or the role's engine.tensorParallelSize, which is 1 unless set; leave gpus out
                to get one for each rank
              rule: '!has(self.decode) || !has(self.decode.gpus) || self.decode.gpus in [0, has(self.decode.engine) && has(self.decode.engine.tensorParallelSize)
                ? self.decode.engine.tensorParallelSize : (has(self.engine) && has(self.engine.tensorParallelSize) ? self.engine.tensorParallelSize
                : 1)]'
            description: The service that is wanted.
          status:
            properties:
              observedGeneration:
                description: The generation of the spec last acted on.
                type: integer
              conditions:
                description: The state of the service.
                items:
                  properties:
                    type:
                      description: 'Ready: all runs as the spec says. Available: requests can be answered.'
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    reason:
                      description: The cause, in one word.
                      type: string
                    message:
                      description: The cause, in full.
                      type: string
                    observedGeneration:
                      description: The generation of the spec that the condition is about.
                      type: integer
                    lastTransitionTime:
                      description: When the status last changed.
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              selector:
                description: The labels of the decode pods, for the scale subresource.
                type: string
              url:
                description: Where clients reach the service.
                type: string
              apiKeySecret:
                description: The Secret whose api-key entry clients must present.
                type: string
              gateway:
                properties:
                  replicas:
                    description: How many pods are wanted.
                    type: integer
                  readyReplicas:
                    description: How many are ready.
                    type: integer
                required:
                - replicas
                - readyReplicas
                type: object
                description: The gateway pods.
              prefill:
                properties:
                  replicas:
                    description: How many pods are wanted.
                    type: integer
                  readyReplicas:
                    description: How many are ready.
                    type: integer
                required:
                - replicas
                - readyReplicas
                type: object
                description: The prefill pods.
              decode:
                properties:
                  replicas:
                    description: How many pods are wanted.
                    type: integer
                  readyReplicas:
                    description: How many are ready.
                    type: integer
                required:
                - replicas
                - readyReplicas
                type: object
                description: The decode pods.
              redis:
                properties:
                  replicas:
                    description: How many pods are wanted.
                    type: integer
                  readyReplicas:
                    description: How many are ready.
                    type: integer
                required:
                - replicas
                - readyReplicas
                type: object
                description: The Redis pod.
              rollout:
                properties:
                  phase:
                    description: Complete, Waiting (for the hub), Progressing, Returning or Failed.
                    enum:
                    - Complete
                    - Waiting
                    - Progressing
                    - Returning
                    - Failed
                    type: string
                  message:
                    description: What is being done, or why it failed.
                    type: string
                  revision:
                    description: Names the pod templates that were last rolled out in full.
                    type: string
                  targetRevision:
                    description: Names the pod templates that are being rolled out.
                    type: string
                  modelCommit:
                    description: The hub commit that the pods of that last revision load.
                    type: string
                required:
                - phase
                - message
                type: object
                description: How far the pods are on their way to the spec.
              transfer:
                properties:
                  transports:
                    description: What has carried KV between workers, such as tcp or rc_mlx5.
                    items:
                      type: string
                    type: array
                  warning:
                    description: Set while fetching KV is slower than computing it.
                    type: string
                required:
                - transports
                type: object
                description: How KV travels between workers.
              autoscaling:
                properties:
                  lastDecision:
                    description: The autoscaler's last change, and why it made it.
                    type: string
                  problem:
                    description: Why the gateways cannot be read, or the workers scaled.
                    type: string
                type: object
                description: What the autoscaler has done.
            type: object
            description: The service as the operator last saw it.
        x-kubernetes-validations:
        - rule: self.metadata.name.matches('^[a-z][-a-z0-9]{0,54}$')
          message: metadata.name names Services, so it must start with a letter, hold no dot and have at most 55 characters
