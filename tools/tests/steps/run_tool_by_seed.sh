# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=sh
#
# run_tool_by_seed.sh TOOL...: runs in a guest one tool of the verbs program: the first TOOL in the
# round with seed 0, the second TOOL in the next round, and so on.
#
# A tool is a subcommand of build/tests/verbs that is not a test by itself. A round is one execution
# of the command under `ferry run --repeat`, and has the next $FERRY_SEED.
set -e
shift "$FERRY_SEED"
tool=$1
if [ ! -e /tmp/verbs ]; then
	cp build/tests/verbs /tmp
fi
exec /tmp/verbs "$tool"
