from aenv_core.host.trials import empty_disks


def test_a_trials_disks_are_made_in_its_folder_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "trial").mkdir()
    disks = empty_disks(folder)
    assert [disk.stat().st_size for disk in (disks.image, disks.template, disks.private)] == [
        1 << 20
    ] * 3
    assert list(tmp_path.iterdir()) == [folder]
