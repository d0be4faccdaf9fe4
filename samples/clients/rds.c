// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Moves verified data over RDS, by messages and by RDMA.
 *
 *   rds OWN              serves in the background
 *   rds OWN PEER BYTES   moves so many bytes
 *
 * The client sends a block, and with it the key to its region. The server writes the block into that
 * region's first half, reads the second half, and sends back what it has read.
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
	BLOCK = 32 << 10,
	SERVER_PORT = 4000
};

static _Alignas(4096) uint8_t region[2][BLOCK], block[BLOCK];
static struct sockaddr_in peer;
static int channel, status;
static rds_rdma_cookie_t region_key;

static struct sockaddr_in address_of(const char *text, int port)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(port) };

	if (inet_pton(AF_INET, text, &address.sin_addr) != 1)
		errx(2, "%s is no IPv4 address", text);
	return address;
}

/* Sends `length` bytes of the block, and has RDS do what a control message of `type` says. */
static int send_with(size_t length, int type, const void *arguments, size_t size)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(struct rds_rdma_args))] = {};
	struct iovec data = { block, length };
	struct msghdr message = { &peer, sizeof(peer), &data, 1, control, CMSG_SPACE(size), 0 };
	struct cmsghdr *header = CMSG_FIRSTHDR(&message);

	*header = (struct cmsghdr){ .cmsg_len = CMSG_LEN(size),
				    .cmsg_level = SOL_RDS,
				    .cmsg_type = type };
	memcpy(CMSG_DATA(header), arguments, size);
	return sendmsg(channel, &message, 0) < 0 ? -1 : 0;
}

/* Takes the next message into the block. Returns the key that has come with it, or 0. */
static rds_rdma_cookie_t receive(ssize_t *length)
{
	_Alignas(struct cmsghdr) char control[256];
	struct iovec data = { block, BLOCK };
	struct msghdr message = { &peer, sizeof(peer), &data, 1, control, sizeof(control), 0 };
	rds_rdma_cookie_t key = 0;

	if ((*length = recvmsg(channel, &message, 0)) < 0)
		err(1, "recvmsg");
	for (struct cmsghdr *it = CMSG_FIRSTHDR(&message); it; it = CMSG_NXTHDR(&message, it))
		if (it->cmsg_type == RDS_CMSG_RDMA_DEST)
			memcpy(&key, CMSG_DATA(it), sizeof(key));
		else if (it->cmsg_type == RDS_CMSG_RDMA_STATUS)
			status = ((struct rds_rdma_notify *)CMSG_DATA(it))->status;
	return key;
}

/* Says whether it has succeeded, which RDS tells by a message that has only a status. */
static bool transfer(rds_rdma_cookie_t key, uint64_t offset, int flags)
{
	struct rds_iovec local = { (uintptr_t)block, BLOCK };
	struct rds_rdma_args rdma = { key, { offset, BLOCK },	       (uintptr_t)&local,
				      1,   flags | RDS_RDMA_NOTIFY_ME, 0 };
	struct sockaddr_in client = peer;
	ssize_t length;

	status = RDS_RDMA_OTHER_ERROR;
	if (!send_with(0, RDS_CMSG_RDMA_ARGS, &rdma, sizeof(rdma)))
		receive(&length);
	peer = client;
	return status == RDS_RDMA_SUCCESS;
}

static void serve(void)
{
	for (ssize_t length;;) {
		rds_rdma_cookie_t key = receive(&length);

		if (!key)
			continue;
		/* One byte says that a transfer has failed. */
		length =
			transfer(key, 0, RDS_RDMA_READWRITE) && transfer(key, BLOCK, 0) ? BLOCK : 1;
		sendto(channel, block, length, 0, (struct sockaddr *)&peer, sizeof(peer));
	}
}

/*
 * Also at an early exit. Closing the socket would leave the region valid, and a connection that is
 * going down would then wait for it for ever.
 */
static void free_region(void)
{
	struct rds_free_mr_args args = { region_key, RDS_RDMA_INVALIDATE };

	if (region_key && setsockopt(channel, SOL_RDS, RDS_FREE_MR, &args, sizeof(args)))
		warn("RDS_FREE_MR");
	region_key = 0;
}

static void exchange(void)
{
	static uint8_t sent[BLOCK];
	struct rds_get_mr_args map = { { (uintptr_t)region, sizeof(region) },
				       (uintptr_t)&region_key,
				       0 };
	ssize_t length = 0;

	arc4random_buf(sent, BLOCK);
	arc4random_buf(region, sizeof(region));
	memcpy(block, sent, BLOCK);
	if (send_with(BLOCK, RDS_CMSG_RDMA_MAP, &map, sizeof(map)))
		err(1, "sendmsg");
	/* Each of the server's transfers is followed by an empty message. */
	while (!length)
		receive(&length);
	if (length != BLOCK)
		errx(1, "a transfer has failed");
	if (memcmp(region[0], sent, BLOCK) || memcmp(block, region[1], BLOCK))
		errx(1, "the data is wrong");
	free_region();
}

int main(int argc, char **argv)
{
	struct sockaddr_in own;
	ssize_t length;

	if (argc != 2 && argc != 4)
		errx(2, "usage: rds OWN [PEER BYTES]");
	own = address_of(argv[1], argc == 2 ? SERVER_PORT : 0);
	channel = socket(AF_RDS, SOCK_SEQPACKET, 0);
	if (channel < 0 || bind(channel, (struct sockaddr *)&own, sizeof(own)))
		err(1, "an RDS socket at %s", argv[1]);
	if (argc == 2) {
		if (daemon(0, 0))
			err(1, "daemon");
		serve();
	}

	/* A region needs a connection. Port 0 answers once there is one. */
	peer = address_of(argv[2], 0);
	if (setsockopt(channel, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){ 60, 0 },
		       sizeof(struct timeval)) ||
	    sendto(channel, NULL, 0, 0, (struct sockaddr *)&peer, sizeof(peer)) < 0)
		err(1, "%s", argv[2]);
	receive(&length);
	peer = address_of(argv[2], SERVER_PORT);
	atexit(free_region);
	for (long long left = atoll(argv[3]); left > 0; left -= 4 * BLOCK)
		exchange();
	return 0;
}
