# Two pods of eight GPUs, as one run. This file has not been run on a cluster. See docs/clusters.md.
# Set the image and the claim, then: kubectl apply -f examples/kubernetes/sft.yaml
apiVersion: v1
kind: Service
metadata:
  name: sft
spec:
  # Headless, so that each pod gets a name: <job>-<index>.<service>.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app: sft
---
apiVersion: batch/v1
kind: Job
metadata:
  name: sft
spec:
  # Each pod gets JOB_COMPLETION_INDEX, which is its NODE_RANK.
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # One failure ends every pod, and each of them counts.
  backoffLimit: 6
  # A pod that is still saving must end before its replacement starts.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # When one pod is evicted, all of them save and exit with 143.
      - action: Ignore
        onExitCodes: {operator: In, values: [143]}
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      # A mistake in the flags or the data would only happen again.
      - action: FailJob
        onExitCodes: {operator: In, values: [2]}
  template:
    metadata:
      labels:
        app: sft
    spec:
      subdomain: sft
      restartPolicy: Never
      # Enough for one step and one save.
      terminationGracePeriodSeconds: 600
      containers:
        - name: train
          # Your own image, with this package installed.
          image: registry.example.com/swift-megatron:latest
          # No shell in between, which would keep SIGTERM to itself.
          command: [megatron, sft]
          args:
            - --model=Qwen/Qwen3-8B
            - --dataset=trl-lib/Capybara
            - --torch_dtype=bfloat16
            - --global_batch_size=64
            - --lr=1e-5
            - --save_steps=200
            - --save_total_limit=2
            - --output_dir=/shared/output/sft
            - --resume_from_checkpoint=auto
          env:
            - {name: NNODES, value: "2"}
            - {name: NPROC_PER_NODE, value: "8"}
            - {name: MASTER_ADDR, value: sft-0.sft}
            - {name: MASTER_PORT, value: "29500"}
            - {name: HF_HOME, value: /shared/huggingface}
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # It must be ReadWriteMany, since every rank writes its part of a checkpoint.
        - name: shared
          persistentVolumeClaim: {claimName: training}
        # NCCL needs more shared memory than a container's 64 MiB.
        - name: shm
          emptyDir: {medium: Memory}
