/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Named tests, their checks, and their way to the emulated device. */
#ifndef HARNESS_H
#define HARNESS_H

#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof(*(array)))

/* A program that scripts run as `verbs NAME ARGUMENT...`. */
#define TOOL(name)                                                \
	static void run_##name(void);                             \
	__attribute__((constructor)) static void add_##name(void) \
	{                                                         \
		add_program(#name, run_##name);                   \
	}                                                         \
	static void run_##name(void)

/* A tool without arguments that is a test case by itself. The runner finds these in the source. */
#define TEST(name) TOOL(name)

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, "%s", #condition))

#define EQUAL(actual, expected) check_equal(__FILE__, __LINE__, #actual, (actual), (expected))

/* The object that a verb returns, which must exist. */
#define MADE(call)                                             \
	({                                                     \
		__auto_type made_ = (call);                    \
		if (!made_)                                    \
			fail(__FILE__, __LINE__, "%s", #call); \
		made_;                                         \
	})

/* 0 if a verb returns an object, and else its errno. */
#define ERRNO(call) ((call) ? 0 : errno)

/* Waits for a condition, which must come true. */
#define EVENTUALLY(condition)                                          \
	for (double end_ = seconds() + 30; !(condition); usleep(1000)) \
		if (seconds() > end_)                                  \
	fail(__FILE__, __LINE__, "waiting for %s", #condition)

/* The guest's only RDMA device. */
extern enum device {
	EFA,
	ROCE,
	RXE
} device_kind;
extern const char *device_name;

void add_program(const char *name, void (*run)(void));
__attribute__((noreturn, format(printf, 3, 4))) void fail(const char *file, int line,
							  const char *format, ...);
void check_equal(const char *file, int line, const char *what, long long actual,
		 long long expected);

/* Names the row of a table that is being tried, in case it fails. */
__attribute__((format(printf, 1, 2))) void trying(const char *format, ...);

/* A tool's argument, counted from 0. */
const char *argument(int index);
/* `quick`, or `thorough` under `make stress`. */
int rounds(int quick, int thorough);
double seconds(void);
/* Runs a function in a child process. Only its checks can fail the wait. */
pid_t spawn(void (*run)(void));
void await(pid_t child);
/* Runs a function in `count` threads, each with its number, and waits for them. */
void in_threads(int count, void (*run)(int));
/* Untouched anonymous memory. */
uint8_t *fresh_memory(size_t length);
/* A dma-buf of zeros, and a mapping of it. With `huge`, it is one piece of memory. */
int make_dma_buf(size_t length, bool huge, uint8_t **view);
/* Tells the script that started this tool that it is under way. */
void announce(void);

/* Runs a shell command, which must succeed, and returns the number that it prints, or 0. */
__attribute__((format(printf, 1, 2))) long long shell(const char *format, ...);
void write_file(const char *path, const char *text);
/* These concern guest0's device. */
void inject(const char *fault);
long long counter(const char *name);
long long live(const char *kind);

bool all_are(const void *buffer, size_t length, uint8_t byte);
void fill(void *buffer, size_t length, uint32_t seed);
bool filled(const void *buffer, size_t length, uint32_t seed);

#endif
