# Installs the Python libraries that $LIBRARIES names.
set -euf
[ -n "$LIBRARIES" ] || exit 0
# Otherwise every sandbox would compile what it imports.
(umask 0 && uv pip install --no-cache --system --compile-bytecode \
    --constraint setup/constraints.txt $LIBRARIES)
# Matplotlib lists the fonts at its first import.
python3 -c 'import matplotlib.font_manager' 2>/dev/null || true
