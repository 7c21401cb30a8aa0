// Runs cells of JavaScript or TypeScript. Each arrives as a line of JSON on the descriptor that the
// first argument names, and is answered with a line "begun" and a line "done".
'use strict'

const { createRequire, stripTypeScriptTypes } = require('node:module')
const net = require('node:net')
const path = require('node:path')
const readline = require('node:readline')
const util = require('node:util')
const vm = require('node:vm')
const { toScript } = require('./cells.cjs')

// A cell's declarations are global, so they could hide these from the kernel.
const { JSON, Object, Promise, String, console, process, setImmediate } = globalThis
const [descriptor, language] = process.argv.splice(2)
const channel = new net.Socket({ fd: Number(descriptor) })
const cellFile = path.join(process.cwd(), 'cell.js')
let interrupt = () => {}

// The line has to be out before a cell blocks the event loop, and after all that the cell wrote.
for (const stream of [channel, process.stdout, process.stderr]) stream._handle.setBlocking(true)

const send = (message) => channel.write(JSON.stringify(message) + '\n')

function evaluate(code) {
  const { names, script } = toScript(code)
  for (const name of names) {
    // Some of Node's own globals, such as `crypto`, cannot be assigned to as they are.
    if (!Object.getOwnPropertyDescriptor(globalThis, name)?.writable) {
      const variable = { value: undefined, writable: true, configurable: true }
      Object.defineProperty(globalThis, name, variable)
    }
  }
  return new Promise((resolve, reject) => {
    interrupt = () => reject({ name: 'KeyboardInterrupt', message: 'the cell was interrupted' })
    send({ type: 'begun' })
    const value = vm.runInThisContext(script, {
      filename: cellFile,
      importModuleDynamically: vm.constants.USE_MAIN_CONTEXT_DEFAULT_LOADER,
      breakOnSigint: true, // for a loop that never yields
      displayErrors: false,
    })
    // Not `resolve(value)`, after which `interrupt` could not end the wait for a promise.
    Promise.resolve(value).then(resolve, reject)
  })
}

function formats(value) {
  if (typeof value === 'string') return { 'text/plain': value }
  const shown = { 'text/plain': util.inspect(value, { depth: 4 }) }
  if (Array.isArray(value) || (value && Object.getPrototypeOf(value) === Object.prototype)) {
    try {
      shown['application/json'] = JSON.parse(JSON.stringify(value))
    } catch {} // it has a cycle or a BigInt
  }
  return shown
}

function describe(thrown) {
  if (typeof thrown?.message !== 'string') return { name: 'Error', value: util.format('%s', thrown) }
  const lines = String(thrown.stack ?? '').split('\n')
  const own = lines.findIndex((line) => /^ +at .*(node:vm|code-interpreter\/node)/.test(line))
  const traceback = lines.slice(0, own < 0 ? undefined : own).join('\n')
  return { name: String(thrown.name), value: thrown.message, traceback }
}

async function run({ code, variables, overrides }) {
  Object.assign(process.env, variables)
  const saved = Object.keys(overrides).map((name) => [name, process.env[name]])
  Object.assign(process.env, overrides)
  try {
    if (language === 'typescript') code = stripTypeScriptTypes(code, { mode: 'transform' })
    const value = await evaluate(code)
    return value === undefined ? {} : { result: formats(value) }
  } catch (thrown) {
    return { error: describe(thrown) }
  } finally {
    await new Promise(setImmediate) // for the output of promises that the cell has not awaited
    for (const [name, value] of saved) {
      if (value === undefined) delete process.env[name]
      else process.env[name] = value
    }
  }
}

process.on('SIGINT', () => interrupt())
process.on('uncaughtException', (error) => console.error('Uncaught', error))
globalThis.require = createRequire(cellFile)
readline.createInterface({ input: channel }).on('line', async (line) => {
  send({ type: 'done', ...(await run(JSON.parse(line))) })
})
send({ type: 'done' })
