# Runs as root in a sandbox of the base image, with the sources of this folder in /opt.
set -eo pipefail
mkdir -m 777 /opt/packages /opt/go
cd /opt/packages
update() { apt-get update -qq --error-on=any -o Acquire::Languages=none; }

# Packages are only unpacked, and without what a screen needs, to save time.
update
apt-get install --simulate --no-install-recommends \
    chromium default-jre-headless nodejs postgresql redis-server tmux |
    awk '/^Inst [^ ]+ \(/ { print $2 }' |
    grep -vE 'llvm|libz3|mesa-dri|systemd|icon-theme|locales|l10n|xkb-data' |
    xargs apt-get download -qq

# Go listens with MPTCP from 1.24 on, which is in Debian 13.
read -r _ mirror _ < /etc/apt/sources.list
echo "deb $mirror trixie main" > /etc/apt/sources.list
update
apt-get download -qq golang-1.24-go golang-1.24-src

ls -S | xargs -P2 -n1 bash -o pipefail -c 'dpkg --fsys-tarfile "$0" |
    tar -x -C / --keep-directory-symlink --exclude=./usr/share/{doc,man,locale,go-1.24/test}'
ldconfig
cd /opt
ln -s /usr/lib/jvm/default-java/bin/java /usr/lib/postgresql/*/bin/{initdb,pg_ctl,psql} /usr/local/bin
java -m jdk.compiler/com.sun.tools.javac.Main Server.java
CGO_ENABLED=0 GOTOOLCHAIN=local GOCACHE=/opt/go /usr/lib/go-1.24/bin/go build server.go
rm -r packages go /usr/{lib,share}/go-1.24
