// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Sends messages over RC from one guest to another with libferry's direct verbs, and checks every
 * byte.
 *
 *   ferry run --device roce --guests 2 --share build/samples -- ./direct_transfer
 *
 * Rank 0 receives, and sleeps when it has nothing to do. Rank 1 sends, and spins. Ordinary verbs
 * make the objects. The two exchange their addresses over TCP.
 */

#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <infiniband/ferrydv.h>
#include <netdb.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
	MESSAGES = 2000,
	DEPTH = 64,
	SLOT = 8192
};

static const char tcp_port[] = "18601";

struct address {
	union ibv_gid gid;
	uint32_t qpn;
};

struct endpoint {
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	uint8_t slots[DEPTH][SLOT];
};

static void *must(void *object, const char *what)
{
	if (!object)
		err(1, "%s", what);
	return object;
}

/* Verbs return the error number. */
static void check(int error, const char *what)
{
	errno = error;
	if (error)
		err(1, "%s", what);
}

static uint32_t length_of(uint32_t message)
{
	return message * 2654435761u % (SLOT + 1);
}

static uint8_t byte_of(uint32_t message, uint32_t offset)
{
	return message * 31 + offset + (offset >> 8);
}

static void open_endpoint(struct endpoint *ep, struct address *own)
{
	struct ibv_device **devices = must(ibv_get_device_list(NULL), "ibv_get_device_list");
	struct ibv_qp_init_attr init = {
		.qp_type = IBV_QPT_RC,
		.sq_sig_all = 1,
		.cap = { .max_send_wr = DEPTH,
			 .max_recv_wr = DEPTH,
			 .max_send_sge = 1,
			 .max_recv_sge = 1 },
	};
	struct ibv_device_attr limits;
	struct ibv_context *context;
	struct ibv_pd *pd;

	if (!devices[0])
		errx(1, "there is no RDMA device");
	context = must(ibv_open_device(devices[0]), "ibv_open_device");
	ibv_free_device_list(devices);
	/* The calls that post and poll do not check whose objects they are given. */
	check(ferrydv_query_device(context, &limits), "this needs --device roce");
	if (limits.max_qp_wr < DEPTH)
		errx(1, "the device's queues are too short");

	pd = must(ibv_alloc_pd(context), "ibv_alloc_pd");
	ep->mr = must(ibv_reg_mr(pd, ep->slots, sizeof(ep->slots), IBV_ACCESS_LOCAL_WRITE),
		      "ibv_reg_mr");
	ep->channel = must(ibv_create_comp_channel(context), "ibv_create_comp_channel");
	ep->cq = must(ibv_create_cq(context, DEPTH, NULL, ep->channel, 0), "ibv_create_cq");
	init.send_cq = init.recv_cq = ep->cq;
	ep->qp = must(ibv_create_qp(pd, &init), "ibv_create_qp");

	if (ibv_query_gid(context, 1, 0, &own->gid))
		err(1, "ibv_query_gid");
	own->qpn = ep->qp->qp_num;
}

static void connect_endpoint(struct endpoint *ep, const struct address *peer)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT,
		.port_num = 1,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer->qpn,
		.ah_attr = { .is_global = 1,
			     .port_num = 1,
			     .grh = { .dgid = peer->gid, .hop_limit = 1 } },
		.min_rnr_timer = 12,
		.timeout = 18,
		.retry_cnt = 7,
		/* The sender waits for as long as the receiver has no buffer. */
		.rnr_retry = 7,
	};
	int to_init = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
	int to_rtr = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
		     IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	int to_rts = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
		     IBV_QP_MAX_QP_RD_ATOMIC;

	check(ferrydv_modify_qp(ep->qp, &attr, IBV_QP_STATE | to_init), "to INIT");
	attr.qp_state = IBV_QPS_RTR;
	check(ferrydv_modify_qp(ep->qp, &attr, IBV_QP_STATE | to_rtr), "to RTR");
	attr.qp_state = IBV_QPS_RTS;
	check(ferrydv_modify_qp(ep->qp, &attr, IBV_QP_STATE | to_rts), "to RTS");
}

/* Returns a socket that is connected to the other rank. */
static int meet(bool receiver)
{
	struct addrinfo hints = { .ai_family = AF_INET, .ai_socktype = SOCK_STREAM }, *guest0;
	int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1;

	if (getaddrinfo("guest0", tcp_port, &hints, &guest0))
		errx(1, "cannot find guest0");
	if (receiver) {
		setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
		if (bind(fd, guest0->ai_addr, guest0->ai_addrlen) || listen(fd, 1))
			err(1, "cannot listen");
		fd = accept(fd, NULL, NULL);
	} else {
		for (int tries = 0; connect(fd, guest0->ai_addr, guest0->ai_addrlen); tries++) {
			if (tries == 300)
				err(1, "cannot reach guest0");
			usleep(100000);
		}
	}
	freeaddrinfo(guest0);
	return fd;
}

