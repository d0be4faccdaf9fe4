# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The shell functions (steps) for the tests in tools/tests/src/recipes.rs. prelude.sh runs before
# each step. $SCRATCH is the test's temporary directory.
#
# The action is the GitHub action in action.yml.

# Writes the action's download step and a small archive, and prints that archive's SHA-256.
prepare_github_runner() {
	# The download is the action's first `run` block. The second block changes the host, and is
	# not run.
	awk '/run: \|$/ { inside = 1; next } inside && !NF { exit } inside' action.yml >"$SCRATCH/step"
	cd "$SCRATCH" || exit
	mkdir -p temp ferry-1-x86_64/bin
	printf '#!/bin/sh\necho the unpacked ferry\n' >ferry-1-x86_64/bin/ferry
	chmod +x ferry-1-x86_64/bin/ferry
	tar --create --zstd --file bundle.tar.zst ferry-1-x86_64
	# This is $GITHUB_PATH, to which a step appends directories for the PATH of later steps.
	touch path
	sha256sum bundle.tar.zst | cut -d' ' -f1
}

print_path_and_temporary_files() {
	cat "$SCRATCH/path"
	find "$SCRATCH/temp" ! -type d
}

run_ferry_from_the_path() { PATH=$(cat "$SCRATCH/path") ferry; }

# Runs $SCRATCH/job as the root user of a container would, with an empty /usr/local and /tmp.
# tools/tests/src/recipes.rs has written that script, and has made $SCRATCH/archive a symbolic link
# to the archive that `make bundle` makes.
run_job_and_count_its_test_cases() {
	local sha256
	mkdir "$SCRATCH"/{local,tmp,project}
	cp samples/srd_transfer.c "$SCRATCH/project"
	sha256=$(cut -d' ' -f1 "$(readlink "$SCRATCH/archive").sha256")
	tools/tests/bwrap --die-with-parent --unshare-all --unshare-user --disable-userns \
		--uid 0 --gid 0 --cap-drop ALL \
		--ro-bind /usr /usr --ro-bind /etc /etc \
		--symlink usr/bin /bin --symlink usr/lib /lib --symlink usr/lib64 /lib64 \
		--dev /dev --proc /proc --dir /root \
		--bind "$SCRATCH/local" /usr/local --bind "$SCRATCH/tmp" /tmp \
		--bind "$SCRATCH/project" /project --chdir /project \
		--ro-bind "$SCRATCH/archive" /archive --ro-bind "$SCRATCH/job" /job \
		--clearenv --setenv PATH /usr/local/bin:/usr/bin --setenv HOME /root \
		--setenv BUNDLE_SHA256 "$sha256" \
		bash -eo pipefail /job
	grep -c '<testcase name="guest' "$SCRATCH/project/ferry.xml"
}
