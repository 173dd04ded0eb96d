# DeepSeek V3.2 on one node with eight H200s, in FP8 as published. It fits by arithmetic, and has not been run.
# The weights are downloaded once, into the ReadWriteMany claim hub-cache of 800Gi, which you create first.
apiVersion: serving.kvferry.dev/v1alpha1
kind: InferenceService
metadata:
  name: deepseek
spec:
  model:
    name: deepseek-ai/DeepSeek-V3.2
    cache:
      persistentVolumeClaim: {claimName: hub-cache}
  engine:
    tensorParallelSize: 8  # which gives each worker eight GPUs
    enableDpAttention: true
    maxNumBatchedTokens: 2048  # of each rank; the experts see those of all eight
  api:
    toolCallParser: deepseek_v32
    # The model comes without a template.
    chatTemplate: |-
      {{- bos_token -}}
      {%- for m in messages -%}
        {%- if m.role == "user" -%}<｜User｜>{{ m.content }}<｜Assistant｜>
        {%- elif m.role == "assistant" -%}
          {%- if m.reasoning_content and m.content.endswith("function_calls>") -%}<think>{{ m.reasoning_content }}{%- endif -%}
          </think>{{ m.content }}{{ eos_token }}
        {%- else -%}{{ m.content }}
        {%- endif -%}
      {%- endfor -%}
      {{- "<think>" if thinking else "</think>" -}}
  autoscaling:
    wakeSeconds: 1800  # A rollout has no GPUs to spare, so requests wait while the new worker loads.
  # Decode computes the prompts too. With a second such node, raise this to 1.
  prefill:
    replicas: 0
    resources:
      requests: {cpu: 32}
      limits: {memory: 768Gi}
  decode:
    resources:
      requests: {cpu: 32}
      limits: {memory: 768Gi}
