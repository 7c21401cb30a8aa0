# Installs the kernels that $LANGUAGES names, besides Python's.
set -eu
export UV_NO_CACHE=1 UV_CONSTRAINT="$PWD/setup/constraints.txt" DEBIAN_FRONTEND=noninteractive

from_debian() {
    apt-get update -qq
    apt-get install -qq --no-install-recommends "$@" >/dev/null
    apt-get clean
    rm -rf /var/lib/apt/lists/*
}

from_pypi() (umask 0 && uv pip install --quiet --system "$@")

# From conda-forge, since Debian's Node is too old to read TypeScript.
install_node() {
    scratch=$(mktemp -d)
    uv pip install --quiet --target "$scratch" 'py-rattler==0.30.*'
    PYTHONPATH=$scratch RATTLER_CACHE_DIR=$scratch/cache python3 setup/install_node.py /opt/node
    ln -s /opt/node/bin/node /opt/node/bin/npm /opt/node/bin/npx /usr/local/bin
    echo prefix=/usr/local >/opt/node/lib/node_modules/npm/npmrc
    npm install --prefix node --cache "$scratch/npm" --loglevel=error --ignore-scripts \
        --no-audit --no-fund --no-update-notifier acorn@8 acorn-walk@8
    rm -rf "$scratch"
}

for language in $(echo "$LANGUAGES" | tr ,A-Z ' a-z'); do
    echo "Installing $language"
    case $language in
    python) ;;
    bash) from_pypi bash_kernel ;;
    javascript | typescript) [ -e /opt/node ] || install_node ;;
    r) from_debian r-cran-irkernel r-recommended fonts-dejavu-core ;;
    java)
        # The JDK's package fails without this folder.
        mkdir -p /usr/share/man/man1
        from_debian default-jdk-headless
        from_pypi jjava
        ;;
    *)
        echo "LANGUAGES has '$language'. Choose from python, bash, javascript, r and java." >&2
        exit 1
        ;;
    esac
done
