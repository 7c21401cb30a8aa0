#!/bin/bash
set -eu
nohup python3 -m http.server --bind 127.0.0.1 "$STATUS_PORT" > /tmp/server.log 2>&1 &
until curl --silent --output /dev/null "http://127.0.0.1:$STATUS_PORT/"; do
    kill -0 $!
    sleep 0.05
done
