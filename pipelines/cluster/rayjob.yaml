---
# A KubeRay RayJob that runs `dvc repro`. In the workspace, with run.storage and run.tracking_uri set:
#   kubectl create configmap rotdet-workspace --from-file=params.yaml --from-file=dvc.yaml
#   kubectl create secret generic rotdet --from-env-file=FILE
#   kubectl apply -f rayjob.yaml
#   rotdet cluster pull --name dota
# FILE sets the AWS_* and MLFLOW_TRACKING_* variables. The image is the Dockerfile's CUDA one.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rotdet
spec:
  entrypoint: rotdet cluster run --name dota --params /workspace/params.yaml
  shutdownAfterJobFinishes: true
  backoffLimit: 3  # a new cluster resumes from the newest checkpoint
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}  # KubeRay 1.6 or later generates the token and passes it to every pod
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # the head prepares the data and runs the driver
      template:
        spec:
          securityContext: &user {runAsNonRoot: true, runAsUser: 10001}
          containers:
            - name: head
              image: &image rotdet:latest
              envFrom: &secrets [{secretRef: {name: rotdet}}]
              env: &environment
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_USAGE_STATS_REPORT_URL, value: "unsent:"}
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "120"}
              resources:
                limits: {cpu: 8, memory: 16Gi, ephemeral-storage: 100Gi}
              volumeMounts: [{name: workspace, mountPath: /workspace}]
          volumes: [{name: workspace, configMap: {name: rotdet-workspace}}]
    workerGroupSpecs:
      - groupName: gpu
        replicas: 4  # run.workers
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            securityContext: *user
            containers:
              - name: worker
                image: *image
                envFrom: *secrets
                env: *environment
                resources:
                  limits: {cpu: 8, memory: 32Gi, ephemeral-storage: 50Gi, nvidia.com/gpu: 1}
