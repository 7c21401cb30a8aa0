#!/bin/bash
set -eu
deletion=$(git log -1 --diff-filter=D --format=%H -- recipe.txt)
git checkout "$deletion^" -- recipe.txt
git commit --message "Restore the recipe"
