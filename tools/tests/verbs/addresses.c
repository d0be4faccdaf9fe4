// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* What the RoCE device says of itself, and its ways to address datagrams. */

#include "endpoint.h"

#include <arpa/inet.h>

#define HAS(value, bits) EQUAL((value) & (bits), bits)

TEST(roce_device_queries)
{
	const uint32_t messages = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_SRQ_RECV;
	const uint32_t remote =
		IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_ATOMIC;
	struct endpoint *ep = OPEN();
	struct ibv_device_attr_ex ex;
	struct ibv_device_attr device;
	struct ibv_port_attr port;
	__be16 pkey;

	EQUAL(ibv_query_device(ep->context, &device) ?: ibv_query_device_ex(ep->context, NULL, &ex),
	      0);
	CHECK(device.vendor_id == 0x1af4 && device.vendor_part_id == 0x10f0);
	CHECK(device.max_qp >= 16384 && device.max_mr >= 262144 && device.max_sge == 32);
	CHECK(device.max_srq && device.max_mw && device.max_mcast_grp && device.atomic_cap);
	HAS(device.device_cap_flags, IBV_DEVICE_XRC | IBV_DEVICE_SRQ_RESIZE |
					     IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_MGT_EXTENSIONS);
	HAS(ex.odp_caps.general_caps, IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT);
	HAS(ex.odp_caps.per_transport_caps.rc_odp_caps, messages | remote | IBV_ODP_SUPPORT_RECV);
	HAS(ex.odp_caps.per_transport_caps.ud_odp_caps, messages | IBV_ODP_SUPPORT_RECV);
	HAS(ex.xrc_odp_caps, messages | remote);

	CHECK(device.node_guid && ibv_get_device_guid(ep->context->device) == device.node_guid);
	CHECK(!strcmp(ibv_get_device_name(ep->context->device), "ferry_0"));
	CHECK(strstr(ibv_node_type_str(ep->context->device->node_type), "channel adapter"));
	CHECK(strstr(ibv_event_type_str(IBV_EVENT_SRQ_LIMIT_REACHED), "SRQ limit"));
	EQUAL(ibv_query_port(ep->context, 1, &port), 0);
	CHECK(!strcmp(ibv_port_state_str(port.state), "active"));
	CHECK(port.link_layer == IBV_LINK_LAYER_ETHERNET && port.active_mtu == IBV_MTU_4096);
	EQUAL(port.max_msg_sz, 1 << 30);
	EQUAL(ibv_query_pkey(ep->context, 1, 0, &pkey), 0);
	EQUAL(pkey, 0xffff);
}

static union ibv_gid parse_gid(const char *text)
{
	union ibv_gid gid;

	EQUAL(inet_pton(AF_INET6, text, &gid), 1);
	return gid;
}

/* -1 if the table does not have it. */
static int index_of(struct ibv_context *context, union ibv_gid wanted)
{
	union ibv_gid gid;

	for (int index = 0; !ibv_query_gid(context, 1, index, &gid); index++)
		if (!memcmp(&gid, &wanted, sizeof(gid)))
			return index;
	return -1;
}

/* Sends a datagram from and to one of the port's addresses, and answers it from its completion. */
static void ask_and_answer(union ibv_gid gid)
{
	int index = index_of(near->context, gid);
	struct ibv_ah_attr way = { .grh = { gid, .sgid_index = index, .hop_limit = 5 },
				   .is_global = 1,
				   .port_num = 1 };
	struct ibv_grh *header = (struct ibv_grh *)far->buffer;
	struct ibv_ah_attr back;
	struct ibv_wc wc;

	near->ah = MADE(ibv_create_ah(near->pd, &way));
	post_receive(far, 0, PAGE);
	SUCCEEDS(near, IBV_WR_SEND, .length = 8);
	wc = COMPLETES(far, IBV_WC_SUCCESS);
	EQUAL(ibv_init_ah_from_wc(far->context, 1, &wc, header, &back), 0);
	CHECK(!memcmp(&back.grh.dgid, &gid, sizeof(gid)) && back.grh.sgid_index == index);
	far->ah = MADE(ibv_create_ah_from_wc(far->pd, &wc, header, 1));
	far->peer_qpn = wc.src_qp;
	CHECK(exchange(far, near, index));
	EQUAL(ibv_destroy_ah(near->ah) ?: ibv_destroy_ah(far->ah), 0);
}

