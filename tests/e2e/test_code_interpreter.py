"""E2B's code interpreter SDKs, on a small build of the template."""

import asyncio
import base64
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import pytest
from e2b import NotFoundException, SandboxException, Template, TimeoutException
from e2b_code_interpreter import AsyncSandbox

from tests.support.client import Client, fork
from tests.support.envd import wait_until
from tests.support.interpreter import (
    add_template,
    create,
    leave_at_first_output,
    printed,
    run,
    text,
)

JS_SDK = Path(__file__).parents[2] / ".venv-e2b-js"
ODD = "a 'b' \"c\" $d `e` \\ !f\n\tg é 🙂 \x7f"


@pytest.fixture(scope="module", autouse=True)
def template(unpooled_server):
    add_template(unpooled_server, LANGUAGES="bash", LIBRARIES="matplotlib pandas")


@pytest.fixture
def sandbox(client):
    return create(client)


def test_the_error_for_the_missing_template_names_the_command(server):
    with pytest.raises(SandboxException, match="run `aenv template add code-interpreter-v1`"):
        create(Client(server))


def test_results_output_and_errors(sandbox):
    execution = run(sandbox, "import sys; x = 2; print('a'); print('b', file=sys.stderr); x * 21")
    assert (execution.text, execution.execution_count) == ("42", 1)
    assert (execution.logs.stdout, execution.logs.stderr) == (["a\n"], ["b\n"])
    assert text(sandbox, repr(ODD)) == ODD
    assert run(sandbox, "{'a': [x, float('inf')]}").results[0].json == {"a": [2, None]}
    assert text(sandbox, "loop = []; loop.append(loop); loop") == "[[...]]"
    shown = run(sandbox, "display({'text/html': '<b>', 'text/csv': 'a,b'}, raw=True)").results[0]
    assert (shown.html, shown.extra, shown.is_main_result) == ("<b>", {"text/csv": "a,b"}, False)
    assert text(sandbox, "import asyncio; await asyncio.sleep(0, 7)") == "7"

    error = sandbox.run_code("def f(): return 1 / 0\nf()").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "return 1 / 0" in error.traceback
    assert "\x1b" not in error.traceback
    assert sandbox.run_code("input()").error.name == "StdinNotImplementedError"
    assert sandbox.run_code("exit()").error.name == "SystemExit"
    assert text(sandbox, "x") == "2"


def test_output_streams_and_none_is_lost(sandbox):
    waits = "import os, time; print('first')\nwhile not os.path.exists('go'): time.sleep(0.01)"
    run(sandbox, waits, on_stdout=lambda _: sandbox.files.write("go", ""))
    numbers = "".join(f"{n}\n" for n in range(200_000))
    assert printed(sandbox, "os.system('seq 0 199999')") == numbers
    flushed = printed(sandbox, "for n in range(1500): print(n, flush=True)")
    assert flushed.split() == numbers.split()[:1500]
    child = "import subprocess, sys; subprocess.run(['printf', r'\\377é'], stdout=sys.stdout)"
    assert printed(sandbox, child) == "\ufffdé"
    assert printed(sandbox, r"print('a\ud800b')") == "a?b\n"


def test_bash_takes_a_cell_as_it_is_written(sandbox):
    script = "cat <<E\n\ta!b\nE\ncat\nx=1"
    assert printed(sandbox, script, language="bash") == "\ta!b\n"
    assert sandbox.run_code("echo 'unclosed", language="bash").error.value == "2"
    assert printed(sandbox, "echo $x", language="bash") == "1\n"


