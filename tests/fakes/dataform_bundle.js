// Access the classes inside @dataform/cli, whose bundle exports nothing and starts the command line when loaded.
//
//   const { LineagePayloadBuilder, dataform } = require("./dataform_bundle.js").load(nodeModules);
//
// As a program, `node dataform_bundle.js DIRECTORY run ...` is `dataform run ...`, and also saves in DIRECTORY the
// execution graph, and the RunResult both as a plain object and in protobuf's JSON form.
const fs = require("fs");
const Module = require("module");
const path = require("path");

// For each bundle layout: the statement that starts the command line, and the object to export in its place.
const LAYOUTS = [
  {
    start: "\nvar cliExports = requireCli();",
    exports: "{ ...requireTs(), ...requireEmitter(), ...requirePayload_builder(), ...requireRun(), ...requireCli$1() }",
  },
  { start: "\nrunCli();", exports: "{ dataform, LineageEmitter, LineagePayloadBuilder, Runner, runCli }" },
];

function load(nodeModules = process.env.DATAFORM_NODE_MODULES) {
  const file = path.resolve(nodeModules, "@dataform/cli/bundle.js");
  const source = fs.readFileSync(file, "utf8");
  const layout = LAYOUTS.find(({ start }) => source.includes(start));
  if (!layout) {
    throw new Error(`${file} has an unknown layout`);
  }
  const bundle = new Module(file);
  bundle.filename = file;
  bundle.paths = Module._nodeModulePaths(path.dirname(file));
  bundle._compile(`${source.slice(0, source.lastIndexOf(layout.start))}\nmodule.exports = ${layout.exports};`, file);
  return bundle.exports;
}

function recordRun() {
  const [directory] = process.argv.splice(2, 1);
  const saveJson = (name, value) => fs.writeFileSync(path.join(directory, name), `${JSON.stringify(value, null, 4)}\n`);
  const { dataform, Runner, runCli } = load();
  const { result } = Runner.prototype;
  Runner.prototype.result = async function () {
    const runResult = await result.call(this);
    saveJson("execution.json", this.graph);
    saveJson("run-result.json", runResult);
    saveJson("run-result.proto.json", dataform.RunResult.create(runResult));
    return runResult;
  };
  runCli();
}

module.exports = { load };
if (require.main === module) {
  recordRun();
}
