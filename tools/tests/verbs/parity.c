// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tools that print how EFA's driver answers bad and borderline calls. They check almost nothing
 * themselves. tools/tests/src/comparison.rs runs them under Ferry's driver and under the kernel's C
 * driver, and compares the outputs. It starts `parity` through tools/tests/guest/describe.sh.
 *
 * The C driver is the kernel's own efa driver. A raw command (raw.h) is a uverbs command that is
 * sent straight to the device file. Its request and its response each have ib_core's part, and then
 * the driver's.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. A TOOL() is a program that runs in a guest as
 * `verbs NAME`. The last argument of transfer_and_verify() is an arbitrary seed for the data.
 */

#include "raw.h"

#include <stdarg.h>
#include <sys/mman.h>

enum {
	/* The offsets of two fields of struct efa_ibv_create_qp that Debian's header lacks. */
	CREATE_QP_SERVICE_LEVEL = 18,
	CREATE_QP_RESERVED = 19,
	/* No object of this process has this uverbs handle. */
	UNUSED_HANDLE = 999,
	/*
	 * The numbers of bits that are defined in enum ibv_access_flags and enum ibv_qp_attr_mask.
	 */
	NUM_ACCESS_BITS = 11,
	NUM_QP_ATTR_BITS = 21,
};

static struct endpoint *ep;

/* Returns "0" or a name such as "EINVAL". Some verbs return their errno negated. */
static const char *errno_name(int error)
{
	if (error == 0)
		return "0";
	return strerrorname_np(abs(error)) ?: "?";
}

/* Prints a line "call DESCRIPTION: ERRNO". */
__attribute__((format(printf, 2, 3))) static void report(int error, const char *format, ...)
{
	va_list arguments;

	printf("call ");
	va_start(arguments, format);
	vprintf(format, arguments);
	va_end(arguments);
	printf(": %s\n", errno_name(error));
}

/*
 * Takes the valid command that raw_<builder> returns, changes it by the assignments that follow,
 * runs it, and reports the result. The assignments know the command as `raw`.
 */
