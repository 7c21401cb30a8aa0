#!/bin/bash
if [ "$(git show HEAD:recipe.txt)" = "flour, water, salt" ] &&
    git log --format=%s | grep --line-regexp "Add a README"; then
    reward=1
else
    reward=0
fi
echo "{\"reward\": $reward}" > /logs/verifier/reward.json
