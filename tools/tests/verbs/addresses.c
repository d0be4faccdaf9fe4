// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tests of how the RoCE device addresses datagrams: its GID table, AHs, and multicast groups.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. A TOOL() is a part of a test, which this file
 * or a script in tools/tests/guest starts in a guest. announce() prints "ready", for which the
 * tool's caller waits. post_recv() takes an offset in the buffer, which is also the wr_id, and a
 * length. The last argument of fill(), filled() and transfer_and_verify() is an arbitrary seed for
 * the data. rounds(N, M) is N, or M under `make stress`.
 */

#include "endpoint.h"

#include <arpa/inet.h>

enum {
	/* Datagrams for a multicast group are sent to this QP number. */
	MULTICAST_QP_NUM = 0xffffff,
	MULTICAST_LENGTH = 100,
};

static union ibv_gid parse_gid(const char *text)
{
	union ibv_gid gid;

	EQUAL(inet_pton(AF_INET6, text, &gid), 1);
	return gid;
}

/* Returns the index of a GID in the port's table, or -1 if the table does not have it. */
static int find_gid_index(struct ibv_context *context, union ibv_gid wanted)
{
	union ibv_gid gid;

	for (int index = 0;; index++) {
		if (ibv_query_gid(context, PORT_NUM, index, &gid) != 0)
			return -1;
		if (memcmp(&gid, &wanted, sizeof(gid)) == 0)
			return index;
	}
}

/*
 * Sends a datagram whose source and destination are both `gid`, one of the port's GIDs. The
 * responder then replies through an AH that it has made from the datagram's WC and GRH.
 */
static void send_and_reply(union ibv_gid gid)
{
	int gid_index = find_gid_index(requester->context, gid);
	struct ibv_ah_attr request_attr = {
		/* The hop limit is arbitrary. */
		.grh = { .dgid = gid, .sgid_index = gid_index, .hop_limit = 5 },
		.is_global = 1,
		.port_num = PORT_NUM,
	};
	struct ibv_grh *grh = (struct ibv_grh *)responder->buffer;
	struct ibv_ah_attr reply_attr;
	struct ibv_wc wc;

	requester->ah = MADE(ibv_create_ah(requester->pd, &request_attr));
	post_recv(responder, 0, PAGE);
	EXPECT_WR_SUCCESS(requester, IBV_WR_SEND, .length = 8);
	wc = EXPECT_WC(responder, IBV_WC_SUCCESS);

	EQUAL(ibv_init_ah_from_wc(responder->context, PORT_NUM, &wc, grh, &reply_attr), 0);
	EQUAL(memcmp(&reply_attr.grh.dgid, &gid, sizeof(gid)), 0);
	EQUAL(reply_attr.grh.sgid_index, gid_index);

	responder->ah = MADE(ibv_create_ah_from_wc(responder->pd, &wc, grh, PORT_NUM));
	responder->dest_qp_num = wc.src_qp;
	CHECK(transfer_and_verify(responder, requester, gid_index));
	EQUAL(ibv_destroy_ah(requester->ah), 0);
	EQUAL(ibv_destroy_ah(responder->ah), 0);
}

/* A datagram's WC and GRH are enough to reply to it, over IPv6 and over IPv4. */
TEST(answer_from_a_completion)
{
	OPEN_PAIR(.ud = true, .no_ah = true);
	send_and_reply(requester->gid);
	/* This is guest0's IPv4 address, as a GID. */
	send_and_reply(parse_gid("::ffff:192.0.2.1"));
}

/* An IP address that is added to the interface becomes a usable GID, until it is deleted. */
TEST(gids_follow_the_addresses)
{
	union ibv_gid gid = parse_gid("2001:db8::77");

	OPEN_PAIR(.ud = true, .no_ah = true);
	shell("ip address add 2001:db8::77/64 dev eth0 nodad");
	EXPECT_EVENT(requester, NULL, IBV_EVENT_GID_CHANGE);
	/* An event does not name its GID, so this one may be left from an earlier change. */
	EVENTUALLY(find_gid_index(requester->context, gid) >= 0);
	send_and_reply(gid);
	shell("ip address del 2001:db8::77/64 dev eth0");
	EVENTUALLY(find_gid_index(requester->context, gid) < 0);
}

/* Returns the GID of a multicast group. The tests number their groups arbitrarily. */
static union ibv_gid multicast_gid(int group)
{
	union ibv_gid gid = parse_gid("ff0e::1:0");

	gid.raw[15] = group;
	return gid;
}

/* Opens a UD endpoint that is attached to a multicast group, and has two receives posted. */
static struct endpoint *open_group_member(union ibv_gid gid)
{
	struct endpoint *ep = OPEN_ENDPOINT(.ud = true);

	EQUAL(ibv_attach_mcast(ep->qp, &gid, 0), 0);
	post_recv(ep, 0, PAGE);
	post_recv(ep, PAGE, PAGE);
	return ep;
}

