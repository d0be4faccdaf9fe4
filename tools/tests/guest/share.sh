# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# Cases for what programs expect of a shared directory, between two guests.
#
# Each function case_NAME is a test, which run.sh runs on guest0 with the functions of lib.sh. The
# directory, or share, is the host's checkout, which both guests mount. $FERRY_RANK is the guest's
# number. ferry-rsh runs a command in another guest.

# Makes $SCRATCH, a directory in the share, and goes there. It is removed when the case ends.
set_up_case() {
	CHECKOUT=$PWD
	SCRATCH=$(mktemp -d "$CHECKOUT/build/tests/share.XXXXXX")
	trap 'rm -rf "$SCRATCH"' EXIT
	cd "$SCRATCH" || return
}

# on_guest1 COMMAND-LINE
on_guest1() {
	local command_line=$1
	ferry-rsh guest1 "cd '$SCRATCH' && $command_line"
}

# Each guest opens the log, waits until the other has too, and then appends 300 lines.
append_lines() {
	exec >>log
	touch "ready$FERRY_RANK"
	until [ -e ready0 ] && [ -e ready1 ]; do
		sleep 0.1
	done
	for line in $(seq 300); do
		echo "$FERRY_RANK $line"
	done
}

case_appends_of_two_guests_are_kept() {
	local script peer
	script="$(declare -f append_lines); append_lines"
	on_guest1 "$script" &
	peer=$!
	sh -c "$script"
	wait $peer
	# Each of the two guests has appended 300 lines.
	expect_equal "the number of distinct lines" "$(sort -u log | wc -l)" 600
}

case_an_open_file_shows_the_other_guests_write() {
	printf '1\n2\n' >file
	exec 3<file
	read -r _ <&3
	# 1<> overwrites the file in place, so the open descriptor still refers to it.
	on_guest1 "printf '1\n3\n4\n' 1<>file"
	expect_equal "the rest of the file" "$(xargs <&3)" "3 4"
}

case_mpi_io() {
	mpirun -n 2 --map-by node "$CHECKOUT/build/tests/files" "$SCRATCH/file"
}

case_mapped_files() {
	head -c 8192 /dev/zero >file
	python3 -S - <<-'END'
		import mmap
		with open("file", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
		    mapping[4096:4101] = b"hello"
	END
	expect_equal "what guest1 reads" "$(on_guest1 "tr -d '\0' <file")" hello
}

case_changed_code_is_run() {
	python3 -S "$CHECKOUT/tools/tests/guest/run_changed_code.py"
}
