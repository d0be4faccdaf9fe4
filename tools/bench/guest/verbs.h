/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* What the measurements share. */
#ifndef BENCH_VERBS_H
#define BENCH_VERBS_H

#include <err.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>

#define MIB ((size_t)1 << 20)
#define ACCESS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)

#define MADE(call) ((call) ?: (err(1, "%s", #call), (typeof(call))NULL))
#define DONE(call) ((call) ? errx(1, "%s failed", #call) : (void)0)

extern struct ibv_device *device;
extern struct ibv_context *context;
extern struct ibv_pd *pd;
extern struct ibv_cq *cq;

double microseconds(void);
/* It sorts them. */
double median(double *values, size_t count);
/* Memory whose pages are all there. */
void *touched(size_t length);
struct ibv_qp *make_qp(enum ibv_qp_type type);
/* Takes a datagram QP to RTS. */
void make_ready(struct ibv_qp *qp, uint32_t qkey);

void control(const char *name);
void scale(void);
void provider(void);
void neighbours(void);
void bounce(int rank);

#endif
