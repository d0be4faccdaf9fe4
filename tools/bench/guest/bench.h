/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */

/*
 * What the files of build/bench/verbs share. That program takes the measurements for which Debian
 * has no tool, and prints each sample as a line "FIGURE VALUE". FIGURE names the quantity that is
 * measured, such as "latency". bench.sh runs the program in a guest.
 */
#ifndef FERRY_BENCH_H
#define FERRY_BENCH_H

#include <err.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define MIB ((size_t)1 << 20)
#define GUEST_PAGE_SIZE 4096
#define PORT_NUM 1
/* The access flags of every MR. */
#define MR_ACCESS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)

/* Returns the pointer that @call returns, and exits with errno's message if that is NULL. */
#define CHECK_PTR(call)                         \
	({                                      \
		typeof(call) checked_ = (call); \
		if (!checked_)                  \
			err(1, "%s", #call);    \
		checked_;                       \
	})

/* Exits unless @call returns 0. */
#define CHECK_ZERO(call)                             \
	do {                                         \
		if (call)                            \
			errx(1, "%s failed", #call); \
	} while (0)

/* common.c */

/* The device under test, and one of each basic object on it. open_device() sets these. */
extern struct ibv_device *device;
extern struct ibv_context *context;
extern struct ibv_pd *pd;
extern struct ibv_cq *cq;

/* Opens the device that the environment variable DEVICE names, or else the first one. */
void open_device(void);
/* Returns the time of the monotonic clock, in microseconds. */
double now_us(void);
/* Sorts @values, and returns their median. */
double median(double *values, size_t count);
/* Returns anonymous memory whose pages are all present. */
void *alloc_populated(size_t length);
/* Creates a small QP on the global PD and CQ. */
struct ibv_qp *create_qp(enum ibv_qp_type qp_type);
/* Takes a new UD or SRD QP to RTS. */
void datagram_qp_to_rts(struct ibv_qp *qp, uint32_t qkey);

/* kernel_memory.c */

/*
 * Returns the bytes of kernel memory that each object takes, measured over @count calls of
 * @create_object. It makes @count / 2 more calls beforehand, to fill partly used slabs, and
 * destroys none of the objects.
 */
double kernel_bytes_per_object(void (*create_object)(void), int count);

/* The measurements. Each is described at the top of its file. */

void measure_control_path(const char *workload_name); /* control.c */
void measure_scaling(void); /* control.c */
void measure_latency_floor(int rank); /* floor.c */
void measure_busy_neighbours(void); /* neighbours.c */
void measure_odp(void); /* odp.c */

#endif
