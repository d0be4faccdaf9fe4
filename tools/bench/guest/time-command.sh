#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# Usage: time-command.sh COMMAND... <SAMPLE.c
#
# Runs COMMAND in /tmp, and prints the seconds that it took. The program to compile comes by standard
# input and not from a share, so that the speed of shares plays no part in the result.
set -e
cd /tmp
cat >sample.c

# `time` reports on the shell's standard error, which becomes standard output here. Descriptor 3 keeps
# the real standard error for COMMAND.
exec 3>&2 2>&1
TIMEFORMAT=%R
time "$@" >/dev/null 2>&3