TEST(answer_from_a_completion)
{
	OPEN_PAIR(.ud = true, .no_ah = true);
	ask_and_answer(near->gid);
	ask_and_answer(parse_gid("::ffff:192.0.2.1"));
}

TEST(gids_follow_the_addresses)
{
	union ibv_gid gid = parse_gid("2001:db8::77");

	OPEN_PAIR(.ud = true, .no_ah = true);
	shell("ip address add 2001:db8::77/64 dev eth0 nodad");
	EXPECT_EVENT(near, NULL, IBV_EVENT_GID_CHANGE);
	ask_and_answer(gid);
	shell("ip address del 2001:db8::77/64 dev eth0");
	EVENTUALLY(index_of(near->context, gid) < 0);
}

static union ibv_gid group(int number)
{
	union ibv_gid gid = parse_gid("ff0e::1:0");

	gid.raw[15] = number;
	return gid;
}

static struct endpoint *open_member(union ibv_gid gid)
{
	struct endpoint *ep = OPEN(.ud = true);

	EQUAL(ibv_attach_mcast(ep->qp, &gid, 0), 0);
	post_receive(ep, 0, PAGE);
	post_receive(ep, PAGE, PAGE);
	return ep;
}

static void send_to_group(struct endpoint *ep, union ibv_gid gid, uint32_t seed)
{
	EQUAL(ibv_destroy_ah(ep->ah), 0);
	ep->ah = MADE(create_ah(ep->pd, gid));
	ep->peer_qpn = 0xffffff;
	fill(ep->buffer, 100, seed);
	SUCCEEDS(ep, IBV_WR_SEND, .length = 100);
}

static void expect_message(struct endpoint *ep, uint32_t seed)
{
	CHECK(filled(ep->buffer + COMPLETES(ep, IBV_WC_SUCCESS).wr_id + UD_HEADROOM, 100, seed));
}

TOOL(be_a_member)
{
	struct endpoint *ep = open_member(group(1));

	announce();
	expect_message(ep, 1);
	expect_message(ep, 2);
}

TOOL(reach_a_member)
{
	FILE *remote = MADE(popen("ferry-rsh guest1 exec build/tests/verbs be_a_member", "r"));
	struct endpoint *sender = OPEN(.ud = true);

	EQUAL(fgetc(remote), 'r');
	send_to_group(sender, group(1), 1);
	send_to_group(sender, group(1), 2);
	EQUAL(pclose(remote), 0);
}

TEST(multicast_across_guests)
{
	FILE *remote = MADE(popen("ferry-rsh guest1 exec build/tests/verbs be_a_member", "r"));
	union ibv_gid gid = group(1);
	struct endpoint *stays = open_member(gid), *leaves = open_member(gid);
	struct endpoint *stranger = open_member(group(2)), *sender = OPEN(.ud = true);

	EQUAL(fgetc(remote), 'r');
	/* A second attachment brings no second copy. */
	EQUAL(ibv_attach_mcast(stays->qp, &gid, 0), 0);
	send_to_group(sender, gid, 1);
	expect_message(stays, 1);
	expect_message(leaves, 1);
	EQUAL(ibv_detach_mcast(leaves->qp, &gid, 0), 0);
	send_to_group(sender, gid, 2);
	expect_message(stays, 2);
	CHECK(stays_quiet(leaves) && stays_quiet(stranger));
	EQUAL(pclose(remote), 0);

	EQUAL(ibv_detach_mcast(leaves->qp, &gid, 0), EINVAL);
	EQUAL(ibv_destroy_qp(stays->qp), EBUSY);
	EQUAL(ibv_attach_mcast(OPEN()->qp, &gid, 0), EINVAL);
}

static void join_and_leave(int thread)
{
	struct endpoint *member = OPEN(.ud = true), *sender = OPEN(.ud = true);

	/* The threads share groups, so they may get each other's messages. */
	for (int round = 0; round < rounds(15, 150); round++) {
		union ibv_gid gid = group((thread + round) % 3);

		post_receive(member, 0, PAGE);
		EQUAL(ibv_attach_mcast(member->qp, &gid, 0), 0);
		send_to_group(sender, gid, 1);
		expect_message(member, 1);
		EQUAL(ibv_detach_mcast(member->qp, &gid, 0), 0);
	}
	/* The process's end must detach this one. */
	open_member(group(0));
}

TOOL(multicast_churn)
{
	in_threads(3, join_and_leave);
}
