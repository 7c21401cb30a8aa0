// What a program on E2B's JS code interpreter SDK does. Prints "done".
import assert from 'node:assert/strict'
import { Sandbox } from '@e2b/code-interpreter'

const sandbox = await Sandbox.create({ envs: { GREETING: 'héllo' } })
try {
  const lines = []
  const code = 'import os; x = 41; print(os.environ["GREETING"] * 100000)'
  await sandbox.runCode(code, { onStdout: ({ line }) => lines.push(line) })
  assert.equal(lines.join(''), 'héllo'.repeat(100000) + '\n')

  await assert.rejects(sandbox.runCode('while True: pass', { timeoutMs: 300 }), /timed out/)
  assert.equal((await sandbox.runCode('x + 1')).text, '42')

  const odd = await sandbox.runCode('[1.5, float("nan")]')
  assert.deepEqual(odd.results[0].json, [1.5, null])

  const context = await sandbox.createCodeContext({ cwd: '/tmp' })
  assert.equal((await sandbox.runCode('x', { context })).error.name, 'NameError')
  await sandbox.removeCodeContext(context)
  // After a refusal, the SDK's timer for the request would keep Node alive for a minute.
  await assert.rejects(sandbox.runCode('1', { context, requestTimeoutMs: 0 }), /was not found/)
} finally {
  await sandbox.kill()
}
console.log('done')
