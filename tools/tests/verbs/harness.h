/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/*
 * The test harness of the `verbs` program, which is built from all the files in this directory and
 * runs in a guest as `verbs NAME [ARGUMENT...]`.
 *
 * This header has the macros that define and check tests, helpers for processes and memory, and the
 * calls that inject faults into the emulated device and read its state. endpoint.h adds the helpers
 * for verbs.
 *
 * Each test runs in a process of its own, and the first check that fails ends that process. So a
 * test need not destroy what it has created.
 *
 * A guest is one of the QEMU machines that `ferry run` starts, named guest0, guest1 and so on. The
 * runner is the host program in tools/tests/src, which starts the guests and the tests in them.
 */
#ifndef HARNESS_H
#define HARNESS_H

#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The number of elements in an array. */
#define COUNT(array) (sizeof(array) / sizeof(*(array)))

/* Defines a test case: a program without arguments, which `verbs --list` reports to the runner. */
#define TEST(name)                                                \
	static void run_##name(void);                             \
	__attribute__((constructor)) static void add_##name(void) \
	{                                                         \
		add_test(__FILE__, __LINE__, #name, run_##name);  \
	}                                                         \
	static void run_##name(void)

/*
 * Defines a tool: a program that is only a part of a test. A script in tools/tests/guest or the
 * runner starts it as `verbs NAME [ARGUMENT...]`, and provides the rest.
 */
#define TOOL(name)                                                \
	static void run_##name(void);                             \
	__attribute__((constructor)) static void add_##name(void) \
	{                                                         \
		add_program(#name, run_##name);                   \
	}                                                         \
	static void run_##name(void)

/* Fails the test unless the condition holds. */
#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, "%s", #condition))

/* Fails the test unless the two integers are equal. */
#define EQUAL(actual, expected) check_equal(__FILE__, __LINE__, #actual, (actual), (expected))

/* Evaluates to the object that `call` creates, and fails the test if that is NULL. */
#define MADE(call)                                             \
	({                                                     \
		__auto_type made_ = (call);                    \
		if (!made_)                                    \
			fail(__FILE__, __LINE__, "%s", #call); \
		made_;                                         \
	})

/* Evaluates to errno if `call` returns NULL, and to 0 if it returns an object. */
#define ERRNO(call) ((call) ? 0 : errno)

/* How long a test waits for something that must happen. Emulated guests can be very slow. */
#define TIMEOUT_SECONDS 30

/*
 * Evaluates the condition every millisecond until it holds, and fails the test after the timeout.
 */
#define EVENTUALLY(condition)                                                       \
	for (double end_ = seconds() + TIMEOUT_SECONDS; !(condition); usleep(1000)) \
		if (seconds() > end_)                                               \
	fail(__FILE__, __LINE__, "waiting for %s", #condition)

enum device {
	/* AWS EFA, under Ferry's driver or the kernel's C driver. */
	EFA,
	/* Ferry's RoCE device. */
	ROCE,
	/* The kernel's Soft-RoCE. */
	RXE
};

/* The kind of the guest's only RDMA device, and its name in /sys/class/infiniband. */
extern enum device device_kind;
extern const char *device_name;

/* The functions behind TEST(), TOOL(), CHECK() and EQUAL(). */

void add_test(const char *file, int line, const char *name, void (*run)(void));
void add_program(const char *name, void (*run)(void));
__attribute__((noreturn, format(printf, 3, 4))) void fail(const char *file, int line,
							  const char *format, ...);
void check_equal(const char *file, int line, const char *expression, long long actual,
		 long long expected);

/* Running a test. */

/* Describes the case that a test's loop has reached. The text is printed if a check then fails. */
__attribute__((format(printf, 1, 2))) void trying(const char *format, ...);
/* Returns one of a tool's command-line arguments. Index 0 is the one after the tool's name. */
const char *argument(int index);
/*
 * Chooses how often a test repeats itself: `thorough` if the environment has STRESS, which the
 * runner sets for some suites of `make stress`, and else `quick`.
 */
int rounds(int quick, int thorough);
/* Returns the time of the monotonic clock, in seconds. */
double seconds(void);
/* Prints "ready". Whoever has started the tool waits for that line. */
void announce(void);

/* Processes and threads. */

/* Runs a function in a child process, which exits with 0 unless one of its checks fails. */
pid_t spawn(void (*run)(void));
/* Waits for a child process, and fails the test unless the child exits with 0. */
void await(pid_t child);
/* Runs a function in `count` threads, passing each its index, and waits for all of them. */
void in_threads(int count, void (*run)(int));
/*
 * Runs a shell command, and fails the test unless it succeeds. Returns the number at the end of the
 * command's output, or 0 if there is none.
 */
__attribute__((format(printf, 1, 2))) long long shell(const char *format, ...);
/* Writes to an existing file, such as one in /proc or /sys. */
void write_file(const char *path, const char *text);

/* The emulated device of guest0. The command `ferry ctl` queries and controls it from a guest. */

/*
 * Makes the device misbehave. The fault is written as for `ferry ctl fault`. For example,
 * "admin-fail,op=destroy-qp" has the device refuse the driver's next command to destroy a QP.
 */
void inject(const char *fault);
/* Returns the value of one of the statistics counters that `ferry ctl counters` lists. */
long long counter(const char *name);
/* Returns how many objects of a kind, such as "qp" or "mr", exist in the device. */
long long live(const char *kind);

/* Memory, and data to check it by. */

/* Maps anonymous memory that has not been touched, so it has no pages yet and reads as zeros. */
uint8_t *fresh_memory(size_t length);
/*
 * Creates a dma-buf of zeros, stores a mapping of it in `view`, and returns its file descriptor.
 * With `huge`, the dma-buf is made of huge pages, and so is physically contiguous.
 */
int make_dma_buf(size_t length, bool huge, uint8_t **view);
/* Returns whether every byte of the buffer equals `byte`. */
bool all_are(const void *buffer, size_t length, uint8_t byte);
/* Fills the buffer with a pseudo-random test pattern. Each seed gives a different pattern. */
void fill(void *buffer, size_t length, uint32_t seed);
/* Returns whether the buffer holds the pattern that fill() writes for `seed`. */
bool filled(const void *buffer, size_t length, uint32_t seed);

#endif
