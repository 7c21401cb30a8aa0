#!/bin/bash
set -eu
git init --quiet --initial-branch=main "$1"
cd "$1"
git config user.name Cook
git config user.email cook@example.com

commit() { git add --all && git commit --quiet --message "$1"; }
echo "flour, water" > recipe.txt && commit "Add bread"
echo "flour, water, salt" > recipe.txt && commit "Add salt"
rm recipe.txt && commit "Tidy up"
echo "Our recipes" > README && commit "Add a README"
