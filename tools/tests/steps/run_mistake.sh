# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=sh
#
# run_mistake.sh VARIANTS: runs in a guest the variant of tools/tests/verbs/mistakes.c that the
# round's seed picks. There are hundreds of rounds, so this is for sh, which starts sooner than
# bash.
#
# A variant is a short program that makes one mistake in using verbs, or none. A round is one
# execution of the command under `ferry run --check --repeat`, and a finding is a mistake that
# --check reports. VARIANTS is the number of variants.
set -e
variants=$1

# All variants post from the same few call sites, and a finding is reported once for each path of an
# executable. So each variant runs under a name of its own.
program=/tmp/verbs$((FERRY_SEED % variants))
if [ ! -e /tmp/verbs ]; then
	cp build/tests/verbs /tmp
fi
ln -f /tmp/verbs "$program"
exec "$program" mistake "$variants"
