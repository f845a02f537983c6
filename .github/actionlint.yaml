self-hosted-runner:
  labels: [gpu, assay]
config-variables: [ASSAY_RUNNERS]
