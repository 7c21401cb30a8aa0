# Runs the server as root, and again whenever a signal ends it.
cd /opt/code-interpreter || exit
while :; do
    # The template's variables are for the kernels, and sudo would drop some, such as PYTHONPATH.
    env -0 | sudo venv/bin/python -m aenv_interpreter
    status=$?
    [ "$status" -gt 128 ] || exit "$status"
    sleep 0.2
done
