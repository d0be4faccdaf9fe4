// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * libfabric FABRIC [SERVER]: verified messages, writes and reads between two guests, at sizes on both
 * sides of each change of the EFA provider's protocol. Without SERVER, it is the server.
 */

#include <netdb.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PORT "47600"
#define MUST(call) must(__LINE__, (call))
/* The provider asks for progress while it has no room. */
#define POST(call)                                       \
	do {                                             \
		ssize_t status_;                         \
		while ((status_ = (call)) == -FI_EAGAIN) \
			progress();                      \
		MUST(status_);                           \
		pending++;                               \
	} while (0)

enum {
	LARGEST = 3 << 20,
	/* A packet, less headers that differ from protocol to protocol. */
	PACKET = 8928,
	MOST_HEADERS = 128
};

/* Inline, bounced, medium, emulated writes by read, and messages by read. */
static const size_t edges[] = { 1, 32, 4096, 2 * PACKET, 64 << 10, 1 << 20, LARGEST - 1 };

static struct {
	char name[64];
	uint64_t address, key;
} own, peer;

static struct fi_info *info;
static struct fid_ep *ep;
static struct fid_cq *cq;
static fi_addr_t peer_address;
static struct fi_context2 contexts[2];
/* What is sent, where messages and reads arrive, and what the peer writes to. */
static uint8_t *out, *in, *target;
static void *descriptor;
static int pending, side, connection;
static size_t size;

static void must(int line, ssize_t status)
{
	if (status >= 0)
		return;
	fprintf(stderr, "line %d, size %zu: %s\n", line, size, fi_strerror(-status));
	exit(1);
}

static void progress(void)
{
	struct fi_cq_msg_entry entry;
	struct fi_cq_err_entry error = {};
	ssize_t count = fi_cq_read(cq, &entry, 1);

	if (count == -FI_EAGAIN)
		return;
	if (count == -FI_EAVAIL && fi_cq_readerr(cq, &error, 0) == 1)
		MUST(-error.err);
	MUST(count);
	MUST(entry.flags & FI_RECV && entry.len != size ? -FI_EMSGSIZE : 0);
	pending--;
}

/* Waits for its own requests, and then for the peer to get as far. */
static void meet(void)
{
	char byte;

	while (pending)
		progress();
	MUST(write(connection, "", 1));
	for (ssize_t got; (got = recv(connection, &byte, 1, MSG_DONTWAIT)) != 1; progress())
		MUST(got ? 0 : -FI_ECONNRESET);
}

static uint8_t byte_of(int from, size_t offset)
{
	return from * 101 + size + offset + (offset >> 8) + (offset >> 16);
}

/* Checks that the peer's bytes have come and no more, and clears them. */
static void verify(uint8_t *bytes)
{
	for (size_t i = 0; i < size; i++)
		MUST(bytes[i] == byte_of(!side, i) ? 0 : -FI_ECRC);
	MUST(size < LARGEST && bytes[size] ? -FI_EOVERRUN : 0);
	memset(bytes, 0, size);
}

static void transfer(size_t length)
{
	size = length;
	for (size_t i = 0; i < size; i++)
		out[i] = byte_of(side, i);
	if (size <= info->ep_attr->max_msg_size && (size <= PACKET || info->caps & FI_TAGGED)) {
		POST(fi_recv(ep, in, size, descriptor, FI_ADDR_UNSPEC, &contexts[0]));
		POST(fi_send(ep, out, size, descriptor, peer_address, &contexts[1]));
		meet();
		verify(in);
	}
	meet();
	POST(fi_read(ep, in, size, descriptor, peer_address, peer.address, peer.key, &contexts[0]));
	POST(fi_write(ep, out, size, descriptor, peer_address, peer.address + 2 * LARGEST, peer.key,
		      &contexts[1]));
	meet();
	verify(in);
	verify(target);
}

static void connect_to(const char *server)
{
	struct addrinfo hints = { AI_PASSIVE, AF_INET, SOCK_STREAM, .ai_next = NULL }, *found;
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	MUST(getaddrinfo(server, PORT, &hints, &found));
	if (server) {
		MUST(connect(connection = fd, found->ai_addr, found->ai_addrlen));
	} else {
		MUST(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)));
		MUST(bind(fd, found->ai_addr, found->ai_addrlen) ?: listen(fd, 1));
		MUST(connection = accept(fd, NULL, NULL));
	}
}

static void open_endpoint(char *fabric_name)
{
	struct fi_info *hints = fi_allocinfo();
	struct fi_cq_attr cq_attr = { .format = FI_CQ_FORMAT_MSG };
	struct fi_av_attr av_attr = { .type = FI_AV_TABLE };
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_mr *mr;

	hints->fabric_attr->prov_name = "efa";
	hints->fabric_attr->name = fabric_name;
	hints->ep_attr->type = FI_EP_RDM;
	/* Only the fabric with protocols has tags, and messages beyond a packet. */
	hints->caps = FI_MSG | FI_RMA | (strcmp(fabric_name, "efa") ? 0 : FI_TAGGED);
	hints->mode = FI_CONTEXT2 | FI_RX_CQ_DATA;
	hints->domain_attr->mr_mode =
		FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
	MUST(fi_getinfo(FI_VERSION(2, 1), NULL, NULL, 0, hints, &info));
	MUST(fi_fabric(info->fabric_attr, &fabric, NULL));
	MUST(fi_domain(fabric, info, &domain, NULL));
	MUST(fi_cq_open(domain, &cq_attr, &cq, NULL));
	MUST(fi_av_open(domain, &av_attr, &av, NULL));
	MUST(fi_endpoint(domain, info, &ep, NULL));
	MUST(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
	MUST(fi_ep_bind(ep, &av->fid, 0));
	MUST(fi_enable(ep));

	out = calloc(3, LARGEST);
	in = out + LARGEST;
	target = in + LARGEST;
	MUST(fi_mr_reg(domain, out, 3 * LARGEST,
		       FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE, 0,
		       0, 0, &mr, NULL));
	descriptor = fi_mr_desc(mr);
	own.address = (uintptr_t)out;
	own.key = fi_mr_key(mr);
	MUST(fi_getname(&ep->fid, own.name, &(size_t){ sizeof(own.name) }));
	MUST(write(connection, &own, sizeof(own)));
	MUST(recv(connection, &peer, sizeof(peer), MSG_WAITALL) == sizeof(peer) ? 0 : -FI_EIO);
	MUST(fi_av_insert(av, peer.name, 1, &peer_address, 0, NULL) == 1 ? 0 : -FI_EINVAL);
	meet();
}

int main(int argc, char **argv)
{
	MUST(argc < 2 ? -FI_EINVAL : 0);
	side = argc > 2;
	connect_to(argv[2]);
	open_endpoint(argv[1]);
	for (size_t i = 0; i < sizeof(edges) / sizeof(*edges); i++)
		for (size_t length = edges[i] - (edges[i] > 1); length <= edges[i] + 1; length++)
			transfer(length);
	for (size_t length = PACKET - MOST_HEADERS; length <= PACKET + 1; length++)
		transfer(length);
	meet();
	printf("libfabric %d.%d verified on %s\n", FI_MAJOR(fi_version()), FI_MINOR(fi_version()),
	       info->fabric_attr->name);
	return fi_close(&ep->fid) != 0;
}
