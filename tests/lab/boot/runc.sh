#!/bin/sh
# runc without resource limits: a node has no controller to enforce some of them, and runc would refuse to start.
previous=
for argument; do
    if [ "$previous" = --bundle ]; then
        jq '.linux.resources |= {devices}' "$argument/config.json" >"$argument/config.new" || exit
        mv "$argument/config.new" "$argument/config.json"
    fi
    previous=$argument
done
exec runc "$@"
