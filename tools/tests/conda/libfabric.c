// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * libfabric FABRIC [SERVER]
 *
 * Runs messages, writes and reads between two guests through libfabric's EFA provider, and checks
 * every byte. The sizes lie on both sides of each point at which the provider changes its protocol.
 *
 * FABRIC is "efa" or "efa-direct". Without SERVER, the program is the server. The two sides
 * exchange their addresses, and keep in step, over TCP. tools/tests/guest/conda.sh starts both.
 */

#include <netdb.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define TCP_PORT "47600"

/* Exits if a call returns a negative number, which libfabric's calls do with an error code. */
#define CHECK_CALL(call) exit_if_negative(__LINE__, (call))

/* Exits with one of libfabric's error codes unless the condition holds. */
#define CHECK(condition, error) exit_if_negative(__LINE__, (condition) ? 0 : -(error))

/*
 * Starts an operation. While the provider has no room for it, the program must poll and try again.
 */
#define POST(call)                              \
	do {                                    \
		ssize_t result_ = (call);       \
		while (result_ == -FI_EAGAIN) { \
			poll_cq();              \
			result_ = (call);       \
		}                               \
		CHECK_CALL(result_);            \
		num_outstanding++;              \
	} while (0)

enum {
	MAX_SIZE = 3 << 20,
	/* The payload of one EFA packet, and the most of it that the provider's headers take. */
	PACKET_SIZE = 8928,
	MAX_HEADER_SIZE = 128,
};

/*
 * The provider changes its protocol around these sizes: between inline data, a bounce buffer,
 * several packets, writes that it emulates by reads, and messages that it fetches by reads.
 */
static const size_t protocol_limits[] = {
	1, 32, 4096, 2 * PACKET_SIZE, 64 << 10, 1 << 20, MAX_SIZE - 1,
};

/* All the memory that one side registers. */
struct buffers {
	/* This side sends and writes this data, and the peer reads it. */
	uint8_t source[MAX_SIZE];
	/* The peer's messages, and the data of this side's reads, arrive here. */
	uint8_t local_destination[MAX_SIZE];
	/* The peer's writes arrive here. */
	uint8_t write_destination[MAX_SIZE];
};

/* What one side must know of the other. */
struct endpoint_info {
	char name[64];
	uint64_t buffers_address;
	uint64_t mr_key;
};

static bool is_client;
static int tcp_socket;
static struct endpoint_info peer;
static fi_addr_t peer_fi_addr;

static struct fi_info *info;
static struct fid_domain *domain;
static struct fid_av *av;
static struct fid_cq *cq;
static struct fid_ep *ep;
static struct fid_mr *mr;
static struct buffers *buffers;

/* At most two operations are outstanding at once, and each needs a context. */
static struct fi_context2 contexts[2];
static int num_outstanding;
/* The size of the transfers that are being checked. */
static size_t size;

static void exit_if_negative(int line, ssize_t result)
{
	if (result >= 0)
		return;
	fprintf(stderr, "line %d, size %zu: %s\n", line, size, fi_strerror(-result));
	exit(1);
}

/* Lets the provider make progress, and takes one completion if there is any. */
static void poll_cq(void)
{
	struct fi_cq_msg_entry entry;
	ssize_t result = fi_cq_read(cq, &entry, 1);

	if (result == -FI_EAGAIN)
		return;
	if (result == -FI_EAVAIL) {
		struct fi_cq_err_entry error_entry = {};

		if (fi_cq_readerr(cq, &error_entry, 0) == 1)
			CHECK_CALL(-error_entry.err);
	}
	CHECK_CALL(result);
	if (entry.flags & FI_RECV)
		CHECK(entry.len == size, FI_EMSGSIZE);
	num_outstanding--;
}

/* Waits for this side's operations, and then until the peer has done the same. */
static void complete_and_synchronise(void)
{
	char byte;

	while (num_outstanding > 0)
		poll_cq();
	CHECK_CALL(write(tcp_socket, "", 1));

	/* The peer's operations may still need this side's provider to make progress. */
	for (;;) {
		ssize_t num_received = recv(tcp_socket, &byte, 1, MSG_DONTWAIT);

		if (num_received == 1)
			return;
		CHECK(num_received != 0, FI_ECONNRESET);
		poll_cq();
	}
}

/*
 * The test pattern. It differs between the two sides, between sizes, and between offsets. The
 * constant is arbitrary.
 */
static uint8_t pattern_byte(bool of_client, size_t offset)
{
	return (of_client ? 101 : 0) + size + offset + (offset >> 8) + (offset >> 16);
}

/* Checks that a buffer has `size` bytes of the peer's pattern and no more, and clears it. */
static void verify_and_clear(uint8_t *buffer)
{
	for (size_t i = 0; i < size; i++)
		CHECK(buffer[i] == pattern_byte(!is_client, i), FI_ECRC);
	if (size < MAX_SIZE)
		CHECK(buffer[size] == 0, FI_EOVERRUN);
	memset(buffer, 0, size);
}

/*
 * Only the fabric "efa" has protocols for messages beyond one packet. It is also the only one with
 * tags, so FI_TAGGED identifies it.
 */
static bool fabric_can_send(size_t length)
{
	if (length > info->ep_attr->max_msg_size)
		return false;
	return length <= PACKET_SIZE || (info->caps & FI_TAGGED);
}

