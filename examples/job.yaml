# docs/gating.md has the steps: build the image, bring it to the cluster, and apply this file.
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
      enableServiceLinks: false  # a Service named vllm would set VLLM_PORT to a URL, which stops each engine
      runtimeClassName: nvidia  # k3s needs it. Remove it if `kubectl get runtimeclass` does not list it
      containers:
        - name: tqconf
          image: localhost/vllm-tqconf:1  # built from examples/Dockerfile
          imagePullPolicy: IfNotPresent
          command:
            - sh
            - -c
            - /tqconf/tools/run-in-image.sh -m sm120 --tq-report=/tmp/report; status=$?; cat /tmp/report/report.md; exit $status
          env:
            - name: TQCONF_PATCH  # what the image's own entry point does before it serves; vLLM's does nothing
              value: ""
          resources:
            limits:
              nvidia.com/gpu: 1
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory}
