// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Moves data over RDS (Reliable Datagram Sockets), by messages and by RDMA, and checks every byte.
 *
 *   rds LOCAL_ADDRESS                        runs the server, in the background
 *   rds LOCAL_ADDRESS SERVER_ADDRESS BYTES   runs the client, until about BYTES have moved
 *
 * In each exchange, the client registers an MR of two blocks, and sends the server a block of data
 * together with the MR's cookie, which is what RDS has for an rkey. The server writes that data to
 * the MR's first block by RDMA, reads the second block by RDMA, and sends back what it has read.
 */

#include <arpa/inet.h>
#include <err.h>
#include <linux/rds.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
	BLOCK_SIZE = 32 << 10,
	/* An exchange moves four blocks: the request, the write, the read and the reply. */
	BYTES_PER_EXCHANGE = 4 * BLOCK_SIZE,
	/* The server's reply has this length, and not BLOCK_SIZE, if an RDMA operation failed. */
	FAILURE_REPLY_SIZE = 1,
	/* Any port but 0 will do. */
	SERVER_PORT = 4000,
	/* The kernel itself answers a message to this port. */
	PING_PORT = 0,
	ANY_PORT = 0,
	RECEIVE_TIMEOUT_SECONDS = 60,
};

/* What recvmsg() has delivered, apart from the data. */
struct received_message {
	struct sockaddr_in sender;
	ssize_t length;
	/* The cookie of the sender's MR, or 0 if the message has none. */
	rds_rdma_cookie_t cookie;
	/* Whether the message is the notification that an RDMA operation has succeeded. */
	bool rdma_succeeded;
};

static int rds_socket;
/* The data of every message, and the server's side of its RDMA operations. */
static _Alignas(4096) uint8_t data_buffer[BLOCK_SIZE];

/* The memory that the client lets the server write and read. */
static _Alignas(4096) struct {
	uint8_t written_block[BLOCK_SIZE];
	uint8_t read_block[BLOCK_SIZE];
} mr_memory;
/* The cookie of the client's MR, or 0 while it has none. */
static rds_rdma_cookie_t mr_cookie;

static struct sockaddr_in parse_address(const char *text, int port)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(port) };

	if (inet_pton(AF_INET, text, &address.sin_addr) != 1)
		errx(2, "%s is no IPv4 address", text);
	return address;
}

static void open_socket(const char *local_address, int port)
{
	struct sockaddr_in address = parse_address(local_address, port);

	rds_socket = socket(AF_RDS, SOCK_SEQPACKET, 0);
	if (rds_socket < 0)
		err(1, "an RDS socket at %s", local_address);
	if (bind(rds_socket, (struct sockaddr *)&address, sizeof(address)))
		err(1, "an RDS socket at %s", local_address);
}

/* Sends the start of data_buffer, with one control message for RDS. Returns as sendmsg() does. */
static ssize_t send_with_cmsg(struct sockaddr_in destination, size_t length, int cmsg_type,
			      const void *cmsg_data, size_t cmsg_size)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(struct rds_rdma_args))] = {};
	struct iovec iov = { .iov_base = data_buffer, .iov_len = length };
	struct msghdr msg = {
		.msg_name = &destination,
		.msg_namelen = sizeof(destination),
		.msg_iov = &iov,
		.msg_iovlen = 1,
		.msg_control = control,
		.msg_controllen = CMSG_SPACE(cmsg_size),
	};
	struct cmsghdr *cmsg = CMSG_FIRSTHDR(&msg);

	cmsg->cmsg_len = CMSG_LEN(cmsg_size);
	cmsg->cmsg_level = SOL_RDS;
	cmsg->cmsg_type = cmsg_type;
	memcpy(CMSG_DATA(cmsg), cmsg_data, cmsg_size);
	return sendmsg(rds_socket, &msg, 0);
}

/* Waits for the next message or notification. A message's data goes to data_buffer. */
static struct received_message receive_message(void)
{
	_Alignas(struct cmsghdr) char control[256];
	struct received_message received = {};
	struct iovec iov = { .iov_base = data_buffer, .iov_len = BLOCK_SIZE };
	struct msghdr msg = {
		.msg_name = &received.sender,
		.msg_namelen = sizeof(received.sender),
		.msg_iov = &iov,
		.msg_iovlen = 1,
		.msg_control = control,
		.msg_controllen = sizeof(control),
	};

	received.length = recvmsg(rds_socket, &msg, 0);
	if (received.length < 0)
		err(1, "recvmsg");

	for (struct cmsghdr *cmsg = CMSG_FIRSTHDR(&msg); cmsg; cmsg = CMSG_NXTHDR(&msg, cmsg)) {
		if (cmsg->cmsg_type == RDS_CMSG_RDMA_DEST) {
			memcpy(&received.cookie, CMSG_DATA(cmsg), sizeof(received.cookie));
		} else if (cmsg->cmsg_type == RDS_CMSG_RDMA_STATUS) {
			struct rds_rdma_notify notify;

			memcpy(&notify, CMSG_DATA(cmsg), sizeof(notify));
			received.rdma_succeeded = notify.status == RDS_RDMA_SUCCESS;
		}
	}
	return received;
}