def test_data_frames_images_and_charts(sandbox):
    def chart(code):
        (result,) = run(sandbox, f"{code}\nplt.show()").results
        assert base64.b64decode(result.png).startswith(b"\x89PNG")
        return result.chart.to_dict()

    def values(code, *keys):
        return [tuple(each[key] for key in keys) for each in chart(code)["elements"]]

    run(sandbox, "import pandas as pd, matplotlib.pyplot as plt")
    frame = (
        "pd.DataFrame([[2**60, None, pd.Timestamp(2024, 5, 6)], [1, 0.5, None]], columns=[*'aab'])"
    )
    (result,) = run(sandbox, frame).results
    assert result.data == {"a": [2**60, 1], "a.1": [None, 0.5], "b": ["2024-05-06T00:00:00", None]}
    assert "<table" in result.html
    assert run(sandbox, "pd.DataFrame({'a': range(10**6 + 1)})").results[0].data is None
    saves = "from PIL import Image\nfor _ in range(30): Image.new('L', (1, 1)).save('a.png')"
    assert [bool(each.png) for each in run(sandbox, saves).results] == [True] * 20

    line = chart(
        "plt.plot([*'ab'], [1, float('nan')], label='l'); plt.axhline(); plt.ylabel('v (m)')"
    )
    assert (line["type"], line["x_scale"], line["y_unit"]) == ("line", "categorical", "m")
    assert line["elements"] == [{"label": "l", "points": [["a", 1], ["b", None]]}]
    months = "pd.Series([1, 2], pd.date_range('2024-01', periods=2, freq='MS')).plot()"
    points = [["2024-01-01T00:00:00+00:00", 1], ["2024-02-01T00:00:00+00:00", 2]]
    assert values(months, "points") == [(points,)]
    scatter = "plt.colorbar(plt.scatter([1, 2], [3, 4], c=[0, 1]))"
    assert values(scatter, "points") == [([[1, 3], [2, 4]],)]
    grouped = "pd.DataFrame({'p': [1, 2], 'q': [3, -4]}, [*'ab']).plot.barh()"
    bars = [("a", "p", 1), ("b", "p", 2), ("a", "q", 3), ("b", "q", -4)]
    assert values(grouped, "label", "group", "value") == bars
    assert values("plt.bar([2001, 2007], [5, 6])", "label") == [("2001",), ("2007",)]
    assert values("plt.pie([3, 1], labels=[*'ab'])", "label", "angle") == [("a", 270), ("b", 90)]
    keys = ("label", "min", "first_quartile", "median", "third_quartile", "max", "outliers")
    for style in ("", "vert=False, notch=True, showmeans=True, patch_artist=True, showcaps=False"):
        box = f"plt.boxplot([[1, 2, 3, 4, 99], [5]], tick_labels=[*'ab'], {style})"
        assert values(box, *keys) == [("a", 1, 2, 3, 4, 4, [99]), ("b", 5, 5, 5, 5, 5, [])]
    two = "_, (a, b) = plt.subplots(2); a.plot([0, 1, 1, 0, 0], [0, 0, 1, 1, 0]); b.imshow([[1]])"
    assert values(two, "type") == [("line",), ("unknown",)]


def test_variables(client):
    large = {f"LARGE{n}": "é" * 30_000 for n in range(4)}
    sandbox = create(client, envs={"A": ODD, **large})
    python = "import os; print(*(os.getenv(n, '-') for n in ('A', 'B', 'E2B_SANDBOX_ID')))"
    bash = 'echo "$A" "${B:--}" $E2B_SANDBOX_ID'
    for language, code in (("python", python), ("bash", bash)):
        during = printed(sandbox, code, language=language, envs={"A": "1", "B": ODD})
        assert during == f"1 {ODD} {sandbox.sandbox_id}\n"
        assert printed(sandbox, code, language=language) == f"{ODD} - {sandbox.sandbox_id}\n"
    assert text(sandbox, "os.environ['LARGE3']") == large["LARGE3"]
    run(sandbox, "os.environ['A'] = 'own'")
    assert sandbox.run_code("1 / 0", envs={"A": "brief"}).error
    assert text(sandbox, "os.environ['A']") == "own"
    with pytest.raises(SandboxException, match=r"400.*the variable 'A=B'"):
        sandbox.run_code("1", envs={"A=B": ""})


