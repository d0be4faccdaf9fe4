# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
"""Runs rdma-core's tests, for pyverbs.sh.

The working directory must be /usr/share/doc/rdma-core/tests, which has them.

Each module of tests, or each argument, has a process of its own: with all in
one, Python crashes as pyverbs is torn down. The KTAP on standard output has a
result for each process, with that process's tests nested in it. unittest's
own account of a failure goes to standard error.
"""
import importlib.machinery
import os
import random
import runpy
import sys
import unittest

# The tests draw their arguments at random, and skip on some draws. With this
# seed no test of UD QPs skips.
SEED = 8

# What the tests print would get mixed into the KTAP. So the KTAP goes to a
# copy of standard output, and standard output itself to /dev/null.
KTAP_FD = os.dup(sys.stdout.fileno())
os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def print_ktap(line, depth=0):
    os.write(KTAP_FD, f"{'  ' * depth}{line}\n".encode())


class KtapResult(unittest.TextTestResult):
    """Prints a nested result line at the end of each test."""

    def problem_count(self):
        return len(self.failures) + len(self.errors)

    def startTest(self, test):
        super().startTest(test)
        self.problems_before = self.problem_count()
        self.skips_before = len(self.skipped)

    def stopTest(self, test):
        super().stopTest(test)
        description = f"{self.testsRun} {test.id().removeprefix('tests.')}"
        if self.problem_count() > self.problems_before:
            print_ktap(f"not ok {description}", depth=1)
        elif len(self.skipped) > self.skips_before:
            print_ktap(f"ok {description} # SKIP", depth=1)
        else:
            print_ktap(f"ok {description}", depth=1)


class KtapRunner(unittest.TextTestRunner):
    """Prints the nested plan before the tests of a process."""

    resultclass = KtapResult

    def run(self, test):
        print_ktap("KTAP version 1", depth=1)
        print_ktap(f"1..{test.countTestCases()}", depth=1)
        return super().run(test)


def all_modules():
    """Returns the modules of tests that need no other vendor's hardware."""
    modules = []
    for file in sorted(os.listdir()):
        needs_hardware = "mlx5" in file or "cuda" in file
        if file.startswith("test_") and not needs_hardware:
            modules.append(file.removesuffix(".py"))
    return modules


def run_in_child(name):
    """Runs tests by rdma-core's own script, and returns the wait status."""
    if os.fork() == 0:
        random.seed(SEED)
        sys.argv = ["run_tests.py", "-v", f"tests.{name}"]
        runpy.run_path("./run_tests.py", run_name="__main__")
        sys.exit("run_tests.py has returned without an exit status")
    _, status = os.wait()
    return status


def main():
    # The imports are slow, so they are done once, before the forks.
    loader = importlib.machinery.SourceFileLoader("tests", "./__init__.py")
    loader.load_module()
    # unittest.main() takes its runner from here.
    unittest.runner.TextTestRunner = KtapRunner

    names = sys.argv[1:] or all_modules()
    print_ktap("KTAP version 1")
    print_ktap(f"1..{len(names)}")
    for number, name in enumerate(names, start=1):
        status = run_in_child(name)
        if status == 0:
            print_ktap(f"ok {number} {name}")
        else:
            print_ktap(f"not ok {number} {name} # wait status {status}")
    # This skips the teardown of pyverbs.
    os._exit(0)


main()