/* Sends one message to a group. The seed picks its data, and so identifies the message. */
static void send_to_group(struct endpoint *ep, union ibv_gid gid, uint32_t seed)
{
	EQUAL(ibv_destroy_ah(ep->ah), 0);
	ep->ah = MADE(create_ah(ep->pd, gid));
	ep->dest_qp_num = MULTICAST_QP_NUM;
	fill(ep->buffer, MULTICAST_LENGTH, seed);
	EXPECT_WR_SUCCESS(ep, IBV_WR_SEND, .length = MULTICAST_LENGTH);
}

/* Checks that the endpoint receives what send_to_group() has sent with this seed. */
static void expect_group_message(struct endpoint *ep, uint32_t seed)
{
	struct ibv_wc wc = EXPECT_WC(ep, IBV_WC_SUCCESS);

	CHECK(filled(ep->buffer + wc.wr_id + GRH_SIZE, MULTICAST_LENGTH, seed));
}

/* Runs on guest1: attaches to group 1, and must receive the messages with the seeds 1 and 2. */
TOOL(be_a_member)
{
	struct endpoint *ep = open_group_member(multicast_gid(1));

	announce();
	expect_group_message(ep, 1);
	expect_group_message(ep, 2);
}

/*
 * Starts be_a_member on guest1, the second guest, by the remote shell `ferry-rsh`. pclose() gives
 * its exit status.
 */
static FILE *start_member_on_guest1(void)
{
	return MADE(popen("ferry-rsh guest1 exec build/tests/verbs be_a_member", "r"));
}

/*
 * Waits for the first letter of the "ready" that be_a_member prints once it has attached to its
 * group.
 */
static void wait_until_attached(FILE *remote_member)
{
	EQUAL(fgetc(remote_member), 'r');
}

/*
 * Checks that multicast reaches a member on guest1, whether that guest has Ferry's RoCE device or
 * rxe. tools/tests/guest/interop.sh runs this tool.
 */
TOOL(reach_a_member)
{
	FILE *remote_member = start_member_on_guest1();
	struct endpoint *sender = OPEN_ENDPOINT(.ud = true);

	wait_until_attached(remote_member);
	send_to_group(sender, multicast_gid(1), 1);
	send_to_group(sender, multicast_gid(1), 2);
	EQUAL(pclose(remote_member), 0);
}

/* Every QP that is attached to a group, on any guest, gets one copy of a message; no other does. */
TEST(multicast_across_guests)
{
	FILE *remote_member = start_member_on_guest1();
	union ibv_gid gid = multicast_gid(1);
	struct endpoint *member = open_group_member(gid);
	struct endpoint *leaving_member = open_group_member(gid);
	struct endpoint *other_group_member = open_group_member(multicast_gid(2));
	struct endpoint *sender = OPEN_ENDPOINT(.ud = true);
	struct endpoint *rc_endpoint;

	wait_until_attached(remote_member);
	/* A QP that attaches twice still gets only one copy. */
	EQUAL(ibv_attach_mcast(member->qp, &gid, 0), 0);
	send_to_group(sender, gid, 1);
	expect_group_message(member, 1);
	expect_group_message(leaving_member, 1);

	EQUAL(ibv_detach_mcast(leaving_member->qp, &gid, 0), 0);
	send_to_group(sender, gid, 2);
	expect_group_message(member, 2);
	CHECK(cq_stays_empty(leaving_member));
	CHECK(cq_stays_empty(other_group_member));
	EQUAL(pclose(remote_member), 0);

	/* A QP cannot detach twice, be destroyed while attached, or attach unless it is UD. */
	EQUAL(ibv_detach_mcast(leaving_member->qp, &gid, 0), EINVAL);
	EQUAL(ibv_destroy_qp(member->qp), EBUSY);
	rc_endpoint = OPEN_ENDPOINT();
	EQUAL(ibv_attach_mcast(rc_endpoint->qp, &gid, 0), EINVAL);
}

enum {
	CHURN_THREADS = 3,
	CHURN_GROUPS = 3,
};

static void attach_and_detach_repeatedly(int thread)
{
	struct endpoint *member = OPEN_ENDPOINT(.ud = true);
	struct endpoint *sender = OPEN_ENDPOINT(.ud = true);

	/* The threads share the groups and may get each other's messages, so all use one seed. */
	for (int round = 0; round < rounds(15, 150); round++) {
		union ibv_gid gid = multicast_gid((thread + round) % CHURN_GROUPS);

		post_recv(member, 0, PAGE);
		EQUAL(ibv_attach_mcast(member->qp, &gid, 0), 0);
		send_to_group(sender, gid, 1);
		expect_group_message(member, 1);
		EQUAL(ibv_detach_mcast(member->qp, &gid, 0), 0);
	}
	/* This QP stays attached, so the kernel must detach it when the process exits. */
	open_group_member(multicast_gid(0));
}

/* Several threads attach to the same groups, and detach, at the same time. */
TOOL(multicast_churn)
{
	in_threads(CHURN_THREADS, attach_and_detach_repeatedly);
}
