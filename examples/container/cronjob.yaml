# Keeps the draft of the service `vllm` fresh. That runs the image of the Dockerfile in one pod, with
# the same three volumes, the same secret, and SPECFLOW_RECORD=/logs.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: specflow-maintain
spec:
  schedule: "0 * * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0  # the next hour's run tries again
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: maintain
              image: vllm-with-specflow
              command: [specflow]
              args:
                - +experiment=llama3_eagle3
                - pipeline=maintain
                - target.path=/my-model
                - maintain.url=http://vllm:8000
                - data.path=/logs
                - publish.path=/drafts/current
                - logger=csv
              envFrom:
                - secretRef:
                    name: specflow  # SPECFLOW_TOKEN, and SPECFLOW_API_KEY if vLLM has a key
              resources:
                limits:
                  nvidia.com/gpu: 1
              volumeMounts:
                - {name: my-model, mountPath: /my-model, readOnly: true}
                - {name: logs, mountPath: /logs, readOnly: true}
                - {name: drafts, mountPath: /drafts}
          volumes:
            - {name: my-model, persistentVolumeClaim: {claimName: my-model}}
            - {name: logs, persistentVolumeClaim: {claimName: logs}}
            - {name: drafts, persistentVolumeClaim: {claimName: drafts}}
