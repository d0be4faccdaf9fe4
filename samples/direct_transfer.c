// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Sends messages from one guest to another over RC with libferry's direct verbs, and checks every
 * byte.
 *
 *   ferry run --device roce --guests 2 --share build/samples -- ./direct_transfer
 *
 * libferry is the provider for Ferry's emulated RoCE device. Its direct verbs, ferrydv_*(), call it
 * without going through libibverbs; see ferrydv(7). They work on objects that ordinary verbs have
 * created.
 *
 * Ferry runs the program once in each guest, with the guest's number in FERRY_RANK. Rank 0
 * receives, and sleeps on a completion channel while it has nothing to do. Rank 1 sends, and
 * busy-polls. The two first exchange their GIDs and QP numbers over TCP.
 *
 * `ferry run` starts QEMU machines with emulated NICs, called guests. --share shows them the host
 * directory that has the program.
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
	NUM_MESSAGES = 2000,
	/* The size of each queue, and the number of buffers: one for each outstanding WR. */
	QUEUE_DEPTH = 64,
	BUFFER_SIZE = 8192,
	PORT_NUM = 1,
	GID_INDEX = 0,
	/* The sender tries for 30 seconds to reach the receiver's TCP port. */
	CONNECT_RETRIES = 300,
	CONNECT_RETRY_US = 100000,
};

/* Ferry names the guests guest0, guest1 and so on. */
static const char receiver_host[] = "guest0";
/* Any free TCP port will do. */
static const char receiver_tcp_port[] = "18601";

/* What a rank must know of the other in order to connect to it. */
struct qp_address {
	union ibv_gid gid;
	uint32_t qp_num;
};

/* One rank's verbs objects. The MR covers all the buffers. */
struct endpoint {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_mr *mr;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	uint8_t buffers[QUEUE_DEPTH][BUFFER_SIZE];
};

/* Exits if a verb has failed. Most verbs return an error number, and leave errno alone. */
static void exit_on_error(int error, const char *action)
{
	if (error) {
		errno = error;
		err(1, "%s", action);
	}
}

/* Both ranks compute a message's length, from 0 to BUFFER_SIZE, by hashing its number. */
static uint32_t message_length(uint32_t message_num)
{
	/* About 2^32 divided by the golden ratio. */
	const uint32_t hash_multiplier = 2654435761u;

	return message_num * hash_multiplier % (BUFFER_SIZE + 1);
}

/*
 * The test pattern. It differs between messages, and between offsets within one. The factor is
 * arbitrary.
 */
static uint8_t message_byte(uint32_t message_num, uint32_t offset)
{
	return message_num * 31 + offset + (offset >> 8);
}

static struct ibv_context *open_first_device(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context;

	if (!devices)
		err(1, "ibv_get_device_list");
	if (!devices[0])
		errx(1, "there is no RDMA device");
	context = ibv_open_device(devices[0]);
	if (!context)
		err(1, "ibv_open_device");
	ibv_free_device_list(devices);
	return context;
}

/*
 * The direct verbs that post and poll do not check that an object is libferry's, so a program must
 * check the device first. ferrydv_query_device() fails on any other provider's device.
 */
static void require_ferry_device(struct ibv_context *context)
{
	struct ibv_device_attr device_attr;
	int error;

	error = ferrydv_query_device(context, &device_attr);
	exit_on_error(error, "this needs --device roce");
	if (device_attr.max_qp_wr < QUEUE_DEPTH)
		errx(1, "the device's queues are too short");
}

static struct ibv_qp *create_rc_qp(struct ibv_pd *pd, struct ibv_cq *cq)
{
	struct ibv_qp_init_attr init_attr = {
		.qp_type = IBV_QPT_RC,
		.send_cq = cq,
		.recv_cq = cq,
		.cap.max_send_wr = QUEUE_DEPTH,
		.cap.max_recv_wr = QUEUE_DEPTH,
		.cap.max_send_sge = 1,
		.cap.max_recv_sge = 1,
		.sq_sig_all = 1,
	};
	struct ibv_qp *qp = ibv_create_qp(pd, &init_attr);

	if (!qp)
		err(1, "ibv_create_qp");
	return qp;
}

static void open_endpoint(struct endpoint *ep)
{
	ep->context = open_first_device();
	require_ferry_device(ep->context);

	ep->pd = ibv_alloc_pd(ep->context);
	if (!ep->pd)
		err(1, "ibv_alloc_pd");

	ep->mr = ibv_reg_mr(ep->pd, ep->buffers, sizeof(ep->buffers), IBV_ACCESS_LOCAL_WRITE);
	if (!ep->mr)
		err(1, "ibv_reg_mr");

	ep->channel = ibv_create_comp_channel(ep->context);
	if (!ep->channel)
		err(1, "ibv_create_comp_channel");

	ep->cq = ibv_create_cq(ep->context, QUEUE_DEPTH, NULL, ep->channel, 0);
	if (!ep->cq)
		err(1, "ibv_create_cq");

	ep->qp = create_rc_qp(ep->pd, ep->cq);
}

