// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Sends messages over SRD from one guest to another, and checks every byte.
 *
 *   ferry run --guests 2 --share build/samples -- ./srd_transfer
 *
 * Rank 0 receives and rank 1 sends. SRD is reliable but unordered, so each message carries its
 * number as immediate data. The two exchange their addresses over TCP.
 */

#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <infiniband/efadv.h>
#include <infiniband/verbs.h>
#include <netdb.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
	MESSAGES = 2000,
	DEPTH = 64,
	SLOT = 8192,
	QKEY = 0x5eed
};

static const char tcp_port[] = "18600";

struct address {
	union ibv_gid gid;
	uint32_t qpn;
};

struct endpoint {
	struct ibv_pd *pd;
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
		.qp_type = IBV_QPT_DRIVER,
		.sq_sig_all = 1,
		.cap = { .max_send_wr = DEPTH,
			 .max_recv_wr = DEPTH,
			 .max_send_sge = 1,
			 .max_recv_sge = 1 },
	};
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY };
	struct ibv_context *context;

	if (!devices[0])
		errx(1, "there is no RDMA device");
	context = must(ibv_open_device(devices[0]), "ibv_open_device");
	ibv_free_device_list(devices);

	ep->pd = must(ibv_alloc_pd(context), "ibv_alloc_pd");
	ep->mr = must(ibv_reg_mr(ep->pd, ep->slots, sizeof(ep->slots), IBV_ACCESS_LOCAL_WRITE),
		      "ibv_reg_mr");
	ep->cq = must(ibv_create_cq(context, DEPTH, NULL, NULL, 0), "ibv_create_cq");
	init.send_cq = init.recv_cq = ep->cq;
	ep->qp = must(efadv_create_driver_qp(ep->pd, &init, EFADV_QP_DRIVER_TYPE_SRD),
		      "efadv_create_driver_qp");

	check(ibv_modify_qp(ep->qp, &attr,
			    IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY),
	      "to INIT");
	attr.qp_state = IBV_QPS_RTR;
	check(ibv_modify_qp(ep->qp, &attr, IBV_QP_STATE), "to RTR");
	attr.qp_state = IBV_QPS_RTS;
	check(ibv_modify_qp(ep->qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN), "to RTS");

	if (ibv_query_gid(context, 1, 0, &own->gid))
		err(1, "ibv_query_gid");
	own->qpn = ep->qp->qp_num;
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

static struct ibv_wc next_completion(struct endpoint *ep)
{
	struct ibv_wc wc;
	int count;

	while (!(count = ibv_poll_cq(ep->cq, 1, &wc)))
		;
	if (count < 0)
		errx(1, "ibv_poll_cq failed");
	if (wc.status != IBV_WC_SUCCESS)
		errx(1, "%s, vendor_err %u", ibv_wc_status_str(wc.status), wc.vendor_err);
	return wc;
}

static void post_receive(struct endpoint *ep, uint64_t slot)
{
	struct ibv_sge sge = { (uintptr_t)ep->slots[slot], SLOT, ep->mr->lkey };
	struct ibv_recv_wr wr = { .wr_id = slot, .sg_list = &sge, .num_sge = 1 }, *bad;

	check(ibv_post_recv(ep->qp, &wr, &bad), "ibv_post_recv");
}

static void receive_all(struct endpoint *ep)
{
	static bool seen[MESSAGES];
	uint32_t highest = 0, late = 0;
	size_t bytes = 0;

	for (int slot = 0; slot < DEPTH; slot++)
		post_receive(ep, slot);
	for (int count = 0; count < MESSAGES; count++) {
		struct ibv_wc wc = next_completion(ep);
		uint32_t message = ntohl(wc.imm_data);

		if (message >= MESSAGES || seen[message] || wc.byte_len != length_of(message))
			errx(1, "message %u of %u bytes was not expected", message, wc.byte_len);
		for (uint32_t offset = 0; offset < wc.byte_len; offset++)
			if (ep->slots[wc.wr_id][offset] != byte_of(message, offset))
				errx(1, "byte %u of message %u is wrong", offset, message);
		seen[message] = true;
		bytes += wc.byte_len;
		late += message < highest;
		highest = message > highest ? message : highest;
		post_receive(ep, wc.wr_id);
	}
	printf("verified %d messages, %zu bytes; %u were overtaken\n", MESSAGES, bytes, late);
}

static void send_all(struct endpoint *ep, const struct address *peer)
{
	struct ibv_ah_attr route = { .is_global = 1, .port_num = 1, .grh.dgid = peer->gid };
	struct ibv_ah *ah = must(ibv_create_ah(ep->pd, &route), "ibv_create_ah");

	for (uint32_t message = 0; message < MESSAGES; message++) {
		/* Sends complete in any order, so only a completion says which slot is free. */
		uint64_t slot = message < DEPTH ? message : next_completion(ep).wr_id;
		struct ibv_sge sge = { (uintptr_t)ep->slots[slot], length_of(message),
				       ep->mr->lkey };
		struct ibv_send_wr *bad;
		struct ibv_send_wr wr = {
			.wr_id = slot,
			.sg_list = &sge,
			.num_sge = 1,
			.opcode = IBV_WR_SEND_WITH_IMM,
			.imm_data = htonl(message),
			.wr.ud = { .ah = ah, .remote_qpn = peer->qpn, .remote_qkey = QKEY },
		};

		for (uint32_t offset = 0; offset < sge.length; offset++)
			ep->slots[slot][offset] = byte_of(message, offset);
		check(ibv_post_send(ep->qp, &wr, &bad), "ibv_post_send");
	}
	for (int slot = 0; slot < DEPTH; slot++)
		next_completion(ep);
}

int main(void)
{
	const char *rank = getenv("FERRY_RANK"), *guests = getenv("FERRY_GUESTS");
	static struct endpoint ep;
	struct address own = {}, peer;
	bool receiver;
	int fd;

	if (!rank || !guests || strcmp(guests, "2"))
		errx(2, "run this with ferry run --guests 2");
	receiver = !strcmp(rank, "0");
	open_endpoint(&ep, &own);
	fd = meet(receiver);
	if (write(fd, &own, sizeof(own)) != sizeof(own) ||
	    recv(fd, &peer, sizeof(peer), MSG_WAITALL) != sizeof(peer))
		errx(1, "cannot exchange addresses");

	if (receiver)
		receive_all(&ep);
	else
		send_all(&ep, &peer);
	return 0;
}
