import platform
import sys
import tomllib

from tests.install.tools import run


def test_the_programs_compile_for_the_other_machine(repository, tmp_path):
    """It links nothing, which would first take a C library for that machine."""
    other = "aarch64" if platform.machine() == "x86_64" else "x86_64"
    sources = []
    for project in (repository, *repository.glob("plugins/*")):
        settings = tomllib.loads((project / "pyproject.toml").read_text())
        if "ziglang" in str(settings["build-system"]):
            hook = settings["tool"]["hatch"]["build"]["targets"]["wheel"]["hooks"]["custom"]
            sources += (project / hook["sources"]).glob("*.c")
    assert sources
    compiler = (sys.executable, "-m", "ziglang", "cc", "-target", f"{other}-linux-musl")
    for source in sources:
        run(*compiler, "-std=gnu11", "-O0", "-c", "-o", tmp_path / "object.o", source)