/*
 * Moves one block between data_buffer and the client's MR by RDMA, and returns whether that worked.
 * The operation is a write if flags has RDS_RDMA_READWRITE, and otherwise a read.
 */
static bool run_rdma(const struct received_message *request, uint64_t mr_offset, int flags)
{
	struct rds_iovec local_vec = { .addr = (uintptr_t)data_buffer, .bytes = BLOCK_SIZE };
	struct rds_rdma_args args = {
		.cookie = request->cookie,
		.remote_vec = { .addr = mr_offset, .bytes = BLOCK_SIZE },
		.local_vec_addr = (uintptr_t)&local_vec,
		.nr_local = 1,
		.flags = flags | RDS_RDMA_NOTIFY_ME,
	};
	struct received_message notification;

	/* RDS attaches an RDMA operation to a message, which here is empty. */
	if (send_with_cmsg(request->sender, 0, RDS_CMSG_RDMA_ARGS, &args, sizeof(args)) < 0)
		return false;
	notification = receive_message();
	return notification.rdma_succeeded;
}

static void serve_request(const struct received_message *request)
{
	/*
	 * Write to the MR's first block, and then read its second block. Flags of 0 ask for a read.
	 */
	bool succeeded = run_rdma(request, 0, RDS_RDMA_READWRITE);
	size_t reply_size;

	if (succeeded)
		succeeded = run_rdma(request, BLOCK_SIZE, 0);

	reply_size = succeeded ? BLOCK_SIZE : FAILURE_REPLY_SIZE;
	sendto(rds_socket, data_buffer, reply_size, 0, (const struct sockaddr *)&request->sender,
	       sizeof(request->sender));
}

static void run_server(const char *local_address)
{
	open_socket(local_address, SERVER_PORT);
	if (daemon(0, 0))
		err(1, "daemon");

	for (;;) {
		struct received_message request = receive_message();

		if (request.cookie)
			serve_request(&request);
	}
}

/*
 * Frees the client's MR, if it has one. The function must also run at an early exit: closing the
 * socket would leave the MR valid, and a connection that is going down would then wait for the MR
 * for ever.
 */
static void free_mr(void)
{
	struct rds_free_mr_args args = { .cookie = mr_cookie, .flags = RDS_RDMA_INVALIDATE };

	if (!mr_cookie)
		return;
	if (setsockopt(rds_socket, SOL_RDS, RDS_FREE_MR, &args, sizeof(args)))
		warn("RDS_FREE_MR");
	mr_cookie = 0;
}

/* The client's side of one exchange, as the top of this file describes it. */
static void run_exchange(struct sockaddr_in server)
{
	static uint8_t sent_data[BLOCK_SIZE];
	struct rds_get_mr_args args = {
		.vec = { .addr = (uintptr_t)&mr_memory, .bytes = sizeof(mr_memory) },
		.cookie_addr = (uintptr_t)&mr_cookie,
	};
	struct received_message reply;

	arc4random_buf(sent_data, BLOCK_SIZE);
	arc4random_buf(&mr_memory, sizeof(mr_memory));
	memcpy(data_buffer, sent_data, BLOCK_SIZE);

	/* RDS registers the MR, stores its cookie in mr_cookie, and sends the cookie along. */
	if (send_with_cmsg(server, BLOCK_SIZE, RDS_CMSG_RDMA_MAP, &args, sizeof(args)) < 0)
		err(1, "sendmsg");

	/* Skip the empty messages that carry the server's RDMA operations. */
	do {
		reply = receive_message();
	} while (reply.length == 0);

	if (reply.length != BLOCK_SIZE)
		errx(1, "a transfer has failed");
	if (memcmp(mr_memory.written_block, sent_data, BLOCK_SIZE) != 0 ||
	    memcmp(data_buffer, mr_memory.read_block, BLOCK_SIZE) != 0)
		errx(1, "the data is wrong");
	free_mr();
}

/* Has RDS connect to the server's host, and waits for that. An MR needs a connection. */
static void ping(const char *server_address)
{
	struct sockaddr_in address = parse_address(server_address, PING_PORT);

	if (sendto(rds_socket, NULL, 0, 0, (struct sockaddr *)&address, sizeof(address)) < 0)
		err(1, "%s", server_address);
	receive_message();
}

static void run_client(const char *local_address, const char *server_address, long long total_bytes)
{
	const struct timeval timeout = { .tv_sec = RECEIVE_TIMEOUT_SECONDS };

	open_socket(local_address, ANY_PORT);
	if (setsockopt(rds_socket, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout)))
		err(1, "SO_RCVTIMEO");
	ping(server_address);

	atexit(free_mr);
	for (long long moved = 0; moved < total_bytes; moved += BYTES_PER_EXCHANGE)
		run_exchange(parse_address(server_address, SERVER_PORT));
}

int main(int argc, char **argv)
{
	if (argc == 2)
		run_server(argv[1]);
	else if (argc == 4)
		run_client(argv[1], argv[2], atoll(argv[3]));
	else
		errx(2, "usage: rds LOCAL_ADDRESS [SERVER_ADDRESS BYTES]");
	return 0;
}
