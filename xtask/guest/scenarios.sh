#!/bin/sh
# Runs each named scenario in a process of its own, so that a hang costs only that one.
for scenario in "$@"; do
    started=$(date +%s)
    if timeout 1800 scenarios --exact --show-output --include-ignored "$scenario" >/run/scenario.log 2>&1 &&
        grep -q 'ok. 1 passed' /run/scenario.log; then
        echo "ok $scenario ($(($(date +%s) - started)) s)"
        sed -n 's/^measured: /    /p' /run/scenario.log
    else
        echo "FAILED $scenario ($(($(date +%s) - started)) s)"
        sed 's/^/  | /' /run/scenario.log
    fi
done
