// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * A tool that sends RoCE packets with every opcode, and prints the packets that it expects to have
 * caused. tools/tests/src/capture.rs has tshark decode the capture of `ferry run --pcap`, and
 * checks that each printed packet is in it. It does not compare the order, and the capture may have
 * packets that are not printed.
 *
 * Each line of the output describes one packet, as FIELD=VALUE pairs with Wireshark's field names.
 * Only the printed fields are compared.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. A TOOL() is a program that runs in a guest as
 * `verbs NAME`. post_recv() takes an offset in the buffer, which is also the wr_id, and a length.
 */

#include "endpoint.h"

#include <inttypes.h>
#include <stdarg.h>

/* The top three bits of the opcode in the base transport header (BTH). */
enum transport {
	TRANSPORT_RC = 0x00,
	TRANSPORT_UC = 0x20,
	TRANSPORT_UD = 0x60,
	TRANSPORT_XRC = 0xa0,
};

/* The low five bits of the BTH's opcode. */
enum operation {
	SEND_FIRST = 0x00,
	SEND_MIDDLE = 0x01,
	SEND_LAST = 0x02,
	SEND_LAST_WITH_IMMEDIATE = 0x03,
	SEND_ONLY = 0x04,
	SEND_ONLY_WITH_IMMEDIATE = 0x05,
	WRITE_FIRST = 0x06,
	WRITE_MIDDLE = 0x07,
	WRITE_LAST = 0x08,
	WRITE_LAST_WITH_IMMEDIATE = 0x09,
	WRITE_ONLY = 0x0a,
	WRITE_ONLY_WITH_IMMEDIATE = 0x0b,
	READ_REQUEST = 0x0c,
	READ_RESPONSE_FIRST = 0x0d,
	READ_RESPONSE_MIDDLE = 0x0e,
	READ_RESPONSE_LAST = 0x0f,
	READ_RESPONSE_ONLY = 0x10,
	ACKNOWLEDGE = 0x11,
	ATOMIC_ACKNOWLEDGE = 0x12,
	COMPARE_SWAP = 0x13,
	FETCH_ADD = 0x14,
	SEND_LAST_WITH_INVALIDATE = 0x16,
	SEND_ONLY_WITH_INVALIDATE = 0x17,
	FLUSH = 0x1c,
	ATOMIC_WRITE = 0x1d,
};

enum {
	PATH_MTU = 1024,
	/* The lengths of a message of one packet, and of a message of three packets. */
	ONE_PACKET = 64,
	THREE_PACKETS = 2 * PATH_MTU + 8,
	IMM_DATA = 0x11223344,
	/* The AETH syndrome of an ACK that carries no credit count. */
	SYNDROME_ACK = 31,
	/* The port's first GID is an IPv6 address, and its second GID an IPv4 address. */
	NUM_GIDS = 2,
};

/*
 * The operations of a message's packets: first, middle and last if there are three, or else only.
 */
struct message_operations {
	enum operation first;
	enum operation middle;
	enum operation last;
	enum operation only;
};

static const struct message_operations operations_by_wr_opcode[] = {
	[IBV_WR_SEND] = { SEND_FIRST, SEND_MIDDLE, SEND_LAST, SEND_ONLY },
	[IBV_WR_SEND_WITH_IMM] = { SEND_FIRST, SEND_MIDDLE, SEND_LAST_WITH_IMMEDIATE,
				   SEND_ONLY_WITH_IMMEDIATE },
	[IBV_WR_SEND_WITH_INV] = { SEND_FIRST, SEND_MIDDLE, SEND_LAST_WITH_INVALIDATE,
				   SEND_ONLY_WITH_INVALIDATE },
	[IBV_WR_RDMA_WRITE] = { WRITE_FIRST, WRITE_MIDDLE, WRITE_LAST, WRITE_ONLY },
	[IBV_WR_RDMA_WRITE_WITH_IMM] = { WRITE_FIRST, WRITE_MIDDLE, WRITE_LAST_WITH_IMMEDIATE,
					 WRITE_ONLY_WITH_IMMEDIATE },
};

/* The transport that is being tested. */
static enum transport transport;
/* The PSN of the requester's next packet. */
static uint32_t next_psn;

static bool transport_is_reliable(void)
{
	return transport == TRANSPORT_RC || transport == TRANSPORT_XRC;
}

static uint32_t take_psn(void)
{
	return next_psn++;
}

/* Starts the line of a packet, with the fields of its BTH. */
static void print_bth(enum operation operation, uint32_t dest_qp_num, uint32_t psn)
{
	printf("\nbth.opcode=%d bth.destqp=%u bth.psn=%u", (int)transport | (int)operation,
	       dest_qp_num, psn & PSN_MASK);
}

/* Adds fields of further headers to the packet's line. Of XRC, Wireshark decodes only the BTH. */
__attribute__((format(printf, 1, 2))) static void print_fields(const char *format, ...)
{
	va_list arguments;

	if (transport == TRANSPORT_XRC)
		return;
	va_start(arguments, format);
	vprintf(format, arguments);
	va_end(arguments);
}

