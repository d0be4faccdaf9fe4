// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* Prints the errno of bad and borderline calls, for comparing the two drivers. */

#include "raw.h"

#include <fcntl.h>
#include <sys/mman.h>

/* In the driver's request for a QP. Debian's header is older than these fields. */
enum {
	QP_SERVICE_LEVEL = 18,
	QP_RESERVED = 19
};

static struct endpoint *ep;

static const char *name_of(int error)
{
	return error ? strerrorname_np(abs(error)) ?: "?" : "0";
}

#define SHOW(error, ...) (printf("call " __VA_ARGS__), printf(": %s\n", name_of(error)))

/* Runs the valid raw command `verb` after the statements that follow have changed `raw`. */
#define TRY(verb, ...)                                            \
	do {                                                      \
		struct raw raw = raw_##verb;                      \
		__VA_ARGS__;                                      \
		SHOW(raw_run(raw, NULL), #verb " " #__VA_ARGS__); \
	} while (0)

static void raw_requests(void)
{
	TRY(alloc_context(), raw.driver_in = 0);
	TRY(alloc_context(), raw.driver_in += 8, raw.request[raw.core_in + 9] = 1);
	TRY(alloc_context(), raw.request[raw.core_in] = 0xff);
	TRY(alloc_context(), raw.driver_out = 0);
	TRY(alloc_pd(ep), raw.driver_in = 8);
	TRY(alloc_pd(ep), raw.driver_in = 8, raw.request[raw.core_in] = 1);
	TRY(alloc_pd(ep), raw.driver_out = 0);
	TRY(create_ah(ep), raw.driver_in = 8, raw.request[raw.core_in] = 1);
	TRY(create_ah(ep), CORE(raw, create_ah)->attr.port_num = 2);
	TRY(create_ah(ep), CORE(raw, create_ah)->attr.is_global = 0);
	TRY(create_ah(ep), CORE(raw, create_ah)->attr.grh.sgid_index = 1);
	TRY(create_ah(ep), CORE(raw, create_ah)->pd_handle = 999);
	TRY(reg_mr(ep), raw.driver_in = 8, raw.request[raw.core_in] = 1);
	TRY(reg_mr(ep), CORE(raw, reg_mr)->hca_va += 1);
	TRY(reg_mr(ep), CORE(raw, reg_mr)->access_flags = 1u << 31);

	TRY(create_cq(ep), raw.by_write = true, CORE(raw, create_cq)->cqe = 0);
	TRY(create_cq(ep), raw.driver_out = 0);
	TRY(create_cq(ep), raw.driver_in = 8);
	TRY(create_cq(ep), raw.driver_in = 12);
	TRY(create_cq(ep), raw.driver_in += 8, raw.request[raw.core_in + 17] = 1);
	TRY(create_cq(ep), CORE(raw, create_cq)->cqe = 3);
	TRY(create_cq(ep), CORE(raw, create_cq)->cqe = 1u << 31);
	TRY(create_cq(ep), DRIVER(raw, create_cq)->comp_mask = 1);
	TRY(create_cq(ep), DRIVER(raw, create_cq)->reserved_58[4] = 1);
	TRY(create_cq(ep), DRIVER(raw, create_cq)->num_sub_cqs = 0);
	TRY(create_cq(ep), DRIVER(raw, create_cq)->num_sub_cqs = 3);
	TRY(create_cq(ep), DRIVER(raw, create_cq)->cq_entry_size = 0);
	TRY(create_cq(ep), DRIVER(raw, create_cq)->cq_entry_size = 16);
	TRY(create_cq(ep), DRIVER(raw, create_cq)->cq_entry_size = 64);
	TRY(create_cq(ep), DRIVER(raw, create_cq)->cq_entry_size = 16,
	    DRIVER(raw, create_cq)->flags = 2);
	TRY(create_cq(ep), DRIVER(raw, create_cq)->flags = 4);
	TRY(create_cq(ep), DRIVER(raw, create_cq)->flags = 0x80);

	TRY(create_qp(ep), raw.driver_out = 0);
	TRY(create_qp(ep), raw.driver_in = 12);
	TRY(create_qp(ep), raw.driver_in = 16);
	TRY(create_qp(ep), raw.driver_in += 8, raw.request[raw.core_in + 25] = 1);
	TRY(create_qp(ep), CORE(raw, create_qp)->qp_type = IBV_QPT_RC);
	TRY(create_qp(ep), CORE(raw, create_qp)->qp_type = IBV_QPT_UC);
	TRY(create_qp(ep), CORE(raw, create_qp)->qp_type = IBV_QPT_RAW_PACKET);
	TRY(create_qp(ep), CORE(raw, create_qp)->qp_type = 0);
	TRY(create_qp(ep), CORE(raw, create_qp)->max_send_wr = 17);
	TRY(create_qp(ep), CORE(raw, create_qp)->max_send_wr = 4097);
	TRY(create_qp(ep), CORE(raw, create_qp)->max_recv_wr = 32769);
	TRY(create_qp(ep), CORE(raw, create_qp)->max_send_sge = 3);
	TRY(create_qp(ep), CORE(raw, create_qp)->max_recv_sge = 4);
	TRY(create_qp(ep), CORE(raw, create_qp)->max_inline_data = 33);
	TRY(create_qp(ep), CORE(raw, create_qp)->send_cq_handle = 999);
	TRY(create_qp(ep), CORE(raw, create_qp)->max_recv_wr = 0,
	    DRIVER(raw, create_qp)->rq_ring_size = 0);
	TRY(create_qp(ep), DRIVER(raw, create_qp)->comp_mask = 1);
	TRY(create_qp(ep), raw.request[raw.core_in + QP_RESERVED] = 1);
	TRY(create_qp(ep), DRIVER(raw, create_qp)->driver_qp_type = 1);
	TRY(create_qp(ep), DRIVER(raw, create_qp)->flags = 2);
	TRY(create_qp(ep), raw.request[raw.core_in + QP_SERVICE_LEVEL] = 8);
	TRY(create_qp(ep), raw.request[raw.core_in + QP_SERVICE_LEVEL] = 3);
	TRY(create_qp(ep), DRIVER(raw, create_qp)->sq_ring_size = 0);
	TRY(create_qp(ep), DRIVER(raw, create_qp)->sq_ring_size = 1100);
	TRY(create_qp(ep), DRIVER(raw, create_qp)->sq_ring_size = 1 << 19);
	TRY(create_qp(ep), DRIVER(raw, create_qp)->rq_ring_size = 0);
	TRY(create_qp(ep), DRIVER(raw, create_qp)->rq_ring_size = 300);
	TRY(create_qp(ep), DRIVER(raw, create_qp)->rq_ring_size = 1 << 20);
}

static void registrations(void)
{
	uint8_t *read_only = mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	static const uint64_t lengths[] = { 0, 1, 1ull << 31, 1ull << 40, SIZE_MAX };
	static const uint64_t iovas[] = { 0, 1ull << 63, -2ull * PAGE, -1ull * PAGE };

	for (unsigned int bit = 0; bit < 11; bit++) {
		SHOW(ERRNO(ibv_reg_mr(ep->pd, ep->buffer, PAGE, 1 << bit)), "reg_mr access bit %u",
		     bit);
		SHOW(ERRNO(ibv_reg_mr(ep->pd, ep->buffer, PAGE, 1 | 1 << bit)),
		     "reg_mr writable, bit %u", bit);
	}
	SHOW(ERRNO(ibv_reg_mr(ep->pd, ep->buffer, PAGE, IBV_ACCESS_RELAXED_ORDERING)),
	     "reg_mr relaxed");
	for (size_t i = 0; i < COUNT(lengths); i++)
		SHOW(ERRNO(ibv_reg_mr(ep->pd, ep->buffer, lengths[i], 1)), "reg_mr length %#lx",
		     lengths[i]);
	for (size_t i = 0; i < COUNT(iovas); i++)
		SHOW(ERRNO(ibv_reg_mr_iova(ep->pd, ep->buffer, PAGE + 1, iovas[i], 1)),
		     "reg_mr iova %#lx", iovas[i]);
	SHOW(ERRNO(ibv_reg_mr(ep->pd, NULL, PAGE, 0)), "reg_mr NULL");
	SHOW(ERRNO(ibv_reg_mr(ep->pd, read_only, PAGE, 0)), "reg_mr read-only");
	SHOW(ERRNO(ibv_reg_mr(ep->pd, read_only, PAGE, 1)), "reg_mr read-only for writing");
	SHOW(ERRNO(ibv_reg_dmabuf_mr(ep->pd, 0, PAGE, 0, 999, 0)), "reg_dmabuf_mr no file");
	SHOW(ERRNO(ibv_reg_dmabuf_mr(ep->pd, 0, PAGE, 0, 0, 0)), "reg_dmabuf_mr no dma-buf");
}

static void transitions(bool ud)
{
	static const int masks[] = { IBV_QP_STATE, TO_INIT, TO_RTS };
	static const enum ibv_qp_state path[] = { IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR,
						  IBV_QPS_RTS,	 IBV_QPS_SQD,  IBV_QPS_ERR };
	struct endpoint *own = OPEN(.ud = ud);
	const char *kind = ud ? "ud" : "srd";

	/* To each state with each usual mask, and along the usual path with each further bit. */
	for (size_t from = 0; from < COUNT(path); from++) {
		for (int change = 0; change < 7 * 3 + 21; change++) {
			struct ibv_qp_attr attr = { .port_num = 1, .ah_attr.port_num = 1 };
			int mask;

			for (size_t step = 0; step <= from; step++) {
				attr.qp_state = path[step];
				EQUAL(ibv_modify_qp(own->qp, &attr,
						    masks[step == 1 ? 1 :
							  step == 3 ? 2 :
								      0]),
				      0);
			}
			attr.cur_qp_state = path[from];
			attr.qp_state = change < 21 ? (enum ibv_qp_state)(change / 3) :
						      path[(from + 1) % COUNT(path)];
			mask = change < 21 ? masks[change % 3] :
					     masks[from == 0 ? 1 :
						   from == 2 ? 2 :
							       0] |
						     1 << (change - 21);
			SHOW(ibv_modify_qp(own->qp, &attr, mask), "modify_qp %s %d to %d mask %#x",
			     kind, path[from], attr.qp_state, mask);
		}
	}
	for (int bit = 0; bit < 21; bit++)
		SHOW(ibv_query_qp(own->qp, &(struct ibv_qp_attr){}, 1 << bit,
				  &(struct ibv_qp_init_attr){}),
		     "query_qp %s bit %d", kind, bit);
	EQUAL(set_state(own->qp, IBV_QPS_RESET), 0);
	SHOW(ibv_modify_qp(own->qp, &(struct ibv_qp_attr){ IBV_QPS_INIT, .port_num = 2 }, TO_INIT),
	     "modify_qp %s port 2", kind);
	SHOW(ibv_modify_qp(own->qp,
			   &(struct ibv_qp_attr){ IBV_QPS_INIT, .port_num = 1, .pkey_index = 1 },
			   TO_INIT),
	     "modify_qp %s pkey 1", kind);
	own->wishes.limit_rnr = true;
	own->attr.rnr_retry = 8;
	SHOW(start_qp(own), "modify_qp %s 8 retries", kind);
}

static void others(void)
{
	static const int sizes[] = { 0, 1, 32768, 32769, -1 };
	struct ibv_port_attr port;
	union ibv_gid gid;
	__be16 pkey;

	for (size_t i = 0; i < COUNT(sizes); i++)
		SHOW(ERRNO(ibv_create_cq(ep->context, sizes[i], NULL, NULL, 0)), "create_cq %d",
		     sizes[i]);
	SHOW(ERRNO(ibv_create_cq(ep->context, 1, NULL, NULL, 2)), "create_cq vector 2");
	SHOW(ibv_query_port(ep->context, 0, &port), "query_port 0");
	SHOW(ibv_query_port(ep->context, 2, &port), "query_port 2");
	SHOW(ERRNO(!ibv_query_gid(ep->context, 1, 1, &gid)), "query_gid 1");
	SHOW(ERRNO(!ibv_query_pkey(ep->context, 1, 1, &pkey)), "query_pkey 1");
	SHOW(ibv_dealloc_pd(ep->pd), "dealloc_pd in use");
	SHOW(ibv_destroy_cq(ep->cq), "destroy_cq in use");
	SHOW(ibv_resize_cq(ep->cq, 512), "resize_cq");
	SHOW(ibv_attach_mcast(ep->qp, &ep->gid, 0), "attach_mcast");
	SHOW(ERRNO(ibv_alloc_mw(ep->pd, IBV_MW_TYPE_1)), "alloc_mw");
	SHOW(ERRNO(mmap(NULL, PAGE, PROT_READ, MAP_SHARED, ep->context->cmd_fd, 1 << 30) !=
		   MAP_FAILED),
	     "mmap no offset");
	SHOW(ERRNO(mmap(NULL, 64 * PAGE, PROT_READ, MAP_SHARED, ep->context->cmd_fd, 0) !=
		   MAP_FAILED),
	     "mmap too long");
	/* These would reach the kernel's own data path. */
	TRY(alloc_pd(ep), raw.command = IB_USER_VERBS_CMD_POST_SEND, raw.driver_in = 64);
	TRY(alloc_pd(ep), raw.command = IB_USER_VERBS_CMD_POST_RECV, raw.driver_in = 64);
	TRY(alloc_pd(ep), raw.command = IB_USER_VERBS_CMD_POLL_CQ, raw.driver_in = 64);
	TRY(alloc_pd(ep), raw.command = IB_USER_VERBS_CMD_REQ_NOTIFY_CQ, raw.driver_in = 64);
}

TOOL(parity)
{
	ep = OPEN();
	raw_requests();
	registrations();
	transitions(false);
	transitions(true);
	others();
}

/* Prints what a program can learn of the device, and moves data in whatever way that allows. */
TOOL(adapt)
{
	struct ibv_context *context = MADE(open_device());
	struct ibv_device_attr device;
	struct efadv_device_attr efa;
	struct endpoint *one, *other;
	struct wishes wishes = { .depth = 16 };

	EQUAL(ibv_query_device(context, &device) ?: efadv_query_device(context, &efa, sizeof(efa)),
	      0);
	wishes.no_rdma = !(efa.device_caps & EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE);
	one = open_endpoint(wishes);
	other = open_endpoint(wishes);
	join(one, other);
	for (int i = 0; i < 100; i++)
		CHECK(exchange(one, other, i));
	printf("id=%x max_qp=%d caps=%#x", device.vendor_part_id, device.max_qp, efa.device_caps);
	printf(" remote_write=%s",
	       name_of(ERRNO(ibv_reg_mr(one->pd, one->buffer, PAGE, ALL_ACCESS))));
	wishes.channel = true;
	printf(" events=%s\n", name_of(ERRNO(try_endpoint(wishes))));
}