/* Returns once both ranks have come here. */
static void wait_for_peer(int fd)
{
	char token = 0;

	if (write(fd, &token, 1) != 1 || read(fd, &token, 1) != 1)
		errx(1, "the other rank is gone");
}

static struct ibv_wc next_completion(struct endpoint *ep, bool may_sleep)
{
	struct ibv_cq *cq;
	struct ibv_wc wc;
	void *cq_context;

	while (!ferrydv_poll_cq_array(ep->cq, 1, &wc)) {
		if (!may_sleep)
			continue;
		/* A completion that came before the arming makes no event. */
		check(ferrydv_arm_cq(ep->cq, 0), "ferrydv_arm_cq");
		if (ferrydv_poll_cq_array(ep->cq, 1, &wc))
			break;
		if (ibv_get_cq_event(ep->channel, &cq, &cq_context))
			err(1, "ibv_get_cq_event");
		ibv_ack_cq_events(cq, 1);
	}
	if (wc.status != IBV_WC_SUCCESS)
		errx(1, "%s", ibv_wc_status_str(wc.status));
	return wc;
}

static void post_receive(struct endpoint *ep, uint64_t slot)
{
	struct ibv_sge sge = { (uintptr_t)ep->slots[slot], SLOT, ep->mr->lkey };
	struct ibv_recv_wr wr = { .wr_id = slot, .sg_list = &sge, .num_sge = 1 }, *bad;

	check(ferrydv_post_recv(ep->qp, &wr, &bad), "ferrydv_post_recv");
}

static void receive_all(struct endpoint *ep)
{
	size_t bytes = 0;

	for (int slot = 0; slot < DEPTH; slot++)
		post_receive(ep, slot);
	for (uint32_t message = 0; message < MESSAGES; message++) {
		struct ibv_wc wc = next_completion(ep, true);

		if (ntohl(wc.imm_data) != message || wc.byte_len != length_of(message))
			errx(1, "message %u of %u bytes was not expected", ntohl(wc.imm_data),
			     wc.byte_len);
		for (uint32_t offset = 0; offset < wc.byte_len; offset++)
			if (ep->slots[wc.wr_id][offset] != byte_of(message, offset))
				errx(1, "byte %u of message %u is wrong", offset, message);
		bytes += wc.byte_len;
		post_receive(ep, wc.wr_id);
	}
	printf("verified %d messages, %zu bytes\n", MESSAGES, bytes);
}

static void send_all(struct endpoint *ep)
{
	for (uint32_t message = 0; message < MESSAGES; message++) {
		uint8_t *slot = ep->slots[message % DEPTH];
		struct ibv_sge sge = { (uintptr_t)slot, length_of(message), ep->mr->lkey };
		struct ibv_send_wr *bad;
		struct ibv_send_wr wr = {
			.sg_list = &sge,
			.num_sge = 1,
			.opcode = IBV_WR_SEND_WITH_IMM,
			.imm_data = htonl(message),
		};

		/* Sends complete in order, so the next completion frees this slot. */
		if (message >= DEPTH)
			next_completion(ep, false);
		for (uint32_t offset = 0; offset < sge.length; offset++)
			slot[offset] = byte_of(message, offset);
		check(ferrydv_post_send(ep->qp, &wr, &bad), "ferrydv_post_send");
	}
	for (int slot = 0; slot < DEPTH; slot++)
		next_completion(ep, false);
}

int main(void)
{
	const char *rank = getenv("FERRY_RANK"), *guests = getenv("FERRY_GUESTS");
	static struct endpoint ep;
	struct address own = {}, peer;
	enum ibv_qp_state state;
	bool receiver;
	int fd;

	if (!rank || !guests || strcmp(guests, "2"))
		errx(2, "run this with ferry run --device roce --guests 2");
	receiver = !strcmp(rank, "0");
	open_endpoint(&ep, &own);
	fd = meet(receiver);
	if (write(fd, &own, sizeof(own)) != sizeof(own) ||
	    recv(fd, &peer, sizeof(peer), MSG_WAITALL) != sizeof(peer))
		errx(1, "cannot exchange addresses");
	connect_endpoint(&ep, &peer);
	wait_for_peer(fd);

	if (receiver)
		receive_all(&ep);
	else
		send_all(&ep);

	check(ferrydv_get_qp_state(ep.qp, &state), "ferrydv_get_qp_state");
	if (state != IBV_QPS_RTS)
		errx(1, "the QP has gone to state %d", state);
	wait_for_peer(fd);
	return 0;
}