/* Both sides at once send a message, and then both read and write, with the given size. */
static void check_size(size_t length)
{
	uint64_t peer_source = peer.buffers_address + offsetof(struct buffers, source);
	uint64_t peer_destination =
		peer.buffers_address + offsetof(struct buffers, write_destination);
	void *desc = fi_mr_desc(mr);

	size = length;
	for (size_t i = 0; i < size; i++)
		buffers->source[i] = pattern_byte(is_client, i);

	if (fabric_can_send(size)) {
		POST(fi_recv(ep, buffers->local_destination, size, desc, FI_ADDR_UNSPEC,
			     &contexts[0]));
		POST(fi_send(ep, buffers->source, size, desc, peer_fi_addr, &contexts[1]));
		complete_and_synchronise();
		verify_and_clear(buffers->local_destination);
	}

	/* The peer's source must be filled before it is read. */
	complete_and_synchronise();
	POST(fi_read(ep, buffers->local_destination, size, desc, peer_fi_addr, peer_source,
		     peer.mr_key, &contexts[0]));
	POST(fi_write(ep, buffers->source, size, desc, peer_fi_addr, peer_destination, peer.mr_key,
		      &contexts[1]));
	complete_and_synchronise();
	verify_and_clear(buffers->local_destination);
	verify_and_clear(buffers->write_destination);
}

/* Connects to the server, or waits for the client if `server` is NULL. */
static void open_tcp_connection(const char *server)
{
	const struct addrinfo hints = {
		.ai_flags = AI_PASSIVE,
		.ai_family = AF_INET,
		.ai_socktype = SOCK_STREAM,
	};
	const int reuse = 1;
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	struct addrinfo *address;

	CHECK_CALL(getaddrinfo(server, TCP_PORT, &hints, &address));
	if (server) {
		CHECK_CALL(connect(fd, address->ai_addr, address->ai_addrlen));
		tcp_socket = fd;
	} else {
		CHECK_CALL(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &reuse, sizeof(reuse)));
		CHECK_CALL(bind(fd, address->ai_addr, address->ai_addrlen));
		CHECK_CALL(listen(fd, 1));
		tcp_socket = accept(fd, NULL, NULL);
		CHECK_CALL(tcp_socket);
	}
}

static void open_endpoint(char *fabric_name)
{
	struct fi_info *hints = fi_allocinfo();
	struct fi_cq_attr cq_attr = { .format = FI_CQ_FORMAT_MSG };
	struct fi_av_attr av_attr = { .type = FI_AV_TABLE };
	struct fid_fabric *fabric;

	hints->fabric_attr->prov_name = "efa";
	hints->fabric_attr->name = fabric_name;
	hints->ep_attr->type = FI_EP_RDM;
	hints->caps = FI_MSG | FI_RMA;
	if (strcmp(fabric_name, "efa") == 0)
		hints->caps |= FI_TAGGED;
	hints->mode = FI_CONTEXT2 | FI_RX_CQ_DATA;
	hints->domain_attr->mr_mode =
		FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	/* A completed write must have reached the peer, which then checks the data. */
	hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;

	CHECK_CALL(fi_getinfo(FI_VERSION(2, 1), NULL, NULL, 0, hints, &info));
	CHECK_CALL(fi_fabric(info->fabric_attr, &fabric, NULL));
	CHECK_CALL(fi_domain(fabric, info, &domain, NULL));
	CHECK_CALL(fi_cq_open(domain, &cq_attr, &cq, NULL));
	CHECK_CALL(fi_av_open(domain, &av_attr, &av, NULL));
	CHECK_CALL(fi_endpoint(domain, info, &ep, NULL));
	CHECK_CALL(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
	CHECK_CALL(fi_ep_bind(ep, &av->fid, 0));
	CHECK_CALL(fi_enable(ep));
}

static void register_buffers(void)
{
	const uint64_t access =
		FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;

	buffers = calloc(1, sizeof(*buffers));
	/* The offset, the requested key and the flags are all 0. */
	CHECK_CALL(fi_mr_reg(domain, buffers, sizeof(*buffers), access, 0, 0, 0, &mr, NULL));
}

static void exchange_endpoint_info(void)
{
	struct endpoint_info local = {
		.buffers_address = (uintptr_t)buffers,
		.mr_key = fi_mr_key(mr),
	};
	size_t name_size = sizeof(local.name);

	CHECK_CALL(fi_getname(&ep->fid, local.name, &name_size));
	CHECK_CALL(write(tcp_socket, &local, sizeof(local)));
	CHECK(recv(tcp_socket, &peer, sizeof(peer), MSG_WAITALL) == sizeof(peer), FI_EIO);
	CHECK(fi_av_insert(av, peer.name, 1, &peer_fi_addr, 0, NULL) == 1, FI_EINVAL);
	complete_and_synchronise();
}

int main(int argc, char **argv)
{
	const char *server = argc > 2 ? argv[2] : NULL;

	CHECK(argc >= 2, FI_EINVAL);
	is_client = server != NULL;
	open_tcp_connection(server);
	open_endpoint(argv[1]);
	register_buffers();
	exchange_endpoint_info();

	for (size_t i = 0; i < sizeof(protocol_limits) / sizeof(*protocol_limits); i++) {
		size_t limit = protocol_limits[i];

		if (limit > 1)
			check_size(limit - 1);
		check_size(limit);
		check_size(limit + 1);
	}
	/*
	 * Each protocol has headers of another size, so every length near a full packet is tried.
	 */
	for (size_t length = PACKET_SIZE - MAX_HEADER_SIZE; length <= PACKET_SIZE + 1; length++)
		check_size(length);

	complete_and_synchronise();
	printf("libfabric %d.%d verified on %s\n", FI_MAJOR(fi_version()), FI_MINOR(fi_version()),
	       info->fabric_attr->name);
	return fi_close(&ep->fid) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