def test_contexts(sandbox):
    sandbox.files.write("/home/user/work/zmq.py", "")  # the kernel needs the real one
    sandbox.files.write("/home/user/work/mine.py", "z = 3")
    context = sandbox.create_code_context(cwd="work")
    assert [each.cwd for each in sandbox.list_code_contexts()] == ["/home/user", "/home/user/work"]
    run(sandbox, "x = 1")
    assert sandbox.run_code("x", context=context).error.name == "NameError"
    assert text(sandbox, "import os; y = os.getcwd(); y", context=context) == "/home/user/work"
    assert text(sandbox, "import mine; mine.z", context=context) == "3"

    def restart(_):
        sandbox.restart_code_context(context)

    stuck = sandbox.run_code("print(1)\nwhile True: pass", context=context, on_stdout=restart)
    assert "was stopped by a request" in stuck.error.value
    after = sandbox.run_code("y", context=context)
    assert (after.error.name, after.execution_count) == ("NameError", 1)
    sandbox.remove_code_context(context)
    assert printed(sandbox, "!pgrep -cf 'aenv_[k]ernel'").strip() == "1"
    with pytest.raises(NotFoundException, match=context.id):
        sandbox.run_code("1", context=context)
    assert text(sandbox, "x") == "1"

    with pytest.raises(SandboxException, match="cwd '/none' is not a folder"):
        sandbox.create_code_context(cwd="/none")
    with pytest.raises(SandboxException, match=r"built without r: .*LANGUAGES"):
        sandbox.run_code("1", language="r")
    with pytest.raises(SandboxException, match=r"no language 'cobol'.*has python, bash"):
        sandbox.create_code_context(language="cobol")


def test_a_cell_is_interrupted_when_its_client_leaves(sandbox):
    leave_at_first_output(sandbox, "x = 1; print(x)\nwhile True: pass")
    with pytest.raises(TimeoutException):
        sandbox.run_code("import time; time.sleep(600)", timeout=0.3)
    assert text(sandbox, "x") == "1"
    leave_at_first_output(sandbox, "x=2; sh -c 'echo begun; sleep 600'", language="bash")
    assert printed(sandbox, "echo $x", language="bash") == "2\n"


def test_a_waiting_cell_that_is_given_up_leaves_the_running_one_alone(sandbox):
    waits = "import os, time; x = 1; print(x)\nwhile not os.path.exists('go'): time.sleep(0.01)"
    has_begun = Event()
    with ThreadPoolExecutor() as threads:
        first = threads.submit(run, sandbox, waits, on_stdout=lambda _: has_begun.set())
        assert has_begun.wait(60)
        with pytest.raises(TimeoutException):
            sandbox.run_code("x = 2", timeout=0.3)
        count = "ss -Htn state established state close-wait sport = 49999 | wc -l"
        sandbox.commands.run(f"until [ $({count}) = 1 ]; do sleep 0.02; done; touch go")
        first.result()
    assert text(sandbox, "x") == "1"


def test_a_dead_kernel_or_server_is_replaced(sandbox):
    died = sandbox.run_code("import os; os.write(1, b'last words'); os._exit(3)")
    assert (died.error.name, died.logs.stdout) == ("DeadKernelError", ["last words"])
    assert "exited with status 3" in died.error.value
    kernel, server = text(sandbox, "import os; f'{os.getpid()} {os.getppid()}'").split()

    def kill(pid, *others):
        gone = " && ".join(f"[ ! -e /proc/{each} ]" for each in (pid, *others))
        sandbox.commands.run(f"kill -9 {pid}; until {gone}; do sleep 0.02; done", user="root")

    kill(kernel)
    after = run(sandbox, "import os; os.getpid()")
    assert "earlier state is lost" in after.logs.stderr[0]
    kill(server, after.text)
    health = "curl -s localhost:49999/health || true"
    wait_until(lambda: sandbox.commands.run(health).stdout, 120)
    assert text(sandbox, "1") == "1"


def test_state_survives_a_fork_a_pause_and_a_snapshot(client, sandbox):
    own_id = "import os; x, os.environ['E2B_SANDBOX_ID']"
    run(sandbox, "x = 1")
    run(sandbox, "y=2", language="bash")
    (child,) = fork(sandbox)
    run(sandbox, "x = 5")
    assert text(child, own_id) == repr((1, child.sandbox_id))
    assert printed(child, "echo $y $E2B_SANDBOX_ID", language="bash") == f"2 {child.sandbox_id}\n"
    client.cycle(sandbox)
    assert text(sandbox, "x") == "5"
    copy = create(client, sandbox.create_snapshot().snapshot_id, envs={"NEW": "n"})
    assert text(copy, own_id + ", os.environ['NEW']") == repr((5, copy.sandbox_id, "n"))


