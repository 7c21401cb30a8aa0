import resource

from aenv_core.cli.host_limits import probe_host_limits


def test_only_the_limits_that_are_too_low_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 65536))
    (tmp_path / "kernel").mkdir()
    (tmp_path / "kernel/pid_max").write_text("32768\n")
    (tmp_path / "kernel/threads-max").write_text("4000000\n")

    assert [each.level for each in probe_host_limits(1024, tmp_path)] == ["ok"]
    pids, files = probe_host_limits(16384, tmp_path)
    assert (pids.level, files.level) == ("warning", "warning")
    assert "kernel.pid_max is 32768" in pids.message
    assert "kernel.pid_max=262144" in pids.cure
    assert "open files is 65536" in files.message