#define TRY_RAW(builder, ...)                                                \
	do {                                                                 \
		struct raw_command raw = raw_##builder;                      \
		__VA_ARGS__;                                                 \
		report(raw_run(raw, NULL), "%s %s", #builder, #__VA_ARGS__); \
	} while (0)

/*
 * In try_raw_contexts_pds_ahs_and_mrs(), try_raw_cqs() and try_raw_qps(), the driver's part of a
 * request is variously missing, too short, or longer than the driver knows with a byte set in the
 * excess. Its full size is 8 bytes for a context, 16 for a CQ and 24 for a QP, and 0 for the other
 * objects.
 *
 * Then single fields get values that are reserved, or at or just beyond the device's limits. The
 * device has one port and one GID. Its QPs have at most 4096 send WRs of 2 SGEs or 32 inline bytes,
 * and 32768 receive WRs of 3 SGEs. A send WQE has 64 bytes and a receive WQE 16, and the ring sizes
 * below are 0, no whole number of WQEs, or too large.
 */

static void try_raw_contexts_pds_ahs_and_mrs(void)
{
	TRY_RAW(alloc_context(), raw.driver_request_size = 0);
	TRY_RAW(alloc_context(), raw.driver_request_size += 8, DRIVER_BYTES(raw)[9] = 1);
	TRY_RAW(alloc_context(), DRIVER_BYTES(raw)[0] = 0xff);
	TRY_RAW(alloc_context(), raw.driver_response_size = 0);
	TRY_RAW(alloc_pd(ep), raw.driver_request_size = 8);
	TRY_RAW(alloc_pd(ep), raw.driver_request_size = 8, DRIVER_BYTES(raw)[0] = 1);
	TRY_RAW(alloc_pd(ep), raw.driver_response_size = 0);
	TRY_RAW(create_ah(ep), raw.driver_request_size = 8, DRIVER_BYTES(raw)[0] = 1);
	TRY_RAW(create_ah(ep), CORE_REQUEST(raw, create_ah)->attr.port_num = 2);
	TRY_RAW(create_ah(ep), CORE_REQUEST(raw, create_ah)->attr.is_global = 0);
	TRY_RAW(create_ah(ep), CORE_REQUEST(raw, create_ah)->attr.grh.sgid_index = 1);
	TRY_RAW(create_ah(ep), CORE_REQUEST(raw, create_ah)->pd_handle = UNUSED_HANDLE);
	TRY_RAW(reg_mr(ep), raw.driver_request_size = 8, DRIVER_BYTES(raw)[0] = 1);
	TRY_RAW(reg_mr(ep), CORE_REQUEST(raw, reg_mr)->hca_va += 1);
	TRY_RAW(reg_mr(ep), CORE_REQUEST(raw, reg_mr)->access_flags = 1u << 31);
}

/*
 * A CQE has 32 bytes, or 16 without the sender's GID. The CQ flag 2 asks for that GID, 4 asks for
 * 64-bit request IDs, and 0x80 is not defined.
 */
static void try_raw_cqs(void)
{
	TRY_RAW(create_cq(ep), raw.by_write = true, CORE_REQUEST(raw, create_cq)->cqe = 0);
	TRY_RAW(create_cq(ep), raw.driver_response_size = 0);
	TRY_RAW(create_cq(ep), raw.driver_request_size = 8);
	TRY_RAW(create_cq(ep), raw.driver_request_size = 12);
	TRY_RAW(create_cq(ep), raw.driver_request_size += 8, DRIVER_BYTES(raw)[17] = 1);
	TRY_RAW(create_cq(ep), CORE_REQUEST(raw, create_cq)->cqe = 3);
	TRY_RAW(create_cq(ep), CORE_REQUEST(raw, create_cq)->cqe = 1u << 31);
	TRY_RAW(create_cq(ep), EFA_REQUEST(raw, create_cq)->comp_mask = 1);
	TRY_RAW(create_cq(ep), EFA_REQUEST(raw, create_cq)->reserved_58[4] = 1);
	TRY_RAW(create_cq(ep), EFA_REQUEST(raw, create_cq)->num_sub_cqs = 0);
	TRY_RAW(create_cq(ep), EFA_REQUEST(raw, create_cq)->num_sub_cqs = 3);
	TRY_RAW(create_cq(ep), EFA_REQUEST(raw, create_cq)->cq_entry_size = 0);
	TRY_RAW(create_cq(ep), EFA_REQUEST(raw, create_cq)->cq_entry_size = 16);
	TRY_RAW(create_cq(ep), EFA_REQUEST(raw, create_cq)->cq_entry_size = 64);
	TRY_RAW(create_cq(ep), EFA_REQUEST(raw, create_cq)->cq_entry_size = 16,
		EFA_REQUEST(raw, create_cq)->flags = 2);
	TRY_RAW(create_cq(ep), EFA_REQUEST(raw, create_cq)->flags = 4);
	TRY_RAW(create_cq(ep), EFA_REQUEST(raw, create_cq)->flags = 0x80);
}

/*
 * A valid command has queues of RAW_DEPTH, 16, WRs. The only driver_qp_type is 0, for SRD. The
 * device has the service levels 0 and 8.
 */
static void try_raw_qps(void)
{
	TRY_RAW(create_qp(ep), raw.driver_response_size = 0);
	TRY_RAW(create_qp(ep), raw.driver_request_size = 12);
	TRY_RAW(create_qp(ep), raw.driver_request_size = 16);
	TRY_RAW(create_qp(ep), raw.driver_request_size += 8, DRIVER_BYTES(raw)[25] = 1);
	TRY_RAW(create_qp(ep), CORE_REQUEST(raw, create_qp)->qp_type = IBV_QPT_RC);
	TRY_RAW(create_qp(ep), CORE_REQUEST(raw, create_qp)->qp_type = IBV_QPT_UC);
	TRY_RAW(create_qp(ep), CORE_REQUEST(raw, create_qp)->qp_type = IBV_QPT_RAW_PACKET);
	TRY_RAW(create_qp(ep), CORE_REQUEST(raw, create_qp)->qp_type = 0);
	TRY_RAW(create_qp(ep), CORE_REQUEST(raw, create_qp)->max_send_wr = 17);
	TRY_RAW(create_qp(ep), CORE_REQUEST(raw, create_qp)->max_send_wr = 4097);
	TRY_RAW(create_qp(ep), CORE_REQUEST(raw, create_qp)->max_recv_wr = 32769);
	TRY_RAW(create_qp(ep), CORE_REQUEST(raw, create_qp)->max_send_sge = 3);
	TRY_RAW(create_qp(ep), CORE_REQUEST(raw, create_qp)->max_recv_sge = 4);
	TRY_RAW(create_qp(ep), CORE_REQUEST(raw, create_qp)->max_inline_data = 33);
	TRY_RAW(create_qp(ep), CORE_REQUEST(raw, create_qp)->send_cq_handle = UNUSED_HANDLE);
	TRY_RAW(create_qp(ep), CORE_REQUEST(raw, create_qp)->max_recv_wr = 0,
		EFA_REQUEST(raw, create_qp)->rq_ring_size = 0);
	TRY_RAW(create_qp(ep), EFA_REQUEST(raw, create_qp)->comp_mask = 1);
	TRY_RAW(create_qp(ep), DRIVER_BYTES(raw)[CREATE_QP_RESERVED] = 1);
	TRY_RAW(create_qp(ep), EFA_REQUEST(raw, create_qp)->driver_qp_type = 1);
	TRY_RAW(create_qp(ep), EFA_REQUEST(raw, create_qp)->flags = 2);
	TRY_RAW(create_qp(ep), DRIVER_BYTES(raw)[CREATE_QP_SERVICE_LEVEL] = 8);
	TRY_RAW(create_qp(ep), DRIVER_BYTES(raw)[CREATE_QP_SERVICE_LEVEL] = 3);
	TRY_RAW(create_qp(ep), EFA_REQUEST(raw, create_qp)->sq_ring_size = 0);
	TRY_RAW(create_qp(ep), EFA_REQUEST(raw, create_qp)->sq_ring_size = 1100);
	TRY_RAW(create_qp(ep), EFA_REQUEST(raw, create_qp)->sq_ring_size = 1 << 19);
	TRY_RAW(create_qp(ep), EFA_REQUEST(raw, create_qp)->rq_ring_size = 0);
	TRY_RAW(create_qp(ep), EFA_REQUEST(raw, create_qp)->rq_ring_size = 300);
	TRY_RAW(create_qp(ep), EFA_REQUEST(raw, create_qp)->rq_ring_size = 1 << 20);
}

static void try_registrations(void)
{
	static const uint64_t lengths[] = { 0, 1, 1ull << 31, 1ull << 40, SIZE_MAX };
	/*
	 * At the last of these iovas, an MR of more than a page wraps around the end of the iova
	 * space.
	 */
	static const uint64_t iovas[] = { 0, 1ull << 63, -2ull * PAGE, -1ull * PAGE };
	const int writable = IBV_ACCESS_LOCAL_WRITE;
	uint8_t *read_only = mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	for (unsigned int bit = 0; bit < NUM_ACCESS_BITS; bit++) {
		report(ERRNO(ibv_reg_mr(ep->pd, ep->buffer, PAGE, 1 << bit)),
		       "reg_mr access bit %u", bit);
		report(ERRNO(ibv_reg_mr(ep->pd, ep->buffer, PAGE, writable | 1 << bit)),
		       "reg_mr writable, bit %u", bit);
	}
	report(ERRNO(ibv_reg_mr(ep->pd, ep->buffer, PAGE, IBV_ACCESS_RELAXED_ORDERING)),
	       "reg_mr relaxed");
	for (size_t i = 0; i < COUNT(lengths); i++)
		report(ERRNO(ibv_reg_mr(ep->pd, ep->buffer, lengths[i], writable)),
		       "reg_mr length %#lx", lengths[i]);
	for (size_t i = 0; i < COUNT(iovas); i++)
		report(ERRNO(ibv_reg_mr_iova(ep->pd, ep->buffer, PAGE + 1, iovas[i], writable)),
		       "reg_mr iova %#lx", iovas[i]);
	report(ERRNO(ibv_reg_mr(ep->pd, NULL, PAGE, 0)), "reg_mr NULL");
	report(ERRNO(ibv_reg_mr(ep->pd, read_only, PAGE, 0)), "reg_mr read-only");
	report(ERRNO(ibv_reg_mr(ep->pd, read_only, PAGE, writable)),
	       "reg_mr read-only for writing");
	report(ERRNO(ibv_reg_dmabuf_mr(ep->pd, 0, PAGE, 0, UNUSED_FD, 0)), "reg_dmabuf_mr no file");
	report(ERRNO(ibv_reg_dmabuf_mr(ep->pd, 0, PAGE, 0, STDIN_FILENO, 0)),
	       "reg_dmabuf_mr no dma-buf");
}

/* The states of a datagram QP in their usual order, each with the mask that takes the QP there. */
static const struct step {
	enum ibv_qp_state state;
	int mask;
} usual_steps[] = {
	{ IBV_QPS_RESET, IBV_QP_STATE }, { IBV_QPS_INIT, DATAGRAM_INIT_MASK },
	{ IBV_QPS_RTR, IBV_QP_STATE },	 { IBV_QPS_RTS, DATAGRAM_RTS_MASK },
	{ IBV_QPS_SQD, IBV_QP_STATE },	 { IBV_QPS_ERR, IBV_QP_STATE },
};

static const char *transport_name(const struct ibv_qp *qp)
{
	return qp->qp_type == IBV_QPT_UD ? "ud" : "srd";
}

/*
 * Takes a QP along usual_steps as far as `last_step`, and reports one more transition from there.
 */
static void try_transition(struct ibv_qp *qp, size_t last_step, enum ibv_qp_state new_state,
			   int mask)
{
	struct ibv_qp_attr attr = { .port_num = PORT_NUM, .ah_attr.port_num = PORT_NUM };

	for (size_t i = 0; i <= last_step; i++) {
		attr.qp_state = usual_steps[i].state;
		EQUAL(ibv_modify_qp(qp, &attr, usual_steps[i].mask), 0);
	}
	attr.cur_qp_state = usual_steps[last_step].state;
	attr.qp_state = new_state;
	report(ibv_modify_qp(qp, &attr, mask), "modify_qp %s %d to %d mask %#x", transport_name(qp),
	       usual_steps[last_step].state, new_state, mask);
}

static void try_transitions_after(struct ibv_qp *qp, size_t last_step)
{
	static const int masks[] = { IBV_QP_STATE, DATAGRAM_INIT_MASK, DATAGRAM_RTS_MASK };
	const struct step *next_step = &usual_steps[(last_step + 1) % COUNT(usual_steps)];

	/* Try every state, with each of the usual masks. */
	for (enum ibv_qp_state state = IBV_QPS_RESET; state <= IBV_QPS_ERR; state++)
		for (size_t i = 0; i < COUNT(masks); i++)
			try_transition(qp, last_step, state, masks[i]);

	/* Try the usual next state, with each further attribute. */
	for (int bit = 0; bit < NUM_QP_ATTR_BITS; bit++)
		try_transition(qp, last_step, next_step->state, next_step->mask | 1 << bit);
}

static void try_modify_and_query_qp(struct endpoint *qp_owner)
{
	struct ibv_qp *qp = qp_owner->qp;
	const char *transport = transport_name(qp);
	struct ibv_qp_attr attr;

	for (size_t step = 0; step < COUNT(usual_steps); step++)
		try_transitions_after(qp, step);

	for (int bit = 0; bit < NUM_QP_ATTR_BITS; bit++) {
		struct ibv_qp_init_attr init_attr;

		report(ibv_query_qp(qp, &attr, 1 << bit, &init_attr), "query_qp %s bit %d",
		       transport, bit);
	}

	/* The device has one port and one P_Key, and rnr_retry goes up to 7. */
	EQUAL(set_qp_state(qp, IBV_QPS_RESET), 0);
	attr = (struct ibv_qp_attr){ .qp_state = IBV_QPS_INIT, .port_num = 2 };
	report(ibv_modify_qp(qp, &attr, DATAGRAM_INIT_MASK), "modify_qp %s port 2", transport);
	attr.port_num = PORT_NUM;
	attr.pkey_index = 1;
	report(ibv_modify_qp(qp, &attr, DATAGRAM_INIT_MASK), "modify_qp %s pkey 1", transport);
	qp_owner->options.set_rnr_retry = true;
	qp_owner->attr.rnr_retry = 8;
	report(move_to_rts(qp_owner), "modify_qp %s 8 retries", transport);
}

/* Returns the errno of a call that returns 0 on success and sets errno on failure. */
static int errno_if_failed(int result)
{
	return result == 0 ? 0 : errno;
}

/* Maps a part of the device file for reading, and returns 0 or an errno. */
static int try_mmap(size_t offset, size_t length)
{
	void *start = mmap(NULL, length, PROT_READ, MAP_SHARED, ep->context->cmd_fd, offset);

	return start == MAP_FAILED ? errno : 0;
}

static void try_other_verbs(void)
{
	/* The device's max_cqe is 32768. */
	static const int cq_sizes[] = { 0, 1, 32768, 32769, -1 };
	struct ibv_port_attr port_attr;
	union ibv_gid gid;
	__be16 pkey;

	for (size_t i = 0; i < COUNT(cq_sizes); i++)
		report(ERRNO(ibv_create_cq(ep->context, cq_sizes[i], NULL, NULL, 0)),
		       "create_cq %d", cq_sizes[i]);
	/* The device has two completion vectors, and one port with one GID and one P_Key. */
	report(ERRNO(ibv_create_cq(ep->context, 1, NULL, NULL, 2)), "create_cq vector 2");
	report(ibv_query_port(ep->context, 0, &port_attr), "query_port 0");
	report(ibv_query_port(ep->context, 2, &port_attr), "query_port 2");
	report(errno_if_failed(ibv_query_gid(ep->context, PORT_NUM, 1, &gid)), "query_gid 1");
	report(errno_if_failed(ibv_query_pkey(ep->context, PORT_NUM, 1, &pkey)), "query_pkey 1");
	report(ibv_dealloc_pd(ep->pd), "dealloc_pd in use");
	report(ibv_destroy_cq(ep->cq), "destroy_cq in use");
	report(ibv_resize_cq(ep->cq, 512), "resize_cq");
	report(ibv_attach_mcast(ep->qp, &ep->gid, 0), "attach_mcast");
	report(ERRNO(ibv_alloc_mw(ep->pd, IBV_MW_TYPE_1)), "alloc_mw");
	/* The driver has offered no mapping at 1 GiB, and the one at offset 0 is shorter. */
	report(try_mmap(1 << 30, PAGE), "mmap no offset");
	report(try_mmap(0, 64 * PAGE), "mmap too long");
}

/*
 * These commands would make the driver post, poll or arm a CQ, which it does only for kernel
 * clients, so a process must be refused. Each command starts as alloc_pd only to get its buffers,
 * and is padded so that it is long enough for its new command number.
 */
static void try_raw_data_path_commands(void)
{
	TRY_RAW(alloc_pd(ep), raw.command = IB_USER_VERBS_CMD_POST_SEND,
		raw.driver_request_size = 64);
	TRY_RAW(alloc_pd(ep), raw.command = IB_USER_VERBS_CMD_POST_RECV,
		raw.driver_request_size = 64);
	TRY_RAW(alloc_pd(ep), raw.command = IB_USER_VERBS_CMD_POLL_CQ,
		raw.driver_request_size = 64);
	TRY_RAW(alloc_pd(ep), raw.command = IB_USER_VERBS_CMD_REQ_NOTIFY_CQ,
		raw.driver_request_size = 64);
}

TOOL(parity)
{
	ep = OPEN_ENDPOINT();
	try_raw_contexts_pds_ahs_and_mrs();
	try_raw_cqs();
	try_raw_qps();
	try_registrations();
	try_modify_and_query_qp(OPEN_ENDPOINT());
	try_modify_and_query_qp(OPEN_ENDPOINT(.ud = true));
	try_other_verbs();
	try_raw_data_path_commands();
}

/*
 * Works with any generation of EFA: moves data by the operations that the device advertises, and
 * prints one line on what the device has. comparison.rs has the expected line for each variant of
 * the device.
 */
TOOL(adapt)
{
	struct ibv_context *context = MADE(open_device());
	struct endpoint_options options = { .depth = 16 };
	struct ibv_device_attr device_attr;
	struct efadv_device_attr efa_attr;
	int error;

	EQUAL(ibv_query_device(context, &device_attr), 0);
	EQUAL(efadv_query_device(context, &efa_attr, sizeof(efa_attr)), 0);
	options.no_rdma = !(efa_attr.device_caps & EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE);
	open_pair(options);
	for (int i = 0; i < 100; i++)
		CHECK(transfer_and_verify(requester, responder, i));
	printf("id=%x max_qp=%d caps=%#x", device_attr.vendor_part_id, device_attr.max_qp,
	       efa_attr.device_caps);

	error = ERRNO(ibv_reg_mr(requester->pd, requester->buffer, PAGE, READ_WRITE_ACCESS));
	printf(" remote_write=%s", errno_name(error));

	options.comp_channel = true;
	error = ERRNO(try_open_endpoint(options));
	printf(" events=%s\n", errno_name(error));
}