static void print_remote_address(const struct wr_params *wr)
{
	print_fields(" reth.va=%" PRIu64 " reth.r_key=%u", wr->remote_addr, wr->rkey);
}

static void print_reth(const struct wr_params *wr, uint32_t dma_length)
{
	print_remote_address(wr);
	print_fields(" reth.dmalen=%u", dma_length);
}

/* Prints the request packets of a send or an RDMA write. */
static void print_message(const struct wr_params *wr)
{
	const struct message_operations *operations = &operations_by_wr_opcode[wr->opcode];
	bool has_three_packets = wr->length == THREE_PACKETS;

	print_bth(has_three_packets ? operations->first : operations->only, requester->dest_qp_num,
		  take_psn());
	if (transport == TRANSPORT_UD)
		print_fields(" deth.q_key=%u deth.srcqp=%u", QKEY, requester->qp->qp_num);
	if (operations->first == WRITE_FIRST)
		print_reth(wr, wr->length);
	if (has_three_packets) {
		print_bth(operations->middle, requester->dest_qp_num, take_psn());
		print_bth(operations->last, requester->dest_qp_num, take_psn());
	}

	/* The immediate data and the IETH are in a message's last packet. */
	if (wr->imm_data)
		print_fields(" immdt=%u", wr->imm_data);
	if (wr->invalidate_rkey)
		print_fields(" ieth=%u", wr->invalidate_rkey);
}

/*
 * Runs a send or an RDMA write, and prints its request packets and, on RC and XRC, the ACK of the
 * last one. A refused send gets a NAK instead, which matches the same line, since on XRC only the
 * BTH is printed.
 */
static void run_message(struct wr_params wr)
{
	/*
	 * The responder must refuse a send with invalidate on XRC, because a process cannot create
	 * an rkey that an XRC receive QP could invalidate.
	 */
	bool is_refused = transport == TRANSPORT_XRC && wr.opcode == IBV_WR_SEND_WITH_INV;

	post_recv(responder, PAGE, PAGE);
	EQUAL(post_wr(requester, wr), 0);
	EXPECT_WC(requester, is_refused ? IBV_WC_REM_ACCESS_ERR : IBV_WC_SUCCESS);
	if (wr.opcode != IBV_WR_RDMA_WRITE)
		EXPECT_WC(responder, is_refused ? IBV_WC_MW_BIND_ERR : IBV_WC_SUCCESS);

	print_message(&wr);
	if (transport_is_reliable()) {
		print_bth(ACKNOWLEDGE, requester->qp->qp_num, next_psn - 1);
		print_fields(" aeth.syndrome=%d", SYNDROME_ACK);
	}

	/* The refusal has stopped the QPs. They are connected again, and continue their PSNs. */
	if (is_refused) {
		requester->attr.sq_psn = next_psn & PSN_MASK;
		responder->attr.rq_psn = next_psn & PSN_MASK;
		connect_endpoints(requester, responder);
	}
}

static void run_sends_and_writes(uint32_t length)
{
	run_message(WR(IBV_WR_SEND, .length = length));
	if (transport != TRANSPORT_UD)
		run_message(WR(IBV_WR_RDMA_WRITE, .length = length, REMOTE_BUFFER(responder)));

	run_message(WR(IBV_WR_SEND_WITH_IMM, .length = length, .imm_data = IMM_DATA));
	if (transport != TRANSPORT_UD)
		run_message(WR(IBV_WR_RDMA_WRITE_WITH_IMM, .length = length, .imm_data = IMM_DATA,
			       REMOTE_BUFFER(responder)));
}

/* Binds an MW at the responder, so that a send has an rkey to invalidate. */
static void run_send_with_invalidate(uint32_t length)
{
	struct ibv_mr *mr =
		MADE(ibv_reg_mr(responder->pd, responder->buffer, PAGE, IBV_ACCESS_MW_BIND));
	struct ibv_mw *mw = MADE(ibv_alloc_mw(responder->pd, IBV_MW_TYPE_2));
	uint32_t rkey = ibv_inc_rkey(mw->rkey);
	struct ibv_mw_bind_info bind_info = {
		.mr = mr,
		.addr = (uintptr_t)responder->buffer,
		.length = PAGE,
		.mw_access_flags = IBV_ACCESS_REMOTE_READ,
	};

	EXPECT_WR_SUCCESS(responder, IBV_WR_BIND_MW, .mw = mw, .rkey = rkey,
			  .bind_info = bind_info);
	run_message(WR(IBV_WR_SEND_WITH_INV, .length = length, .invalidate_rkey = rkey));
	EQUAL(ibv_dealloc_mw(mw), 0);
	EQUAL(ibv_dereg_mr(mr), 0);
}

/* Posts a WR on the requester, and checks that it succeeds. */
static void run_wr_to_success(struct wr_params wr)
{
	EQUAL(post_wr(requester, wr), 0);
	EXPECT_WC(requester, IBV_WC_SUCCESS);
}

