// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Sends messages from one guest to another over SRD, and checks every byte.
 *
 *   ferry run --guests 2 --share build/samples -- ./srd_transfer
 *
 * SRD (Scalable Reliable Datagram) is the transport of AWS EFA. It is reliable but keeps no order,
 * so each message carries its number as immediate data.
 *
 * Ferry runs the program once in each guest, with the guest's number in FERRY_RANK. Rank 0 receives
 * and rank 1 sends. The two first exchange their GIDs and QP numbers over TCP.
 *
 * `ferry run` starts QEMU machines with emulated NICs, called guests. --share shows them the host
 * directory that has the program.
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
	NUM_MESSAGES = 2000,
	/* The size of each queue, and the number of buffers: one for each outstanding WR. */
	QUEUE_DEPTH = 64,
	BUFFER_SIZE = 8192,
	PORT_NUM = 1,
	GID_INDEX = 0,
	/* Any qkey will do, if both ranks use the same. */
	QKEY = 0x5eed,
	/* The sender tries for 30 seconds to reach the receiver's TCP port. */
	CONNECT_RETRIES = 300,
	CONNECT_RETRY_US = 100000,
};

/* Ferry names the guests guest0, guest1 and so on. */
static const char receiver_host[] = "guest0";
/* Any free TCP port will do. */
static const char receiver_tcp_port[] = "18600";

/* What a rank must know of the other in order to send to it. */
struct qp_address {
	union ibv_gid gid;
	uint32_t qp_num;
};

/* One rank's verbs objects. The MR covers all the buffers. */
struct endpoint {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_mr *mr;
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

static struct ibv_qp *create_srd_qp(struct ibv_pd *pd, struct ibv_cq *cq)
{
	struct ibv_qp_init_attr init_attr = {
		.qp_type = IBV_QPT_DRIVER,
		.send_cq = cq,
		.recv_cq = cq,
		.cap.max_send_wr = QUEUE_DEPTH,
		.cap.max_recv_wr = QUEUE_DEPTH,
		.cap.max_send_sge = 1,
		.cap.max_recv_sge = 1,
		.sq_sig_all = 1,
	};
	struct ibv_qp *qp = efadv_create_driver_qp(pd, &init_attr, EFADV_QP_DRIVER_TYPE_SRD);

	if (!qp)
		err(1, "efadv_create_driver_qp");
	return qp;
}

/* An SRD QP goes through its states as a UD QP does: it needs to know nothing of its peers. */
static void move_qp_to_rts(struct ibv_qp *qp)
{
	const int init_mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
	struct ibv_qp_attr attr = { .port_num = PORT_NUM, .qkey = QKEY };
	int error;

	attr.qp_state = IBV_QPS_INIT;
	error = ibv_modify_qp(qp, &attr, init_mask);
	exit_on_error(error, "to INIT");

	attr.qp_state = IBV_QPS_RTR;
	error = ibv_modify_qp(qp, &attr, IBV_QP_STATE);
	exit_on_error(error, "to RTR");

	attr.qp_state = IBV_QPS_RTS;
	error = ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN);
	exit_on_error(error, "to RTS");
}