/* Takes the QP from RESET to RTS, connected to the other rank's. */
static void connect_qp(struct ibv_qp *qp, const struct qp_address *remote)
{
	const int init_mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
	const int rtr_mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
			     IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	const int rts_mask = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
			     IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
	struct ibv_qp_attr attr = {
		.port_num = PORT_NUM,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = remote->qp_num,
		.ah_attr.port_num = PORT_NUM,
		.ah_attr.is_global = 1,
		.ah_attr.grh.dgid = remote->gid,
		.ah_attr.grh.sgid_index = GID_INDEX,
		.ah_attr.grh.hop_limit = 1,
		.min_rnr_timer = 12, /* 0.64 ms */
		.timeout = 18, /* 4.096 us * 2^18, about 1 s */
		.retry_cnt = 7,
		.rnr_retry = 7, /* Retry for as long as the receiver has no buffer. */
	};
	int error;

	attr.qp_state = IBV_QPS_INIT;
	error = ferrydv_modify_qp(qp, &attr, init_mask);
	exit_on_error(error, "to INIT");

	attr.qp_state = IBV_QPS_RTR;
	error = ferrydv_modify_qp(qp, &attr, rtr_mask);
	exit_on_error(error, "to RTR");

	attr.qp_state = IBV_QPS_RTS;
	error = ferrydv_modify_qp(qp, &attr, rts_mask);
	exit_on_error(error, "to RTS");
}

/* The receiver's side of the TCP connection: waits for the sender, and returns the socket. */
static int tcp_accept(const struct addrinfo *address)
{
	const int reuse = 1;
	int listener = socket(AF_INET, SOCK_STREAM, 0);

	setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &reuse, sizeof(reuse));
	if (bind(listener, address->ai_addr, address->ai_addrlen))
		err(1, "cannot listen");
	if (listen(listener, 1))
		err(1, "cannot listen");
	return accept(listener, NULL, NULL);
}

/* The sender's side of the TCP connection. The receiver may not be listening yet. */
static int tcp_connect(const struct addrinfo *address)
{
	int sock = socket(AF_INET, SOCK_STREAM, 0);

	for (int retries = 0;; retries++) {
		if (connect(sock, address->ai_addr, address->ai_addrlen) == 0)
			return sock;
		if (retries == CONNECT_RETRIES)
			err(1, "cannot reach %s", receiver_host);
		usleep(CONNECT_RETRY_US);
	}
}

/* Returns a TCP socket that is connected to the other rank. */
static int connect_ranks(bool is_receiver)
{
	const struct addrinfo hints = { .ai_family = AF_INET, .ai_socktype = SOCK_STREAM };
	struct addrinfo *address;
	int sock;

	if (getaddrinfo(receiver_host, receiver_tcp_port, &hints, &address))
		errx(1, "cannot find %s", receiver_host);
	if (is_receiver)
		sock = tcp_accept(address);
	else
		sock = tcp_connect(address);
	freeaddrinfo(address);
	return sock;
}

/* Sends this rank's address to the other rank, and returns the other's. */
static struct qp_address exchange_addresses(struct endpoint *ep, int sock)
{
	struct qp_address local = { .qp_num = ep->qp->qp_num };
	struct qp_address remote;

	if (ibv_query_gid(ep->context, PORT_NUM, GID_INDEX, &local.gid))
		err(1, "ibv_query_gid");
	if (write(sock, &local, sizeof(local)) != sizeof(local))
		errx(1, "cannot exchange addresses");
	if (recv(sock, &remote, sizeof(remote), MSG_WAITALL) != sizeof(remote))
		errx(1, "cannot exchange addresses");
	return remote;
}

/* Returns once both ranks have called it. */
static void barrier(int sock)
{
	char byte = 0;

	if (write(sock, &byte, 1) != 1)
		errx(1, "the other rank is gone");
	if (read(sock, &byte, 1) != 1)
		errx(1, "the other rank is gone");
}

/* Takes one completion if there is any, and exits unless it is a success. */
static bool poll_completion(struct endpoint *ep, struct ibv_wc *wc)
{
	int count = ferrydv_poll_cq_array(ep->cq, 1, wc);

	if (count < 0)
		errx(1, "cannot poll the CQ");
	if (count == 0)
		return false;
	if (wc->status != IBV_WC_SUCCESS)
		errx(1, "%s", ibv_wc_status_str(wc->status));
	return true;
}

static void spin_for_completion(struct endpoint *ep)
{
	struct ibv_wc wc;

	while (!poll_completion(ep, &wc))
		continue;
}

static struct ibv_wc sleep_for_completion(struct endpoint *ep)
{
	const int solicited_only = 0;
	struct ibv_wc wc;

