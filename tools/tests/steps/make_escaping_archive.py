# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
"""make_escaping_archive.py DIR: writes a root.tar that leads out of itself.

Its members aim at DIR, which is the test's own directory, and at the cache in
which Ferry unpacks the archive.
"""
import sys
import tarfile


def add(archive, name, kind=tarfile.REGTYPE, target=""):
    member = tarfile.TarInfo(name)
    member.type = kind
    member.linkname = target
    archive.addfile(member)


test_dir = sys.argv[1]
with tarfile.open("root.tar", "w") as archive:
    for index, outside in enumerate([test_dir, "../..", "/cache"]):
        # Through a symbolic link, and then by the member's own name.
        add(archive, f"link{index}", tarfile.SYMTYPE, outside)
        add(archive, f"link{index}/escaped")
        add(archive, f"{outside}/escaped")
    # A hard link to a file outside, which the next member would empty.
    add(archive, "hard", tarfile.LNKTYPE, f"{test_dir}/kept")
    add(archive, "hard")
