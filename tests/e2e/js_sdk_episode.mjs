// A whole episode through E2B's JS SDK. The argument is an example task's folder.
import assert from 'node:assert/strict'
import { randomUUID } from 'node:crypto'
import { readdirSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'

import {
  AuthenticationError,
  CommandExitError,
  FileNotFoundError,
  Sandbox,
  SandboxNotFoundError,
  Template,
} from 'e2b'

const task = process.argv[2]
const name = `js-${randomUUID()}`
const PORT = 8000

const output = async (sandbox, command) => (await sandbox.commands.run(command)).stdout

async function until(find) {
  for (const deadline = Date.now() + 120_000; Date.now() < deadline; await sleep(50)) {
    const found = await find()
    if (found) return found
  }
  assert.fail(`it never came true: ${find}`)
}

async function build() {
  const environment = join(task, 'environment')
  const template = Template({ fileContextPath: environment })
    .fromDockerfile(join(environment, 'Dockerfile'))
    .setUser('root')
  const { buildId } = await Template.build(template, `${name}:v1`, { cpuCount: 1, memoryMB: 512 })
  assert.equal(await Template.exists(name), true)
  assert.equal((await Template.assignTags(`${name}:v1`, 'stable')).buildId, buildId)
  await Template.removeTags(name, 'v1')
  const tags = await Template.getTags(name)
  assert.deepEqual(tags.map((each) => [each.tag, each.buildId]), [['stable', buildId]])
}

async function commands(sandbox) {
  assert.equal(await output(sandbox, 'echo $GREETING; ls'), 'héllo\norders.csv\n')
  await assert.rejects(sandbox.commands.run('echo no >&2; exit 3'), (error) => {
    return error instanceof CommandExitError && error.exitCode === 3 && error.stderr === 'no\n'
  })

  const reader = await sandbox.commands.run('tr a-z A-Z', { background: true, stdin: true })
  await reader.sendStdin('from stdin')
  await reader.closeStdin()
  assert.equal((await reader.wait()).stdout, 'FROM STDIN')

  let screen = ''
  const onData = (bytes) => void (screen += Buffer.from(bytes))
  const terminal = await sandbox.pty.create({ cols: 80, rows: 24, onData })
  await sandbox.pty.resize(terminal.pid, { cols: 101, rows: 31 })
  await sandbox.pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'))
  await terminal.wait()
  assert.match(screen, /31 101/)
}

async function files(sandbox) {
  const events = []
  await sandbox.files.makeDir('/tmp/out')
  const watch = await sandbox.files.watchDir('/tmp/out', (event) => void events.push(event))
  const bytes = Uint8Array.from({ length: 300_000 }, (_, index) => index % 251)
  await sandbox.files.write('/tmp/out/résumé 1.bin', bytes.buffer)
  await until(() => events.some((event) => event.type === 'write' && event.name === 'résumé 1.bin'))
  await watch.stop()
  assert.deepEqual(await sandbox.files.read('/tmp/out/résumé 1.bin', { format: 'bytes' }), bytes)
  await assert.rejects(sandbox.files.read('/tmp/out/absent'), FileNotFoundError)

  const body = new FormData()
  body.append('file', 'signed')
  const path = '/tmp/out/a+b & c.txt'
  assert.equal((await fetch(await sandbox.uploadUrl(path), { method: 'POST', body })).status, 200)
  const url = await sandbox.downloadUrl(path, { useSignatureExpiration: 600 })
  assert.equal(await (await fetch(url)).text(), 'signed')
}

/** By headers, since not every resolver knows the `*.localhost` of `getHost`. */
async function servesOrders(sandbox) {
  const headers = { 'E2b-Sandbox-Id': sandbox.sandboxId, 'E2b-Sandbox-Port': `${PORT}` }
  const reply = await fetch(`${process.env.E2B_SANDBOX_URL}/orders.csv`, { headers })
  return (await reply.text()) === readFileSync(join(task, 'environment/orders.csv'), 'utf8')
}

async function reward(sandbox, { solved }) {
  for (const folder of ['solution', 'tests']) {
    const entries = readdirSync(join(task, folder)).map((file) => ({
      path: `/${folder}/${file}`,
      data: readFileSync(join(task, folder, file), 'utf8'),
    }))
    await sandbox.files.write(entries)
  }
  if (solved) await sandbox.commands.run('bash /solution/solve.sh')
  await sandbox.commands.run('mkdir -p /logs/verifier && bash /tests/test.sh')
  return Number(await sandbox.files.read('/logs/verifier/reward.txt'))
}

async function listed() {
  const pages = Sandbox.list({ query: { metadata: { name } }, limit: 1 })
  const found = []
  while (pages.hasNext) found.push(...(await pages.nextItems()))
  return Object.fromEntries(found.map((info) => [info.sandboxId, info.state]))
}

async function branches(sandbox) {
  await sandbox.commands.run(`python3 -m http.server ${PORT}`, { background: true, timeoutMs: 0 })
  await until(() => servesOrders(sandbox))

  assert.equal(await sandbox.pause(), true)
  assert.equal(await sandbox.isRunning(), false)
  assert.deepEqual(await listed(), { [sandbox.sandboxId]: 'paused' })
  assert.ok(await servesOrders(await Sandbox.connect(sandbox.sandboxId)))

  const { snapshotId } = await sandbox.createSnapshot()
  const [child] = await sandbox.fork({ timeoutMs: 300_000 })
  if (child instanceof Error) throw child
  assert.equal(await reward(child, { solved: true }), 1)
  const restored = await Sandbox.create(snapshotId, { metadata: { name } })
  assert.equal(await reward(restored, { solved: false }), 0)

  const all = [sandbox, child, restored]
  assert.deepEqual(await listed(), Object.fromEntries(all.map((s) => [s.sandboxId, 'running'])))
  for (const copy of [child, restored]) {
    assert.ok(await servesOrders(copy))
    assert.equal(await copy.kill(), true)
  }
  assert.equal(await Sandbox.deleteSnapshot(snapshotId), true)
}

async function metrics(sandbox) {
  const sample = await until(async () => (await sandbox.getMetrics()).at(-1))
  assert.equal(sample.cpuCount, 1)
  assert.ok(sample.memUsed > 0 && sample.memUsed < sample.memTotal, JSON.stringify(sample))
}

async function end(sandbox) {
  const wrongKey = { apiKey: `e2b_${'0'.repeat(40)}` }
  await assert.rejects(Sandbox.kill(sandbox.sandboxId, wrongKey), AuthenticationError)
  const sleeper = await sandbox.commands.run('sleep 300', { background: true })
  assert.equal(await sandbox.kill(), true)
  await assert.rejects(sleeper.wait(), /killed or reached its end of life/)
  await assert.rejects(Sandbox.connect(sandbox.sandboxId), SandboxNotFoundError)
  assert.deepEqual(await listed(), {})
}

await build()
const options = { metadata: { name }, envs: { GREETING: 'héllo' } }
const sandbox = await Sandbox.create(`${name}:stable`, options)
for (const step of [commands, files, branches, metrics, end]) await step(sandbox)
console.log('done')
