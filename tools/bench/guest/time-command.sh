#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# Usage: time-command.sh COMMAND... <SAMPLE.c
#
# Runs COMMAND in a guest's /tmp, and prints the seconds that it took, for
# tools/bench/src/first_use.rs. Standard input is first saved as sample.c, for a COMMAND that
# compiles it. The file does not come from a directory that the host shares with the guest, so that
# the speed of such a mount plays no part in the result.
set -e
cd /tmp
cat >sample.c

# `time` reports on the shell's standard error, which becomes standard output here. Descriptor 3
# keeps the real standard error for COMMAND.
exec 3>&2 2>&1
TIMEFORMAT=%R
time "$@" >/dev/null 2>&3
