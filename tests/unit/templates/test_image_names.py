from aenv_core.templates.names import check_name, image_template_name

DIGEST = "sha256:" + "a" * 64


def test_each_image_has_one_valid_name_of_its_own():
    different = [
        *("app", "app:1", "app/1", "team/app", "app:Latest"),
        *(f"app@{DIGEST}", f"app:{DIGEST.replace(':', '-')}"),
        *("host.test/5000/app", "host.test:5000/app", "[::1]/app", "[::1]:1/app"),
        *(f"host.test/{'a' * 300}:{tag}" for tag in "12"),
    ]
    assert len({check_name(image_template_name(each)) for each in different}) == len(different)
    assert image_template_name("app") == image_template_name("index.docker.io/library/app:latest")
    assert image_template_name(f"app:1@{DIGEST}") == image_template_name(f"app@{DIGEST}")
