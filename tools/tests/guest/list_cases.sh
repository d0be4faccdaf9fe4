#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# list_cases.sh FILE: prints the names of a script's test cases, in the order of their definitions.
#
# The runner calls this on the host. So outside its functions, a script of cases may only set
# variables and source other such scripts. The script is given no usable PATH, which enforces most
# of that rule.
set -eu -o pipefail
file=$1

# Prints "case_NAME LINE FILE" for each case.
describe_cases() (
	# shellcheck disable=SC2123
	PATH=/nonexistent
	# shellcheck source=/dev/null
	. "$file"
	shopt -s extdebug
	for function in $(compgen -A function case_); do
		declare -F "$function"
	done
)

describe_cases | sort -k 2n | sed 's/^case_//; s/ .*//'
