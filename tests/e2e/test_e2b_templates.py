"""Template builds through the SDK."""

import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import (
    AsyncTemplate,
    BuildException,
    PtySize,
    Sandbox,
    SandboxException,
    Template,
    wait_for_file,
)

from tests.support.envd import wait_until

IMAGE = "localhost/aenv-base"
STAMP = "cat /proc/sys/kernel/random/uuid >> /tmp/stamps"


@pytest.fixture
def name(server):
    return f"t-{uuid.uuid4().hex}"


@pytest.fixture
def api(server):
    with httpx.Client(base_url=server.url, headers={"x-api-key": server.api_key}) as client:
        yield client


def output(template, command, **options):
    with Sandbox.create(template) as sandbox:
        return sandbox.commands.run(command, **options).stdout.split()


def stamps(template, name, **options):
    """Builds, and tells runs of STAMP apart."""
    return output(f"{name}:{Template.build(template, name, **options).build_id}", "cat /tmp/stamps")


def unique(name, context=None):
    """A start that no other test has cached."""
    return Template(context).from_image(IMAGE).set_envs({"TEST": name})


def test_steps_shape_the_sandbox(name):
    template = (
        Template()
        .from_image(IMAGE)
        .set_user("root")
        .set_envs({"TOOL": "/opt/tool"})
        .set_envs({"BIN": "${TOOL}/bin"})
        .run_cmd("mkdir -p $BIN && usermod -aG audio user")
        .set_user("user")
        .set_workdir("/srv/app")
        .run_cmd("id -un > built-by")
        .run_cmd("id -un >> built-by", user="root")
    )
    Template.build(template, name, cpu_count=1, memory_mb=512)
    facts = "pwd; id -un; cat built-by; ls -d $BIN; nproc; id -Gn | grep -o audio"
    assert output(name, facts) == [
        "/srv/app",
        "user",
        "user",
        "root",
        "/opt/tool/bin",
        "1",
        "audio",
    ]


def test_a_user_may_be_numbers(name):
    Template.build(Template().from_image(IMAGE).set_user("1234:5678"), name)
    assert output(name, "id -u; id -g") == ["1234", "5678"]


def test_a_bare_dockerfile_allows_files_and_commands(name):
    Template.build(Template().from_dockerfile(f"FROM {IMAGE}\n"), name)
    with Sandbox.create(name) as sandbox:
        sandbox.files.write("a", "text")
        assert sandbox.commands.run("cat ~/a").stdout == "text"


def test_later_variables_win_in_commands_and_terminals(name):
    envs = {"A": "template", "B": "template", "C": "template", "PATH": "/template:$PATH"}
    Template.build(Template().from_image(IMAGE).set_envs(envs), name)
    show = "echo =$A,$B,$C,${PATH%%:*}="
    with Sandbox.create(name, envs={"B": "create", "C": "create"}) as sandbox:
        assert sandbox.commands.run(show).stdout == "=template,create,create,/template=\n"
        own = {"C": "command", "PATH": "/command:/usr/bin:/bin"}
        expected = "=template,create,command,/command="
        assert sandbox.commands.run(show, envs=own).stdout == expected + "\n"
        terminal, screen = sandbox.pty.create(PtySize(rows=24, cols=200), envs=own), []
        sandbox.pty.send_stdin(terminal.pid, f"{show}; exit\n".encode())
        terminal.wait(on_pty=screen.append)
        assert expected in b"".join(screen).decode()
    with Sandbox.create(name, envs={"PATH": "/create:/usr/bin:/bin"}) as sandbox:
        assert sandbox.commands.run("echo ${PATH%%:*}", user="root").stdout == "/create\n"


def test_copy_follows_docker(name, tmp_path):
    (tmp_path / "src/deep").mkdir(parents=True)
    for path in ("src/deep/x", "one.txt", "two.txt", "run.sh"):
        (tmp_path / path).write_text(path)
    (tmp_path / "src/link").symlink_to("deep/x")
    template = (
        Template(tmp_path)
        .from_image(IMAGE)
        .set_workdir("/app")
        .copy("src", "/app/tree")
        .copy("*.txt", "texts/", gzip=False)
        .copy("run.sh", "/app", mode=0o750)
        .copy("one.txt", "renamed")
    )
    Template.build(template, name)
    found = output(name, r"find . ! -type d -printf '%P:%y:%m\n' | sort")
    assert found == [
        "renamed:f:644",
        "run.sh:f:750",
        "texts/one.txt:f:644",
        "texts/two.txt:f:644",
        "tree/deep/x:f:644",
        "tree/link:l:777",
    ]


