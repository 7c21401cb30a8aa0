#!/bin/bash
status=$(curl --silent --show-error --max-time 10 "http://127.0.0.1:$STATUS_PORT/status.txt")
if [ "$status" = "all is well on port 8080" ]; then reward=1; else reward=0; fi
echo "$reward" > /logs/verifier/reward.txt
