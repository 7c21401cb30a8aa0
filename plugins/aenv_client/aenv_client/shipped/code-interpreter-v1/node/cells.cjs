// Turns a cell into a script. A cell may use `import` and `await`, and declare a name again, so its
// top-level declarations become assignments to global variables.
'use strict'

const acorn = require('acorn')
const walk = require('acorn-walk')

const SYNTAX = {
  ecmaVersion: 'latest',
  allowImportExportEverywhere: true,
  allowAwaitOutsideFunction: true,
}

const nameOf = (node) => JSON.stringify(node.name ?? node.value)

function importing({ source, specifiers, attributes = [] }) {
  const given = attributes.map(({ key, value }) => `${nameOf(key)}: ${value.raw}`)
  const loaded = `(await import(${source.raw}, { with: { ${given.join(', ')} } }))`
  const assignments = specifiers.map(({ type, imported, local }) => {
    if (type === 'ImportNamespaceSpecifier') return `${local.name} = ${loaded}`
    return `${local.name} = ${loaded}[${imported ? nameOf(imported) : '"default"'}]`
  })
  return `void (${assignments.join(', ') || loaded});`
}

function namesIn(pattern) {
  const names = []
  const visitors = { VariablePattern: ({ name }) => names.push(name), Expression() {} }
  walk.recursive(pattern, null, visitors, walk.base, 'Pattern')
  return names
}

function awaits(tree) {
  let found = false
  walk.recursive(tree, null, {
    Function() {},
    ImportDeclaration: () => (found = true),
    AwaitExpression: () => (found = true),
    ForOfStatement(node, state, visit) {
      found ||= node.await
      walk.base.ForOfStatement(node, state, visit)
    },
  })
  return found
}

// Gives the script, and the names that it assigns to.
function toScript(code) {
  const tree = acorn.parse(code, SYNTAX)
  const isAsync = awaits(tree)
  const [names, edits, functions] = [[], [], []]
  const replace = (start, end, text) => edits.push([start, end, text])
  const insert = (at, text) => replace(at, at, text)

  for (const statement of tree.body) {
    const node = statement.declaration ?? statement
    if (node !== statement) replace(statement.start, node.start, ';') // `export`
    if (node.type === 'ExportNamedDeclaration' || node.type === 'ExportAllDeclaration') {
      replace(node.start, node.end, ';')
    } else if (node.type === 'ImportDeclaration') {
      names.push(...node.specifiers.map(({ local }) => local.name))
      replace(node.start, node.end, importing(node))
    } else if (node.type === 'VariableDeclaration' && !node.kind.endsWith('using')) {
      replace(node.start, node.start + node.kind.length, 'void (')
      for (const { id, init, end } of node.declarations) {
        names.push(...namesIn(id))
        if (!init && node.kind !== 'var') insert(end, ' = undefined')
      }
      insert(node.declarations.at(-1).end, ');')
    } else if (node.type === 'ClassDeclaration' && node.id) {
      names.push(node.id.name)
      insert(node.start, `void (${node.id.name} = `)
      insert(node.end, ');')
    } else if (isAsync && node.type === 'FunctionDeclaration' && node.id) {
      functions.push(code.slice(node.start, node.end))
      replace(node.start, node.end, ';' + functions.at(-1).replace(/[^\n]/g, ''))
    } else if (isAsync && node.type === 'ExpressionStatement' && node === tree.body.at(-1)) {
      insert(node.start, ';return ')
    }
  }
  for (const [start, end, text] of edits.reverse()) {
    code = code.slice(0, start) + text + code.slice(end)
  }
  return { names, script: isAsync ? `(async () => {${code}\n})();${functions.join('\n')}` : code }
}

module.exports = { toScript }
