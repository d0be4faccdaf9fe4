# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
# shellcheck disable=SC2016 # guest1 expands them
# What programs expect of a shared directory, between two guests.

# Makes $scratch, a directory in the share, and goes there. It is removed when the case ends.
enter_scratch() {
	checkout=$PWD
	scratch=$(mktemp -d "$checkout/build/tests/share.XXXXXX")
	trap 'rm -rf "$scratch"' EXIT
	cd "$scratch" || return
}

on_guest1() { ferry-rsh guest1 "cd '$scratch' && $1"; }

# Each guest has the file open for the whole time.
case_appends_of_two_guests_are_kept() {
	enter_scratch
	append='exec >>log; touch ready$FERRY_RANK
		until [ -e ready0 ] && [ -e ready1 ]; do sleep 0.1; done
		for line in $(seq 300); do echo $FERRY_RANK $line; done'
	on_guest1 "$append" &
	sh -c "$append"
	wait $!
	expect "the number of distinct lines" "$(sort -u log | wc -l)" 600
}

case_an_open_file_shows_the_other_guests_write() {
	enter_scratch
	printf '1\n2\n' >file
	exec 3<file
	read -r _ <&3
	on_guest1 "printf '1\n3\n4\n' 1<>file"
	expect "the rest of the file" "$(xargs <&3)" "3 4"
}

case_mpi_io() {
	enter_scratch
	mpirun -n 2 --map-by node "$checkout/build/tests/files" "$scratch/file"
}

case_mapped_files() {
	enter_scratch
	head -c 8192 /dev/zero >file
	python3 -S - <<-'END'
		import mmap
		with open("file", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
		    mapping[4096:4101] = b"hello"
	END
	expect "what guest1 reads" "$(on_guest1 "tr -d '\0' <file")" hello
}

# Each version of the file is read into the pages of guest memory that held the last one. An
# emulated CPU must not go on running what it has translated from those.
case_changed_code_is_run() {
	enter_scratch
	python3 -S - <<-'END'
		import ctypes, mmap
		PAGES = 64
		for version in range(20):
		    return_version = bytes([0xb8, version, 0, 0, 0, 0xc3])
		    with open("code", "w+b", buffering=0) as file:
		        file.write(return_version.ljust(mmap.PAGESIZE, b"\0") * PAGES)
		        access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
		        with mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, access) as code:
		            start = ctypes.addressof(ctypes.c_char.from_buffer(code))
		            for page in range(PAGES):
		                ran = ctypes.CFUNCTYPE(ctypes.c_int)(start + page * mmap.PAGESIZE)()
		                assert ran == version, f"version {ran} ran in place of {version}"
	END
}
