# shellcheck shell=bash disable=SC2034
# What install and uninstall share. They source it from the top of the checkout.
source scripts/common.sh

prefix=/opt/aenv
current=$prefix/current
command_link=/usr/local/bin/aenv
unit_folder=/etc/systemd/system
gateway_user=aenv-gateway
declare -A units=([server]=aenv.service [gateway]=aenv-gateway.service)
declare -A configs=([server]=/etc/aenv/config.toml [gateway]=/etc/aenv/gateway.toml)

take_host() {
    local variable
    require_root_and_apt
    [[ -d /run/systemd/system ]] || fail "systemd does not run here; see docs/deploy/README.md for other ways"
    for variable in "${!AENV_@}"; do
        fail "$variable is set, but the services would not see it; unset it, and use the files in /etc/aenv"
    done
    exec {lock}>/run/aenv-install.lock
    flock --nonblock "$lock" || fail "another install or uninstall is running"
}

has_role() { [[ -e $unit_folder/${units[$1]} ]]; }

remove_role() {
    systemctl disable --quiet --now "${units[$1]}"
    systemctl reset-failed "${units[$1]}" 2>/dev/null || true
    rm "$unit_folder/${units[$1]}"
    systemctl daemon-reload
}

# Prints the server's setting $2, as the release $1 reads it.
server_setting() {
    env -C / "$1/bin/python" -c '
import sys
from aenv_core.model.errors import SetupError
from aenv_core.settings.sources import Sources
try:
    print(getattr(Sources.read().settings(), sys.argv[1]))
except SetupError as error:
    sys.exit(f"Error: {error}")' "$2"
}
