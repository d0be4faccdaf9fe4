// SPDX-License-Identifier: GPL-2.0
#include "endpoint.h"

#include <arpa/inet.h>
#include <poll.h>
#include <sys/mman.h>

struct ibv_context *open_device(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = NULL;
	int error = ENODEV;

	if (devices && devices[0]) {
		context = ibv_open_device(devices[0]);
		error = errno;
	}
	if (devices)
		ibv_free_device_list(devices);
	errno = error;
	return context;
}

struct ibv_qp *create_qp(struct endpoint *ep)
{
	const struct wishes *wishes = &ep->wishes;
	struct efadv_qp_init_attr efa = {
		.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD,
		.flags = wishes->unsolicited ? EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV : 0,
	};
	struct ibv_qp_init_attr_ex init = {
		.qp_type = wishes->ud ? IBV_QPT_UD : IBV_QPT_DRIVER,
		.send_cq = ep->cq,
		.recv_cq = ep->cq,
		.cap = { wishes->depth, wishes->depth, 2, 3, 32 },
		.sq_sig_all = 1,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = ep->pd,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM,
	};

	if (wishes->ud)
		return ibv_create_qp_ex(ep->context, &init);
	if (!wishes->no_rdma)
		init.send_ops_flags |= IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_RDMA_WRITE |
				       IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
	return efadv_create_qp_ex(ep->context, &init, &efa, sizeof(efa));
}

int set_state(struct ibv_qp *qp, enum ibv_qp_state state)
{
	return ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = state }, IBV_QP_STATE);
}

int start_qp(struct ibv_qp *qp, struct wishes wishes)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY, .rnr_retry = wishes.rnr_retry
	};
	int error = ibv_modify_qp(qp, &attr, TO_INIT) ?: set_state(qp, IBV_QPS_RTR);

	attr.qp_state = IBV_QPS_RTS;
	return error ?:
		       ibv_modify_qp(qp, &attr, TO_RTS | (wishes.limit_rnr ? IBV_QP_RNR_RETRY : 0));
}

struct ibv_ah *create_ah(struct ibv_pd *pd, union ibv_gid gid)
{
	return ibv_create_ah(
		pd, &(struct ibv_ah_attr){ .is_global = 1, .port_num = 1, .grh.dgid = gid });
}

union ibv_gid gid_of(const struct endpoint *ep, int guest)
{
	union ibv_gid gid = ep->gid;

	gid.raw[14] = (guest + 1) >> 8;
	gid.raw[15] = guest + 1;
	return gid;
}

static bool create_cq(struct endpoint *ep)
{
	struct efadv_cq_init_attr efa = { .wc_flags = EFADV_WC_EX_WITH_SGID };
	struct ibv_cq_init_attr_ex init = {
		.cqe = 4 * ep->wishes.depth,
		.comp_vector = ep->wishes.vector,
		.wc_flags = IBV_WC_STANDARD_FLAGS,
	};

	if (ep->wishes.unsolicited)
		efa.wc_flags |= EFADV_WC_EX_WITH_IS_UNSOLICITED;
	if (ep->wishes.channel &&
	    !(init.channel = ep->channel = ibv_create_comp_channel(ep->context)))
		return false;
	ep->cq_ex = efadv_create_cq(ep->context, &init, &efa, sizeof(efa));
	ep->cq = ibv_cq_ex_to_cq(ep->cq_ex);
	return ep->cq;
}

struct endpoint *try_endpoint(struct wishes wishes)
{
	struct endpoint *ep = MADE(calloc(1, sizeof(*ep)));
	int access = wishes.no_rdma ? IBV_ACCESS_LOCAL_WRITE : ALL_ACCESS;

	wishes.depth = wishes.depth ?: 64;
	wishes.size = wishes.size ?: 64 << 10;
	ep->wishes = wishes;
	ep->buffer =
		mmap(NULL, wishes.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (!(ep->context = open_device()) || ibv_query_gid(ep->context, 1, 0, &ep->gid) ||
	    !(ep->pd = ibv_alloc_pd(ep->context)) ||
	    !(ep->mr = ibv_reg_mr(ep->pd, ep->buffer, wishes.size, access)) || !create_cq(ep) ||
	    !(ep->qp = create_qp(ep)) || (errno = start_qp(ep->qp, wishes)) ||
	    (!wishes.no_ah && !(ep->ah = create_ah(ep->pd, ep->gid))))
		return NULL;
	ep->peer_qpn = ep->qp->qp_num;
	return ep;
}

struct endpoint *open_endpoint(struct wishes wishes)
{
	return MADE(try_endpoint(wishes));
}

void close_endpoint(struct endpoint *ep)
{
	EQUAL(ibv_destroy_qp(ep->qp), 0);
	EQUAL(ibv_destroy_cq(ep->cq), 0);
	EQUAL(ep->channel ? ibv_destroy_comp_channel(ep->channel) : 0, 0);
	EQUAL(ep->ah ? ibv_destroy_ah(ep->ah) : 0, 0);
	EQUAL(ibv_dereg_mr(ep->mr), 0);
	EQUAL(ibv_dealloc_pd(ep->pd), 0);
	EQUAL(ibv_close_device(ep->context), 0);
	munmap(ep->buffer, ep->wishes.size);
	free(ep);
}

void join(struct endpoint *one, struct endpoint *other)
{
	one->peer_qpn = other->qp->qp_num;
	other->peer_qpn = one->qp->qp_num;
}

void add_request(struct endpoint *ep, struct request request)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(ep->qp);

