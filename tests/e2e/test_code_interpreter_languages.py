"""The code interpreter's languages that take minutes to install."""

import pytest

from tests.support.client import fork
from tests.support.interpreter import (
    add_template,
    create,
    leave_at_first_output,
    printed,
    run,
    text,
)

pytestmark = pytest.mark.large

NAME = "all-languages"
ODD = "a 'b' \"c\" $d `e` \\u0022 {f}\n\tg é 🙂"
# For each: sets x, prints x and the variable A, prints and never ends, and fails.
CELLS = {
    "js": (
        "const x = 7",
        "process.stdout.write(x + process.env.A)",
        "console.log(1); while (true);",
        "null.a",
    ),
    "ts": (
        "const x: number = 7",
        "process.stdout.write(x + process.env.A!)",
        "console.log(1); await new Promise<void>(() => {})",
        "const y: = 1",
    ),
    "r": (
        "x <- 7",
        "cat(x, Sys.getenv('A'), sep = '')",
        "cat(1); flush.console(); message(''); system('echo 1'); repeat {}",
        "stop('no')",
    ),
    "java": (
        "int x = 7;",
        'System.out.print(x + System.getProperty("A"))',
        "System.out.println(1); Thread.sleep(600000);",
        'Integer.parseInt("no")',
    ),
}


@pytest.fixture(scope="module", autouse=True)
def template(unpooled_server):
    add_template(unpooled_server, NAME, LIBRARIES="")


@pytest.mark.parametrize("language", CELLS)
def test_variables_errors_interruption_and_a_fork(client, language):
    assign, show, hang, fail = CELLS[language]
    sandbox = create(client, NAME, envs={"A": ODD})
    run(sandbox, assign, language=language)
    assert printed(sandbox, show, language=language, envs={"A": ODD * 3000}) == "7" + ODD * 3000
    assert sandbox.run_code(fail, language=language).error.value
    leave_at_first_output(sandbox, hang, language=language)
    assert printed(sandbox, show, language=language, timeout=60) == "7" + ODD
    (child,) = fork(sandbox)
    assert printed(child, show, language=language) == "7" + ODD


def test_javascript_cells(client):
    sandbox = create(client, NAME)
    sandbox.files.write("mine.mjs", "export default 1; export const two = 2")

    def js(code):
        return text(sandbox, code, language="js")

    assert js("import one, { two as b } from './mine.mjs'; import * as os from 'os'") is None
    assert js("one + b + (await import('./mine.mjs')).two + os.type()") == "5Linux"
    assert js("const b = 3n, path = require('path'); export const c = b; c") == "3n"
    js("let { a = 1, r: [...r] } = await { r: [2] }, u\nclass K {}\nfunction f() { return g() }")
    js("const crypto = 4; function g() { return crypto }")
    assert js("[a, r, u, K.name, f()].join()") == "1,2,,K,4"
    assert js("let a; for await (const n of [1]) u = n; [a, u].join()") == ",1"
    assert sandbox.run_code("let 1", language="js").error.name == "SyntaxError"
    assert run(sandbox, "({ a: [1] })", language="js").results[0].json == {"a": [1]}
    child = "void require('child_process').execSync('seq 50000', { stdio: 'inherit' })"
    assert printed(sandbox, child, language="js").split() == [str(n) for n in range(1, 50001)]
    late = run(sandbox, "void Promise.reject(new Error('late'))", language="js")
    assert "late" in "".join(late.logs.stderr)
    error = sandbox.run_code("await 1; throw new RangeError('far')", language="js").error
    assert (error.name, error.value) == ("RangeError", "far")
    assert sandbox.run_code("throw 5", language="js").error.value == "5"
    assert js("(async () => { await new Promise((go) => setTimeout(go, 50)); return 6 })()") == "6"
    leave_at_first_output(sandbox, "console.log(1); new Promise(() => {})", language="js")
    leave_at_first_output(sandbox, "console.log(1); await new Promise(() => {})", language="js")
    collects = (
        "require('v8').setFlagsFromString('--expose-gc'); require('vm').runInNewContext('gc')()"
    )
    assert js(f"{collects}; one") == "1"
    assert "status 4" in sandbox.run_code("process.exit(4)", language="js").error.value
    assert js("typeof one") == "undefined"
    assert text(sandbox, "import { type } from 'os'; enum E { A = 4 }", language="ts") is None
    assert text(sandbox, "type() + E.A", language="ts") == "Linux4"


def test_a_plot_in_r(client):
    assert run(create(client, NAME), "plot(1:3)", language="r").results[0].png