def test_copy_chown_and_an_array_cmd(name, tmp_path):
    for path in "abc":
        (tmp_path / path).write_text(path)
    dockerfile = f'FROM {IMAGE}\nCOPY --chown=user a b c /d/\nCMD ["sleep","600"]\n'
    # The parser's own ready command would sleep for 20 seconds.
    Template.build(Template(tmp_path).from_dockerfile(dockerfile).set_ready_cmd("true"), name)
    with Sandbox.create(name) as sandbox:
        owners = [(entry.name, entry.owner) for entry in sandbox.files.list("/d")]
        assert owners == [("a", "user"), ("b", "user"), ("c", "user")]
        wait_until(lambda: "sleep 600" in sandbox.commands.run("ps -eo args").stdout)


def test_create_waits_for_the_start_command_to_be_ready(name):
    start = "sleep 0.5; echo $$ > /dev/shm/pid; mv /dev/shm/pid /dev/shm/up; exec sleep 600"
    template = Template().from_template("base").set_start_cmd(start, wait_for_file("/dev/shm/up"))
    Template.build(template, name)
    assert output(name, "cat /proc/$(cat /dev/shm/up)/stat")[2] in "RS"


def test_a_build_continues_from_a_template(name):
    parent = unique(name).set_workdir("/work").run_cmd("touch kept gone")
    Template.build(parent, name)
    Template.build(Template().from_template(name).run_cmd("rm gone; touch $TEST"), f"{name}-child")
    assert output(f"{name}-child", "ls") == ["kept", name]
    assert output(name, "ls") == ["gone", "kept"]


def test_tags_select_builds(name):
    name = f"team/{name}"
    assert not Template.exists(name)

    def build(word, reference, **options):
        template = Template().from_image(IMAGE).set_envs({"WORD": word})
        return Template.build(template, reference, **options)

    first = build("one", f"{name}:v1", tags=["stable"])
    second = build("two", f"{name}:stable")
    assert sorted(first.tags) == ["stable", "v1"]
    tags = {tag.tag: tag.build_id for tag in Template.get_tags(name)}
    assert tags == {"v1": first.build_id, "stable": second.build_id}
    for tag, word in [("v1", "one"), ("stable", "two"), (first.build_id, "one")]:
        assert output(f"{name}:{tag}", "echo $WORD") == [word]
    assert Template.exists(name)
    assert Template.exists(f"{name}:v1")
    assert not Template.exists(f"{name}:v2")


def test_logs_are_live_and_an_unfinished_build_does_not_exist(name):
    template = unique(name).run_cmd("echo $((6 * 7))-early; sleep 8")
    build = Template.build_in_background(template, f"{name}:v1")

    def status():
        return Template.get_build_status(build)

    wait_until(lambda: any("42-early" in entry.message for entry in status().log_entries))
    with pytest.raises(SandboxException, match=r"^404: .*does not exist"):
        Sandbox.create(f"{name}:{build.build_id}")
    assert [tag.build_id for tag in Template.get_tags(name)] == [build.build_id]
    assert status().status.value == "building"
    wait_until(lambda: status().status.value == "ready", 120)


async def test_every_log_line_arrives_once(name):
    lines = []
    template = unique(name).run_cmd("seq -f 'line %g' 2500")
    await AsyncTemplate.build(template, name, on_build_logs=lambda e: lines.append(e.message))
    assert [line for line in lines if line.startswith("line ")] == [
        f"line {number}" for number in range(1, 2501)
    ]


def test_steps_are_cached_until_their_input_changes(name, tmp_path):
    def template(text):
        (tmp_path / "input").write_text(text)
        return unique(name, tmp_path).run_cmd(STAMP).copy("input", "/tmp/").run_cmd(STAMP)

    def same(others):
        return [a == b for a, b in zip(first, others, strict=True)]

    first = stamps(template("one"), name)
    assert same(stamps(template("one"), f"{name}-twin")) == [True, True]
    assert same(stamps(template("two"), name)) == [True, False]
    forced = unique(name, tmp_path).run_cmd(STAMP).skip_cache().run_cmd(STAMP)
    assert same(stamps(forced, name)) == [True, False]
    assert same(stamps(template("one"), name, skip_cache=True)) == [False, False]