	qp->wr_id = request.id;
	switch (request.opcode) {
	case IBV_WR_RDMA_WRITE:
		ibv_wr_rdma_write(qp, request.rkey, request.remote);
		break;
	case IBV_WR_RDMA_WRITE_WITH_IMM:
		ibv_wr_rdma_write_imm(qp, request.rkey, request.remote, htonl(request.immediate));
		break;
	case IBV_WR_RDMA_READ:
		ibv_wr_rdma_read(qp, request.rkey, request.remote);
		break;
	case IBV_WR_SEND_WITH_IMM:
		ibv_wr_send_imm(qp, htonl(request.immediate));
		break;
	default:
		ibv_wr_send(qp);
	}
	ibv_wr_set_ud_addr(qp, ep->ah, ep->peer_qpn, QKEY);
	ibv_wr_set_sge(qp, request.lkey ?: ep->mr->lkey, request.address ?: (uintptr_t)ep->buffer,
		       request.length);
}

int post(struct endpoint *ep, struct request request)
{
	ibv_wr_start(ibv_qp_to_qp_ex(ep->qp));
	add_request(ep, request);
	return ibv_wr_complete(ibv_qp_to_qp_ex(ep->qp));
}

void post_receive(struct endpoint *ep, size_t offset, uint32_t length)
{
	struct ibv_sge sge = { (uintptr_t)ep->buffer + offset, length, ep->mr->lkey };
	struct ibv_recv_wr wr = { .wr_id = offset, .sg_list = &sge, .num_sge = 1 }, *bad;

	EQUAL(ibv_post_recv(ep->qp, &wr, &bad), 0);
}

bool poll_for(struct endpoint *ep, struct ibv_wc *wc, double limit)
{
	double end = 0;
	int count;

	for (int spins = 1; !(count = ibv_poll_cq(ep->cq, 1, wc)); spins++) {
		if (spins < 2000)
			continue;
		/* The device's process may need this CPU. */
		usleep(200);
		end = end ?: seconds() + limit;
		if (seconds() > end)
			return false;
	}
	return count == 1;
}

struct ibv_wc next_completion(struct endpoint *ep)
{
	struct ibv_wc wc = {};

	CHECK(poll_for(ep, &wc, 30));
	return wc;
}

static bool succeeds(struct endpoint *ep)
{
	struct ibv_wc wc;

	return poll_for(ep, &wc, 5) && wc.status == IBV_WC_SUCCESS;
}

bool exchange(struct endpoint *one, struct endpoint *other, uint32_t seed)
{
	static const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE,
						      IBV_WR_RDMA_READ };

	for (size_t i = 0; i < (one->wishes.no_rdma ? 1 : COUNT(opcodes)); i++) {
		struct request request = { opcodes[i],
					   .length = 1 + (seed + i) * 2654435761u % 4000,
					   REMOTE(other) };
		bool reading = opcodes[i] == IBV_WR_RDMA_READ, sending = opcodes[i] == IBV_WR_SEND;

		fill((reading ? other : one)->buffer, request.length, seed + i);
		memset((reading ? one : other)->buffer, 0, request.length);
		if (sending)
			post_receive(other, 0, PAGE);
		if (post(one, request) || !succeeds(one) || (sending && !succeeds(other)))
			return false;
		/* A request may fail, but one that succeeds must be right. */
		CHECK(filled((reading ? one : other)->buffer, request.length, seed + i));
	}
	return true;
}

void expect_working_device(void)
{
	struct endpoint *one = OPEN(), *other = OPEN();

	join(one, other);
	CHECK(exchange(one, other, 1));
	close_endpoint(one);
	close_endpoint(other);
}

void expect_fatal_event(struct ibv_context *context)
{
	struct ibv_async_event event;

	EQUAL(poll(&(struct pollfd){ context->async_fd, POLLIN, 0 }, 1, 30000), 1);
	EQUAL(ibv_get_async_event(context, &event), 0);
	EQUAL(event.event_type, IBV_EVENT_DEVICE_FATAL);
	ibv_ack_async_event(&event);
}

uint8_t *alias_huge_pages(size_t length)
{
	size_t whole = (length / ALIASED + 1) * ALIASED;
	uint8_t *start = mmap(NULL, whole + HUGE_PAGE, PROT_NONE,
			      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	int fd = memfd_create("aliased", MFD_HUGETLB);

	write_file("/proc/sys/vm/nr_hugepages", "16");
	CHECK(start != MAP_FAILED && !ftruncate(fd, ALIASED));
	start += -(uintptr_t)start % HUGE_PAGE;
	for (size_t at = 0; at < whole; at += ALIASED)
		CHECK(mmap(start + at, ALIASED, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd,
			   0) != MAP_FAILED);
	close(fd);
	return start;
}

static int by_offset(const void *one, const void *other)
{
	return (((const struct mapping *)one)->offset > ((const struct mapping *)other)->offset) *
		       2 -
	       1;
}

size_t list_mappings(struct mapping *list, size_t room)
{
	FILE *maps = MADE(fopen("/proc/self/maps", "r"));
	char line[512], permissions[8];
	size_t count = 0, start, end, offset;

	while (fgets(line, sizeof(line), maps)) {
		if (!strstr(line, "/uverbs"))
			continue;
		CHECK(count < room &&
		      sscanf(line, "%zx-%zx %7s %zx", &start, &end, permissions, &offset) == 4);
		list[count++] = (struct mapping){ (uint8_t *)start, end - start, offset,
						  permissions[1] == 'w' };
	}
	fclose(maps);
	qsort(list, count, sizeof(*list), by_offset);
	return count;
}
