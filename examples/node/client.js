// Prepares a model file that has one float32 input and one float32 output, and runs it on the numbers given.
//
//     node client.js TARGET FILE NUMBER...
const fs = require("node:fs");
const path = require("node:path");
const { promisify } = require("node:util");
const grpc = require("@grpc/grpc-js");
const loader = require("@grpc/proto-loader");

// The client class is generated from the .proto files as they load.
const includeDirs = [path.join(__dirname, "../../protos")];
const definition = loader.loadSync("nnservice/v1/service.proto", { includeDirs, longs: Number, defaults: true });
const { NeuralNetworks } = grpc.loadPackageDefinition(definition).nnservice.v1;

// With no lease, the model stays until it has been idle for a while.
function prepare(client, file) {
  return new Promise((resolve, reject) => {
    const call = client.PrepareModel((error, info) => (error ? reject(error) : resolve(info)));
    const pieces = fs.createReadStream(file, { highWaterMark: 1 << 20 }).map((data) => ({ data }));
    pieces.on("error", reject).pipe(call);
  });
}

async function run(client, model, values) {
  // Tensors are little-endian, whatever this machine is.
  const data = Buffer.alloc(4 * values.length);
  values.forEach((value, index) => data.writeFloatLE(value, 4 * index));
  // An extent that the model leaves open is -1. Here the first takes what the fixed ones leave, and any other is 1.
  const declared = model.inputs[0].shape;
  const fixed = declared.reduce((product, extent) => product * Math.abs(extent), 1);
  const shape = declared.map((extent, axis) => (axis === declared.indexOf(-1) ? values.length / fixed : Math.abs(extent)));

  const type = "ELEMENT_TYPE_FLOAT32";
  const request = { model: model.id, inputs: [{ data, shape, type }], outputs: [{ type }] };
  const [output] = (await promisify(client.Execute).call(client, request)).outputs;
  const results = Array.from({ length: output.length / 4 }, (_, index) => output.data.readFloatLE(4 * index));
  return { name: output.name, shape: output.shape, values: results };
}

async function main([target, file, ...numbers]) {
  if (!numbers.length) throw new Error("usage: node client.js TARGET FILE NUMBER...");
  const options = { "grpc.max_receive_message_length": -1, "grpc.enable_http_proxy": 0 };
  const client = new NeuralNetworks(target, grpc.credentials.createInsecure(), options);
  try {
    console.log(JSON.stringify(await run(client, await prepare(client, file), numbers.map(Number))));
  } finally {
    client.close();
  }
}

main(process.argv.slice(2)).catch((error) => {
  console.error(error.message);
  process.exitCode = 1;
});
