# A Workflows definition that executes the Cloud Run job for one finished Dataform invocation.
# `event` is a Pub/Sub message with Dataform's completion log entry. See docs/cloud-run.md for the setup.
main:
  params: [event]
  steps:
    - parse_entry:
        assign:
          - entry: ${json.decode(base64.decode(event.data.message.data))}
          # `logName` contains the project id, whereas the entry's labels contain the project number.
          - log_name_parts: ${text.split(entry.logName, "/")}
          - labels: ${entry.resource.labels}
          - parent: ${"projects/" + log_name_parts[1] + "/locations/" + labels.location}
          - repository: ${parent + "/repositories/" + labels.repository_id}
          - invocation: ${repository + "/workflowInvocations/" + entry.jsonPayload.workflowInvocationId}
    - execute_job:
        call: googleapis.run.v2.projects.locations.jobs.run
        args:
          name: ${sys.get_env("JOB_NAME")}
          body:
            overrides:
              taskCount: 1
              containerOverrides:
                - args: [dataform, "${invocation}"]
          connector_params:
            skip_polling: true