def test_a_running_cell_goes_on_in_a_forks_parent_and_is_interrupted_in_the_child(sandbox):
    children = []

    def fork_and_release(_):
        children.extend(fork(sandbox))
        sandbox.files.write("go", "")

    waits = "import os, time; x = 1; print(x)\nwhile not os.path.exists('go'): time.sleep(0.01)\n2"
    assert text(sandbox, waits, on_stdout=fork_and_release) == "2"
    assert text(children[0], "x", timeout=20) == "1"


def test_clones_draw_their_own_numbers_unless_they_are_seeded(client, sandbox):
    draw = (
        "import multiprocessing, random, secrets, ssl, tempfile, uuid, numpy\n"
        "print(random.random(), numpy.random.rand(), uuid.uuid4(), secrets.token_hex(),"
        " tempfile.mktemp(), ssl.RAND_bytes(9).hex())"
    )
    key = "multiprocessing.current_process().authkey.hex()"
    other = create(client)
    draws = [printed(each, draw).split() for each in (sandbox, other)]
    assert text(sandbox, key) != text(other, key)
    draws += [printed(each, draw).split() for each in (*fork(sandbox, 2), sandbox)]
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [5] * 6

    run(sandbox, "random.seed(1); numpy.random.seed(1)")
    seeded = [printed(each, draw).split()[:2] for each in (*fork(sandbox), sandbox)]
    assert seeded == [["0.13436424411240122", "0.417022004702574"]] * 2


def test_only_a_caller_with_the_token_runs_code(client, sandbox):
    def post(body, **headers):
        route = {"e2b-sandbox-id": sandbox.sandbox_id, "e2b-sandbox-port": "49999"}
        return client.http.post("/execute", content=body, headers=route | headers)

    claim = {"aenv-sandbox": '{"id": "x", "variables": {}}'}
    for headers in ({}, {"x-access-token": "wrong"}, claim):
        assert post('{"code": "x = 1"}', **headers).status_code == 401
    assert sandbox.run_code("x").error.name == "NameError"
    token = {
        "x-access-token": client.post(sandbox, "connect", timeout=300).json()["envdAccessToken"]
    }
    for body in (
        "{",
        "[]",
        "{}",
        '{"code": 1}',
        '{"code": "\\ud800"}',
        '{"code": "", "env_vars": 1}',
    ):
        assert post(body, **token).status_code == 400, body


async def test_the_async_sdk_with_closed_ports(client):
    sandbox = await AsyncSandbox.create(network={"allow_public_traffic": False}, **client.sdk)
    await sandbox.run_code("import time; x = 0")
    step = "y = x; time.sleep(0.01); x = y + 1; x"
    steps = await asyncio.gather(*(sandbox.run_code(step) for _ in range(8)))
    assert sorted(each.text for each in steps) == [*"12345678"]


def test_the_js_sdk(client, tmp_path):
    package = JS_SDK / "node_modules/@e2b/code-interpreter"
    assert package.exists(), "run scripts/test once: it installs the JS SDK"
    script = shutil.copy(Path(__file__).with_name("interpreter_episode.mjs"), tmp_path)
    (tmp_path / "node_modules").symlink_to(JS_SDK / "node_modules")
    result = subprocess.run(
        [JS_SDK / "node", script],
        env=os.environ | client.server.env,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout) == (0, "done\n"), result.stderr


@pytest.mark.large
def test_a_template_that_is_built_on_it(client):
    recipe = Template().from_template("code-interpreter-v1").run_cmd("pip install humanize")
    client.build(recipe.set_envs({"PYTHONPATH": "m"}), "my-interpreter")
    sandbox = create(client, "my-interpreter")
    assert (
        text(sandbox, "import humanize, os; os.environ['PYTHONPATH'] + humanize.ordinal(2)")
        == "m2nd"
    )
    sandbox.commands.run("pip uninstall -y pandas")
    assert sandbox.run_code("import pandas").error.name == "ModuleNotFoundError"


@pytest.mark.large
def test_a_lack_of_memory_and_a_resume_without_memory(client):
    sandbox = create(client)
    assert "lack of memory" in sandbox.run_code("x = b'1' * 2**32").error.value
    sandbox.pause(keep_memory=False)
    sandbox.connect()
    start = "sh /opt/code-interpreter/start.sh"
    sandbox.commands.run(start, background=True, timeout=0)
    sandbox.commands.run(
        "curl --retry 60 --retry-delay 1 --retry-connrefused localhost:49999/health"
    )
    assert text(sandbox, "1") == "1"
