// Answers each connection with how many it has had, through a worker and a child process.
const { execFile } = require("child_process");
const { Worker } = require("worker_threads");

const worker = new Worker(
  `const { parentPort } = require("worker_threads");
   let count = 0;
   parentPort.on("message", () => parentPort.postMessage(++count));`,
  { eval: true },
);
require("fs").watch("/var/tmp", () => {});
require("net")
  .createServer((connection) => {
    worker.once("message", (count) => execFile("echo", [count], (_, text) => connection.end(text)));
    setTimeout(() => worker.postMessage(null), 10);
  })
  .listen(7000);
