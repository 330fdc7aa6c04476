# Test, build and push the image, and deploy it as a Cloud Run job. See docs/cloud-run.md for the setup.
substitutions:
  _REGION: us-central1
  _JOB: bq-lineage
  _IMAGE: ${_REGION}-docker.pkg.dev/${PROJECT_ID}/bq-lineage/bq-lineage
  _SERVICE_ACCOUNT: bq-lineage@${PROJECT_ID}.iam.gserviceaccount.com
  # The bq-lineage command and its arguments, separated by commas.
  _ARGS: jobs,--since=3h
  _TO: gcp
  _STATE: gs://${PROJECT_ID}-bq-lineage/state
  _TASKS: "1"

steps:
  - id: test
    name: python:3.13-slim
    script: |
      #!/usr/bin/env bash
      set -euo pipefail
      python -m venv /tmp/test
      /tmp/test/bin/python -m pip install --quiet -c constraints.txt ".[test]"
      /tmp/test/bin/python -m pytest -q

  # COMMIT_SHA is empty unless a trigger started the build, so the image tag is BUILD_ID.
  - id: build
    name: gcr.io/cloud-builders/docker
    args: [build, "--tag=${_IMAGE}:${BUILD_ID}", .]

  # `images` are pushed only after the last step, which is too late to deploy them.
  - id: push
    name: gcr.io/cloud-builders/docker
    args: [push, "${_IMAGE}:${BUILD_ID}"]

  - id: deploy
    name: gcr.io/google.com/cloudsdktool/cloud-sdk:slim
    entrypoint: gcloud
    args:
      - run
      - jobs
      - deploy
      - ${_JOB}
      - --region=${_REGION}
      - --image=${_IMAGE}:${BUILD_ID}
      - --service-account=${_SERVICE_ACCOUNT}
      - --args=${_ARGS}
      # Environment variables also apply to an execution that overrides --args, for example with `flush`.
      - --set-env-vars=BQ_LINEAGE_SHARD=auto,BQ_LINEAGE_STATE=${_STATE},BQ_LINEAGE_TO=${_TO},BQ_LINEAGE_PROJECT=${PROJECT_ID}
      - --tasks=${_TASKS}
      - --memory=1Gi
      - --task-timeout=50m
      # A task with undelivered events exits with code 75. Its retry sends only the events that have no receipt.
      - --max-retries=3

images:
  - ${_IMAGE}:${BUILD_ID}

timeout: 1800s

options:
  dynamicSubstitutions: true
  # Cloud Build rejects a build with a user-specified service account unless `logging` is set.
  logging: CLOUD_LOGGING_ONLY
