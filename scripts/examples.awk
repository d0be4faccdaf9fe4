# SPDX-License-Identifier: GPL-2.0
# Makes the examples in Rust files' documentation into a function each, and lists them in EXAMPLES.

{ line = $0 }

!sub(/^ *\/\/[\/!] ?/, "", line) { next }

line ~ /^```/ {
	if (inside)
		print (returns ? "" : "Ok(())\n") "}"
	else
		print "// " FILENAME ":" FNR "\nfn example_" ++count "() -> Result {"
	inside = !inside
	next
}

inside {
	returns = line ~ /^# Ok::/
	sub(/^# /, "", line)
	print line
}

END {
	print "pub(super) const EXAMPLES: [fn() -> Result; " count "] = ["
	for (i = 1; i <= count; i++)
		print "example_" i ","
	print "];"
}
