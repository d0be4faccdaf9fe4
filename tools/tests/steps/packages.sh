# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The shell functions (steps) for the tests in tools/tests/src/packages.rs. prelude.sh runs before
# each step. $SCRATCH is the test's temporary directory.
#
# `ferry exec` runs a command in the guests' root file system, without a guest.

# Makes a self-signed certificate, the wheel "a", a sparse registry with the crate "b", and a cargo
# project, "user", that depends on that crate.
make_registries() {
	local checksum
	openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out certificate \
		-subj /CN=localhost -addext subjectAltName=DNS:localhost

	mkdir a-1.dist-info
	printf 'Metadata-Version: 2.1\nName: a\nVersion: 1\n' >a-1.dist-info/METADATA
	printf 'Wheel-Version: 1.0\n' >a-1.dist-info/WHEEL
	python3 -m zipfile -c a-1-py3-none-any.whl a-1.dist-info

	mkdir -p b-1.0.0/src user/src
	printf '[package]\nname = "b"\nversion = "1.0.0"\n' >b-1.0.0/Cargo.toml
	printf '[package]\nname = "user"\n[dependencies]\nb = { version = "1", registry = "local" }\n' >user/Cargo.toml
	touch b-1.0.0/src/lib.rs user/src/lib.rs
	tar -czf b.crate b-1.0.0
	checksum=$(sha256sum b.crate | cut -d' ' -f1)
	# A registry's index keeps the crates with one-letter names in the directory "1".
	mkdir 1
	printf '{"name":"b","vers":"1.0.0","deps":[],"features":{},"cksum":"%s"}\n' "$checksum" >1/b
}

# Serves the directory over HTTPS on the loopback interface, and has pip and cargo fetch from there.
fetch_from_registries() {
	local url
	openssl s_server -WWW -accept 127.0.0.1:0 -cert certificate -key key >log &
	until grep -q ACCEPT log; do
		sleep 0.1
	done
	url=https://localhost:$(sed -n 's/^ACCEPT.*://p' log)
	echo "{\"dl\":\"$url/{crate}.crate\"}" >config.json

	if pip download --retries 0 --no-index --dest user "$url/a-1-py3-none-any.whl"; then
		echo pip works
	fi
	if CARGO_NET_RETRY=0 CARGO_REGISTRIES_LOCAL_INDEX=sparse+$url/ env -C user cargo fetch; then
		echo cargo works
	fi
	rm log
}

fetch_without_and_with_trust() {
	local fetch
	fetch=$(as_script fetch_from_registries)
	cd "$SCRATCH" || exit
	"$FERRY" exec -- bash -ec "$(as_script make_registries)"
	echo untrusted
	"$FERRY" exec --package cargo -- bash -ec "$fetch"
	echo trusted
	SSL_CERT_FILE=$SCRATCH/certificate "$FERRY" exec --package cargo -- bash -ec "$fetch"
}
