// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

/* The measurements that no program of Debian's makes. */
#include "verbs.h"

#include <string.h>
#include <sys/mman.h>
#include <time.h>

struct ibv_device *device;
struct ibv_context *context;
struct ibv_pd *pd;
struct ibv_cq *cq;

double microseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int compare(const void *one, const void *other)
{
	return (*(double *)one > *(double *)other) - (*(double *)one < *(double *)other);
}

double median(double *values, size_t count)
{
	qsort(values, count, sizeof(*values), compare);
	return values[count / 2];
}

void *touched(size_t length)
{
	void *start = mmap(NULL, length, PROT_READ | PROT_WRITE,
			   MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);

	if (start == MAP_FAILED)
		err(1, "mmap");
	return start;
}

struct ibv_qp *make_qp(enum ibv_qp_type type)
{
	struct ibv_qp_init_attr attr = {
		.send_cq = cq, .recv_cq = cq, .qp_type = type, .cap = { 16, 16, 1, 1, 0 }
	};

	return MADE(ibv_create_qp(pd, &attr));
}

void make_ready(struct ibv_qp *qp, uint32_t qkey)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = qkey };

	DONE(ibv_modify_qp(qp, &attr,
			   IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	attr.qp_state = IBV_QPS_RTR;
	DONE(ibv_modify_qp(qp, &attr, IBV_QP_STATE));
	attr.qp_state = IBV_QPS_RTS;
	DONE(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
}

/* Keeps QPs ready to send until standard input ends. */
static void hold(int count)
{
	while (count--)
		make_ready(make_qp(IBV_QPT_UD), 0);
	puts("ready");
	fflush(stdout);
	while (getchar() != EOF)
		;
}

/* The one that $DEVICE names, or else the first. */
static struct ibv_device *find_device(void)
{
	struct ibv_device **all = MADE(ibv_get_device_list(NULL));
	const char *name = getenv("DEVICE");

	while (*all && name && strcmp(name, ibv_get_device_name(*all)))
		all++;
	return MADE(*all);
}

int main(int argc, char **argv)
{
	device = find_device();
	context = MADE(ibv_open_device(device));
	pd = MADE(ibv_alloc_pd(context));
	cq = MADE(ibv_create_cq(context, 64, NULL, NULL, 0));
	if (argc == 3 && !strcmp(argv[1], "hold"))
		hold(atoi(argv[2]));
	else if (argc == 3 && !strcmp(argv[1], "control"))
		control(argv[2]);
	else if (argc == 2 && !strcmp(argv[1], "scale"))
		scale();
	else if (argc == 2 && !strcmp(argv[1], "provider"))
		provider();
	else if (argc == 2 && !strcmp(argv[1], "neighbours"))
		neighbours();
	else if (argc == 3 && !strcmp(argv[1], "floor"))
		bounce(atoi(argv[2]));
	else
		errx(2, "usage: verbs control WORK|scale|provider|neighbours|floor RANK|hold N");
	return 0;
}
