# shellcheck shell=sh
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# Starts an interactive shell. A root file system from the user may have no bash.
if command -v bash >/dev/null; then
	exec bash
fi
exec sh