def test_identical_concurrent_requests_build_once(name):
    together = threading.Barrier(4)

    def build(_):
        together.wait()
        return stamps(unique(name).run_cmd(f"sleep 1; {STAMP}"), name)

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(build, range(4))
    assert others == [first] * 3


def test_a_failing_step_is_reported_and_the_last_good_build_stays(name):
    good, lines = stamps(unique(name).run_cmd(STAMP), name), []
    broken = unique(name).run_cmd(STAMP).run_cmd("echo $((6 * 7))-why >&2; exit 7")
    with pytest.raises(BuildException, match=r"\b7\b"):
        Template.build(broken, name, on_build_logs=lambda entry: lines.append(entry.message))
    assert any("42-why" in line for line in lines)
    assert output(name, "cat /tmp/stamps") == good

    build = Template.build_in_background(broken, name)
    wait_until(lambda: Template.get_build_status(build).status.value == "error")
    assert Template.get_build_status(build).reason.step == "3"


def test_a_missing_base_or_a_dying_start_command_fails_the_build(name):
    with pytest.raises(BuildException, match="no-such-template"):
        Template.build(Template().from_template("no-such-template"), name)
    with pytest.raises(BuildException, match="start command"):
        Template.build(Template().from_template("base").set_start_cmd("exit 3", "false"), name)


def test_an_upload_needs_its_signed_url_and_a_sound_archive(api, name):
    build = api.post("/v3/templates", json={"name": name}).json()
    digest = uuid.uuid4().hex * 2
    files = f"/templates/{build['templateID']}/files/{digest}"
    url = httpx.URL(api.get(files).json()["url"])
    for forged in (
        url.copy_with(query=None),
        url.copy_set_param("expires", "99999999999"),
        url.copy_set_param("owner", "other"),
        url.copy_with(path=url.path.replace(digest, "0" * 64)),
    ):
        assert httpx.put(forged, content=b"x").status_code == 401
    assert not api.get(files).json()["present"]
    assert api.get(f"/templates/{name}/files/..%2Fescape").status_code == 400

    # Refused at once, or by the step that opens it.
    if httpx.put(url, content=b"no tar" * 1000).status_code != 400:
        step = {"type": "COPY", "args": ["a", "/a"], "filesHash": digest}
        path = f"/templates/{name}/builds/{build['buildID']}"
        assert api.post(f"/v2{path}", json={"fromImage": IMAGE, "steps": [step]}).status_code == 202
        wait_until(lambda: api.get(f"{path}/status").json()["status"] == "error")


def test_a_build_takes_one_recipe(api, name):
    build_id = api.post("/v3/templates", json={"name": name}).json()["buildID"]
    path = f"/templates/{name}/builds/{build_id}"
    assert api.get(f"{path}/status").json()["status"] == "waiting"
    assert api.get(f"/templates/base/builds/{build_id}/status").status_code == 404
    for base, status in [("fromImage", 202), ("fromImage", 202), ("fromTemplate", 409)]:
        recipe = {base: IMAGE if base == "fromImage" else "base"}
        assert api.post(f"/v2{path}", json=recipe).status_code == status


@pytest.mark.parametrize("bad", ["", ":v1", "a b", "a:", "a:b:c", "a\n", "x" * 1000], ids=len)
def test_a_bad_name_is_refused(api, bad):
    assert api.post("/v3/templates", json={"name": bad}).json()["code"] == 400


def test_a_template_whose_only_build_failed_does_not_exist(name):
    with pytest.raises(BuildException):
        Template.build(Template().from_image(IMAGE).run_cmd("false"), name)
    assert not Template.exists(name)


def test_a_slow_build_leaves_the_tag_to_a_later_one(name):
    slow = Template.build_in_background(unique(name).run_cmd("sleep 3"), name)
    later = Template.build(Template().from_template("base"), name)
    wait_until(lambda: Template.get_build_status(slow).status.value == "ready")
    assert [tag.build_id for tag in Template.get_tags(name)] == [later.build_id]
