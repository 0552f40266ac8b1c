# kubectl apply -f examples/job.yaml && kubectl logs -f job/tqconf
apiVersion: batch/v1
kind: Job
metadata:
  name: tqconf
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 2700
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: tqconf
          image: my-vllm-tqconf  # built from examples/Dockerfile
          command:
            - sh
            - -c
            - /tqconf/tools/run-in-image.sh -m sm120 --tq-report=/tmp/report; status=$?; cat /tmp/report/report.md; exit $status
          env:
            - name: TQCONF_PATCH  # what the image's own entry point does before it serves
              value: python3 -m vllm._genesis.patches.apply_all
          resources:
            limits:
              nvidia.com/gpu: 1
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory}