	while (!poll_completion(ep, &wc)) {
		struct ibv_cq *event_cq;
		void *cq_context;
		int error;

		error = ferrydv_arm_cq(ep->cq, solicited_only);
		exit_on_error(error, "ferrydv_arm_cq");

		/* A completion that came before the CQ was armed raises no event, so poll again. */
		if (poll_completion(ep, &wc))
			break;

		if (ibv_get_cq_event(ep->channel, &event_cq, &cq_context))
			err(1, "ibv_get_cq_event");
		ibv_ack_cq_events(event_cq, 1);
	}
	return wc;
}

/* Posts a buffer to the receive queue. The buffer's index is the wr_id. */
static void post_recv(struct endpoint *ep, uint64_t buffer_index)
{
	struct ibv_sge sge = {
		.addr = (uintptr_t)ep->buffers[buffer_index],
		.length = BUFFER_SIZE,
		.lkey = ep->mr->lkey,
	};
	struct ibv_recv_wr wr = { .wr_id = buffer_index, .sg_list = &sge, .num_sge = 1 };
	struct ibv_recv_wr *bad_wr;
	int error;

	error = ferrydv_post_recv(ep->qp, &wr, &bad_wr);
	exit_on_error(error, "ferrydv_post_recv");
}

static void verify_message(const uint8_t *buffer, uint32_t length, uint32_t message_num)
{
	for (uint32_t offset = 0; offset < length; offset++)
		if (buffer[offset] != message_byte(message_num, offset))
			errx(1, "byte %u of message %u is wrong", offset, message_num);
}

/* Checks that the messages arrive in order. Each carries its number as immediate data. */
static void receive_messages(struct endpoint *ep)
{
	size_t total_bytes = 0;

	for (int buffer_index = 0; buffer_index < QUEUE_DEPTH; buffer_index++)
		post_recv(ep, buffer_index);

	for (uint32_t message_num = 0; message_num < NUM_MESSAGES; message_num++) {
		struct ibv_wc wc = sleep_for_completion(ep);
		uint64_t buffer_index = wc.wr_id;

		if (ntohl(wc.imm_data) != message_num || wc.byte_len != message_length(message_num))
			errx(1, "message %u of %u bytes was not expected", ntohl(wc.imm_data),
			     wc.byte_len);
		verify_message(ep->buffers[buffer_index], wc.byte_len, message_num);
		total_bytes += wc.byte_len;

		post_recv(ep, buffer_index);
	}
	printf("verified %d messages, %zu bytes\n", NUM_MESSAGES, total_bytes);
}

/* Writes a message into a free buffer, and posts its send. */
static void post_send(struct endpoint *ep, uint8_t *buffer, uint32_t message_num)
{
	struct ibv_sge sge = {
		.addr = (uintptr_t)buffer,
		.length = message_length(message_num),
		.lkey = ep->mr->lkey,
	};
	struct ibv_send_wr wr = {
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = IBV_WR_SEND_WITH_IMM,
		.imm_data = htonl(message_num),
	};
	struct ibv_send_wr *bad_wr;
	int error;

	for (uint32_t offset = 0; offset < sge.length; offset++)
		buffer[offset] = message_byte(message_num, offset);

	error = ferrydv_post_send(ep->qp, &wr, &bad_wr);
	exit_on_error(error, "ferrydv_post_send");
}

static void send_messages(struct endpoint *ep)
{
	for (uint32_t message_num = 0; message_num < NUM_MESSAGES; message_num++) {
		/* RC completes sends in order, so the next completion frees the oldest buffer. */
		if (message_num >= QUEUE_DEPTH)
			spin_for_completion(ep);
		post_send(ep, ep->buffers[message_num % QUEUE_DEPTH], message_num);
	}

	/* The last sends are still outstanding. */
	for (int i = 0; i < QUEUE_DEPTH; i++)
		spin_for_completion(ep);
}

static void require_qp_in_rts(struct ibv_qp *qp)
{
	enum ibv_qp_state state;
	int error;

	error = ferrydv_get_qp_state(qp, &state);
	exit_on_error(error, "ferrydv_get_qp_state");
	if (state != IBV_QPS_RTS)
		errx(1, "the QP has gone to state %d", state);
}

int main(void)
{
	const char *rank = getenv("FERRY_RANK");
	const char *num_guests = getenv("FERRY_GUESTS");
	static struct endpoint ep;
	struct qp_address remote;
	bool is_receiver;
	int sock;

	if (!rank || !num_guests || strcmp(num_guests, "2") != 0)
		errx(2, "run this with ferry run --device roce --guests 2");
	is_receiver = strcmp(rank, "0") == 0;

	open_endpoint(&ep);
	sock = connect_ranks(is_receiver);
	remote = exchange_addresses(&ep, sock);
	connect_qp(ep.qp, &remote);
	/* The sender must not start before the receiver's QP is ready. */
	barrier(sock);

	if (is_receiver)
		receive_messages(&ep);
	else
		send_messages(&ep);
	require_qp_in_rts(ep.qp);

	/* Exiting destroys the QP, which the other rank may still need for its last ACKs. */
	barrier(sock);
	return 0;
}
