# Installs the server, in an environment that users' pip does not touch, and Python's kernel.
set -eu
export UV_NO_CACHE=1 UV_CONSTRAINT="$PWD/setup/constraints.txt"
# As in the base image, any account may change what is under /usr/local.
(umask 0 && pip install --quiet --no-cache-dir --root-user-action=ignore uv)
uv venv --quiet --python /usr/bin/python3 venv
uv pip install --quiet --python venv/bin/python aiohttp jupyter_client
umask 0
uv pip install --quiet --system --compile-bytecode ipykernel
