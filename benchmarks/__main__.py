"""`sudo .venv/bin/python -m benchmarks [MEASURE ...]`, on a host that is otherwise idle."""

from importlib.util import find_spec

if __name__ == "__main__":
    if not find_spec("websockets"):  # the one library that scripts/setup does not install
        raise SystemExit("The benchmarks need websockets: run `.venv/bin/pip install websockets`")
    from benchmarks.run import main

    main()