static void open_endpoint(struct endpoint *ep)
{
	ep->context = open_first_device();

	ep->pd = ibv_alloc_pd(ep->context);
	if (!ep->pd)
		err(1, "ibv_alloc_pd");

	ep->mr = ibv_reg_mr(ep->pd, ep->buffers, sizeof(ep->buffers), IBV_ACCESS_LOCAL_WRITE);
	if (!ep->mr)
		err(1, "ibv_reg_mr");

	ep->cq = ibv_create_cq(ep->context, QUEUE_DEPTH, NULL, NULL, 0);
	if (!ep->cq)
		err(1, "ibv_create_cq");

	ep->qp = create_srd_qp(ep->pd, ep->cq);
	move_qp_to_rts(ep->qp);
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

/* Polls until there is a completion, and exits unless it is a success. */
static struct ibv_wc wait_for_completion(struct endpoint *ep)
{
	struct ibv_wc wc;
	int num_polled;

	do {
		num_polled = ibv_poll_cq(ep->cq, 1, &wc);
	} while (num_polled == 0);

	if (num_polled < 0)
		errx(1, "ibv_poll_cq failed");
	if (wc.status != IBV_WC_SUCCESS)
		errx(1, "%s, vendor_err %u", ibv_wc_status_str(wc.status), wc.vendor_err);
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

	error = ibv_post_recv(ep->qp, &wr, &bad_wr);
	exit_on_error(error, "ibv_post_recv");
}

static void verify_message(const uint8_t *buffer, uint32_t length, uint32_t message_num)
{
	for (uint32_t offset = 0; offset < length; offset++)
		if (buffer[offset] != message_byte(message_num, offset))
			errx(1, "byte %u of message %u is wrong", offset, message_num);
}

/* Checks that each message arrives exactly once, and counts those that a later one overtook. */
static void receive_messages(struct endpoint *ep)
{
	bool received[NUM_MESSAGES] = {};
	uint32_t highest_message_num = 0;
	uint32_t num_overtaken = 0;
	size_t total_bytes = 0;

	for (int buffer_index = 0; buffer_index < QUEUE_DEPTH; buffer_index++)
		post_recv(ep, buffer_index);

	for (int i = 0; i < NUM_MESSAGES; i++) {
		struct ibv_wc wc = wait_for_completion(ep);
		uint32_t message_num = ntohl(wc.imm_data);
		uint64_t buffer_index = wc.wr_id;

		if (message_num >= NUM_MESSAGES || received[message_num] ||
		    wc.byte_len != message_length(message_num))
			errx(1, "message %u of %u bytes was not expected", message_num,
			     wc.byte_len);
		verify_message(ep->buffers[buffer_index], wc.byte_len, message_num);

		received[message_num] = true;
		total_bytes += wc.byte_len;
		if (message_num < highest_message_num)
			num_overtaken++;
		else
			highest_message_num = message_num;

		post_recv(ep, buffer_index);
	}
	printf("verified %d messages, %zu bytes; %u were overtaken\n", NUM_MESSAGES, total_bytes,
	       num_overtaken);
}

/* Writes a message into a free buffer, and posts its send. The buffer's index is the wr_id. */
static void post_send(struct endpoint *ep, struct ibv_ah *ah, uint32_t remote_qpn,
		      uint64_t buffer_index, uint32_t message_num)
{
	uint8_t *buffer = ep->buffers[buffer_index];
	struct ibv_sge sge = {
		.addr = (uintptr_t)buffer,
		.length = message_length(message_num),
		.lkey = ep->mr->lkey,
	};
	struct ibv_send_wr wr = {
		.wr_id = buffer_index,
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = IBV_WR_SEND_WITH_IMM,
		.imm_data = htonl(message_num),
		.wr.ud = { .ah = ah, .remote_qpn = remote_qpn, .remote_qkey = QKEY },
	};
	struct ibv_send_wr *bad_wr;
	int error;

	for (uint32_t offset = 0; offset < sge.length; offset++)
		buffer[offset] = message_byte(message_num, offset);

	error = ibv_post_send(ep->qp, &wr, &bad_wr);
	exit_on_error(error, "ibv_post_send");
}

static void send_messages(struct endpoint *ep, const struct qp_address *remote)
{
	struct ibv_ah_attr ah_attr = {
		.is_global = 1,
		.grh.dgid = remote->gid,
		.port_num = PORT_NUM,
	};
	struct ibv_ah *ah = ibv_create_ah(ep->pd, &ah_attr);

	if (!ah)
		err(1, "ibv_create_ah");

	for (uint32_t message_num = 0; message_num < NUM_MESSAGES; message_num++) {
		uint64_t buffer_index = message_num;

		/* Sends complete in any order, so only a completion tells which buffer is free. */
		if (message_num >= QUEUE_DEPTH) {
			struct ibv_wc wc = wait_for_completion(ep);

			buffer_index = wc.wr_id;
		}
		post_send(ep, ah, remote->qp_num, buffer_index, message_num);
	}

	/* The last sends are still outstanding. */
	for (int i = 0; i < QUEUE_DEPTH; i++)
		wait_for_completion(ep);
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
		errx(2, "run this with ferry run --guests 2");
	is_receiver = strcmp(rank, "0") == 0;

	open_endpoint(&ep);
	sock = connect_ranks(is_receiver);
	remote = exchange_addresses(&ep, sock);

	if (is_receiver)
		receive_messages(&ep);
	else
		send_messages(&ep, &remote);

	/* The kernel destroys the verbs objects when the process exits. */
	return 0;
}
