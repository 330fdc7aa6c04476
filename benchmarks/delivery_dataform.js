// Time Dataform CLI's own emitter on an execution graph, with a loopback client instead of Google's.
// Usage: node delivery_dataform.js NODE_MODULES GRAPH PORT EVENTS_OUT
const fs = require("fs");
const { createRequire } = require("module");
const path = require("path");

const [modules, graphPath, port, outputPath] = process.argv.slice(2);
const { LineageEmitter, LineagePayloadBuilder, dataform } = require("../tests/fakes/dataform_bundle.js").load(modules);
const requireFromCli = createRequire(path.resolve(modules, "@dataform/cli/bundle.js"));
const requireFromLineage = createRequire(requireFromCli.resolve("@google-cloud/lineage"));
const { grpc, googleAuthLibrary } = requireFromLineage("google-gax");
const { LineageClient } = requireFromLineage("@google-cloud/lineage");

// The emitter starts every call at once, and queued calls would exceed its 2 s deadline, so concurrency is limited
// to that of bq_lineage.
const MAX_IN_FLIGHT = 512;

async function main() {
  const client = new LineageClient({
    apiEndpoint: "127.0.0.1",
    port: Number(port),
    projectId: "acme",
    sslCreds: grpc.credentials.createInsecure(),
    authClient: new googleAuthLibrary.OAuth2Client(),
  });
  await client.initialize();
  const { RUNNING, SUCCESSFUL } = dataform.ActionResult.ExecutionStatus;
  const actionResults = JSON.parse(fs.readFileSync(graphPath)).actions.flatMap((action, index) => [
    [action, { status: RUNNING }],
    [action, { status: SUCCESSFUL, tasks: [{ metadata: { bigquery: { jobId: `dataform-${index}` } } }] }],
  ]);
  const emitter = new LineageEmitter({ projectId: "acme", location: "US" }, { projectDir: "/shop" }, () => client);
  const wallStart = performance.now();
  const cpuStart = process.cpuUsage();
  for (const [action, result] of actionResults) {
    while (emitter.pending.size >= MAX_IN_FLIGHT) {
      await emitter.pending.values().next().value;
    }
    emitter.emitForAction(action, result);
  }
  await Promise.all(emitter.pending);
  const { user, system } = process.cpuUsage(cpuStart);
  console.log(actionResults.length, (performance.now() - wallStart) / 1e3, (user + system) / 1e6);
  const builder = new LineagePayloadBuilder("/shop");
  const events = actionResults.map(([action, result]) => builder.build(action, result, "acme", "us", "acme"));
  fs.writeFileSync(outputPath, JSON.stringify(events));
  await client.close();
}

main();