static void run_read(uint32_t length)
{
	struct wr_params wr = WR(IBV_WR_RDMA_READ, .length = length, REMOTE_BUFFER(responder));

	run_wr_to_success(wr);
	/* The request has the PSN of its first response, and each response uses up one PSN. */
	print_bth(READ_REQUEST, requester->dest_qp_num, next_psn);
	print_reth(&wr, length);
	if (length == THREE_PACKETS) {
		print_bth(READ_RESPONSE_FIRST, requester->qp->qp_num, take_psn());
		print_bth(READ_RESPONSE_MIDDLE, requester->qp->qp_num, take_psn());
		print_bth(READ_RESPONSE_LAST, requester->qp->qp_num, take_psn());
	} else {
		print_bth(READ_RESPONSE_ONLY, requester->qp->qp_num, take_psn());
	}
}

static void run_atomic(enum ibv_wr_opcode opcode, enum operation operation)
{
	/* The three values are arbitrary, but differ so that swapped fields would show. */
	const uint64_t original_value = 0x1112131415161718;
	struct wr_params wr = WR(opcode, .length = 8, .operand = 0x0102030405060708, .compare = 77,
				 REMOTE_BUFFER(responder));

	*(uint64_t *)responder->buffer = original_value;
	run_wr_to_success(wr);

	print_bth(operation, requester->dest_qp_num, next_psn);
	print_remote_address(&wr);
	print_fields(" atomiceth.swapdt=%" PRIu64, wr.operand);
	if (operation == COMPARE_SWAP)
		print_fields(" atomiceth.cmpdt=%" PRIu64, wr.compare);

	print_bth(ATOMIC_ACKNOWLEDGE, requester->qp->qp_num, take_psn());
	print_fields(" atomicacketh.origremdt=%" PRIu64, original_value);
}

/*
 * Prints only the request. The response, a READ_RESPONSE_ONLY without data, is not printed and so
 * not looked for. tools/device/tests/model/roce/wire_format.rs checks its bytes.
 */
static void run_flush(void)
{
	/* The length is arbitrary. */
	struct wr_params wr = WR(IBV_WR_FLUSH, .length = 24, REMOTE_BUFFER(responder));

	run_wr_to_success(wr);
	print_bth(FLUSH, requester->dest_qp_num, take_psn());
	print_reth(&wr, wr.length);
	/* "sel" is the selectivity level, and "plt" the placement type. */
	print_fields(" feth.sel=%d feth.plt=%d", IBV_FLUSH_RANGE, IBV_FLUSH_GLOBAL);
}

/* Like run_flush(), this prints only the request, and not its empty READ_RESPONSE_ONLY. */
static void run_atomic_write(void)
{
	struct wr_params wr = WR(IBV_WR_ATOMIC_WRITE, .operand = 1, REMOTE_BUFFER(responder));

	run_wr_to_success(wr);
	print_bth(ATOMIC_WRITE, requester->dest_qp_num, take_psn());
	print_reth(&wr, sizeof(wr.operand));
}

static void run_each_operation(void)
{
	run_sends_and_writes(ONE_PACKET);
	if (transport != TRANSPORT_UD)
		run_sends_and_writes(THREE_PACKETS);
	if (!transport_is_reliable())
		return;
	run_read(ONE_PACKET);
	run_read(THREE_PACKETS);
	run_atomic(IBV_WR_ATOMIC_CMP_AND_SWP, COMPARE_SWAP);
	run_atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, FETCH_ADD);
	run_flush();
	run_atomic_write();
	run_send_with_invalidate(ONE_PACKET);
	run_send_with_invalidate(THREE_PACKETS);
}

/* Connects the endpoint again, with one of the port's GIDs as both source and destination. */
static void use_gid(struct endpoint *ep, int gid_index, uint32_t first_psn)
{
	struct ibv_ah_attr *ah_attr = &ep->attr.ah_attr;

	ah_attr->grh.sgid_index = gid_index;
	EQUAL(ibv_query_gid(ep->context, PORT_NUM, gid_index, &ah_attr->grh.dgid), 0);
	EQUAL(ibv_destroy_ah(ep->ah), 0);
	ep->ah = MADE(ibv_create_ah(ep->pd, ah_attr));
	ep->attr.sq_psn = first_psn;
	ep->attr.rq_psn = first_psn;
	EQUAL(reset_and_move_to_rts(ep), 0);
}

TOOL(every_opcode)
{
	static const struct {
		enum transport transport;
		struct endpoint_options options;
	} transports[] = {
		{ TRANSPORT_RC, {} },
		{ TRANSPORT_UC, { .uc = true } },
		{ TRANSPORT_UD, { .ud = true } },
		{ TRANSPORT_XRC, { .xrc = true } },
	};

	for (size_t i = 0; i < COUNT(transports); i++) {
		transport = transports[i].transport;
		for (int gid_index = 0; gid_index < NUM_GIDS; gid_index++) {
			/*
			 * Each GID gets its own range of 1000 PSNs, so that a packet of one GID
			 * cannot match a line that was printed for the other. The first range
			 * starts just below the maximum, and so wraps.
			 */
			next_psn = PSN_MASK - 1 - 1000 * gid_index;
			open_pair(transports[i].options);
			use_gid(requester, gid_index, next_psn);
			use_gid(responder, gid_index, next_psn);
			run_each_operation();
			close_pair();
		}
	}
}
