#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# pyverbs.sh [TEST...]: runs rdma-core's own tests, as Debian ships them, or only these. Their
# results go to standard output.
set -eu

echo 32 >/proc/sys/vm/nr_hugepages
cd /usr/share/doc/rdma-core/tests
# One process for each module: with all in one, Python crashes as pyverbs is torn down. They fork
# after the imports, which are slow. The tests draw their arguments at random, and skip on some
# draws, so the seed is fixed, at one with which no test of UD QPs skips.
exec 2>&1
python3 - "$@" >/dev/null <<'PYTHON'
import importlib.machinery, os, random, runpy, sys

importlib.machinery.SourceFileLoader("tests", "./__init__.py").load_module()
modules = [file.removesuffix(".py") for file in sorted(os.listdir()) if file.startswith("test_")]
for name in sys.argv[1:] or [name for name in modules if "mlx5" not in name and "cuda" not in name]:
    if os.fork() == 0:
        random.seed(8)
        sys.argv = ["run_tests.py", "-v", "tests." + name]
        runpy.run_path("./run_tests.py", run_name="__main__")
    if status := os.wait()[1]:
        print(f"{name} (tests.{name}.process) ... FAIL with status {status}", file=sys.stderr)
os._exit(0)
PYTHON
