# Trains on one node, and goes on from the last checkpoint when the pod is replaced.
# Put recipe.yaml and the data on the claim llmft-job, name your copy of the image, and run:
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: llmft
spec:
  podFailurePolicy:
    rules:
      - action: Ignore                           # an eviction does not count as a failure
        onPodConditions: [{type: DisruptionTarget}]
      - action: FailJob                          # status 2 is a mistake that only you can mend
        onExitCodes: {operator: In, values: [2]}
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 300         # after SIGTERM, llmft ends its step and saves
      containers:
        - name: llmft
          image: llmft                           # from deploy/Dockerfile
          args: [train, recipe.yaml, autoresume=true]
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: job, mountPath: /job}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: job
          persistentVolumeClaim: {claimName: llmft-job}
        - name: shared-memory                    # NCCL needs more than a container's 64 MB
          emptyDir: {medium: Memory}
