// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

/* The helpers that all measurements use. bench.h describes them. */
#include "bench.h"

#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define CQ_DEPTH 64
#define QP_DEPTH 16

struct ibv_device *device;
struct ibv_context *context;
struct ibv_pd *pd;
struct ibv_cq *cq;

static struct ibv_device *find_device(void)
{
	struct ibv_device **devices = CHECK_PTR(ibv_get_device_list(NULL));
	const char *wanted_name = getenv("DEVICE");

	for (int i = 0; devices[i]; i++) {
		if (!wanted_name || strcmp(wanted_name, ibv_get_device_name(devices[i])) == 0)
			return devices[i];
	}
	errx(1, "there is no such RDMA device");
}

void open_device(void)
{
	device = find_device();
	context = CHECK_PTR(ibv_open_device(device));
	pd = CHECK_PTR(ibv_alloc_pd(context));
	cq = CHECK_PTR(ibv_create_cq(context, CQ_DEPTH, NULL, NULL, 0));
}

double now_us(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int compare_doubles(const void *left_ptr, const void *right_ptr)
{
	double left = *(const double *)left_ptr;
	double right = *(const double *)right_ptr;

	if (left < right)
		return -1;
	return left > right ? 1 : 0;
}

double median(double *values, size_t count)
{
	qsort(values, count, sizeof(*values), compare_doubles);
	return values[count / 2];
}

void *alloc_populated(size_t length)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE;
	void *memory = mmap(NULL, length, PROT_READ | PROT_WRITE, flags, -1, 0);

	if (memory == MAP_FAILED)
		err(1, "mmap");
	return memory;
}

struct ibv_qp *create_qp(enum ibv_qp_type qp_type)
{
	struct ibv_qp_init_attr attr = {
		.qp_type = qp_type,
		.send_cq = cq,
		.recv_cq = cq,
		.cap.max_send_wr = QP_DEPTH,
		.cap.max_recv_wr = QP_DEPTH,
		.cap.max_send_sge = 1,
		.cap.max_recv_sge = 1,
	};

	return CHECK_PTR(ibv_create_qp(pd, &attr));
}

void datagram_qp_to_rts(struct ibv_qp *qp, uint32_t qkey)
{
	int init_mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
	struct ibv_qp_attr attr = { .port_num = PORT_NUM, .qkey = qkey };

	attr.qp_state = IBV_QPS_INIT;
	CHECK_ZERO(ibv_modify_qp(qp, &attr, init_mask));
	attr.qp_state = IBV_QPS_RTR;
	CHECK_ZERO(ibv_modify_qp(qp, &attr, IBV_QP_STATE));
	attr.qp_state = IBV_QPS_RTS;
	CHECK_ZERO(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
}
