// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tests of what the RoCE device reports through verbs, sysfs and the `rdma` tool, and of the CQ
 * moderation that it advertises.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`.
 */

#include "raw.h"

#define SYSFS_DIR "/sys/class/infiniband/ferry_0/"

#define CHECK_HAS_BITS(value, bits) EQUAL((value) & (bits), bits)

/*
 * Checks the emulated device's PCI ID, default limits and capabilities.
 * Documentation/reference/roce-device.rst describes the device, whose PCI ID is 1af4:10f0.
 */
static void check_device_attr(const struct ibv_device_attr *attr)
{
	EQUAL(attr->vendor_id, 0x1af4);
	EQUAL(attr->vendor_part_id, 0x10f0);
	CHECK(attr->max_qp >= 16384);
	CHECK(attr->max_mr >= 262144);
	EQUAL(attr->max_sge, 32);
	CHECK(attr->max_srq != 0);
	CHECK(attr->max_mw != 0);
	CHECK(attr->max_mcast_grp != 0);
	CHECK(attr->atomic_cap != IBV_ATOMIC_NONE);
	CHECK_HAS_BITS(attr->device_cap_flags, IBV_DEVICE_XRC | IBV_DEVICE_SRQ_RESIZE);
	CHECK_HAS_BITS(attr->device_cap_flags,
		       IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_MGT_EXTENSIONS);
}

static void check_odp_caps(const struct ibv_device_attr_ex *attr)
{
	const uint32_t message_caps = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_SRQ_RECV;
	const uint32_t rdma_caps =
		IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_ATOMIC;

	CHECK_HAS_BITS(attr->odp_caps.general_caps, IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT);
	CHECK_HAS_BITS(attr->odp_caps.per_transport_caps.rc_odp_caps,
		       message_caps | rdma_caps | IBV_ODP_SUPPORT_RECV);
	CHECK_HAS_BITS(attr->odp_caps.per_transport_caps.ud_odp_caps,
		       message_caps | IBV_ODP_SUPPORT_RECV);
	CHECK_HAS_BITS(attr->xrc_odp_caps, message_caps | rdma_caps);
}

static void check_port(struct ibv_context *context)
{
	struct ibv_port_attr port_attr;
	__be16 pkey;

	EQUAL(ibv_query_port(context, PORT_NUM, &port_attr), 0);
	EQUAL(strcmp(ibv_port_state_str(port_attr.state), "active"), 0);
	EQUAL(port_attr.link_layer, IBV_LINK_LAYER_ETHERNET);
	EQUAL(port_attr.active_mtu, IBV_MTU_4096);
	EQUAL(port_attr.max_msg_sz, 1 << 30);
	EQUAL(ibv_query_pkey(context, PORT_NUM, 0, &pkey), 0);
	/* This is the default P_Key, with full membership. */
	EQUAL(pkey, 0xffff);
}

TEST(roce_device_queries)
{
	struct endpoint *ep = OPEN_ENDPOINT();
	struct ibv_device *device = ep->context->device;
	struct ibv_device_attr_ex attr_ex;
	struct ibv_device_attr attr;

	EQUAL(ibv_query_device(ep->context, &attr), 0);
	EQUAL(ibv_query_device_ex(ep->context, NULL, &attr_ex), 0);
	check_device_attr(&attr);
	check_odp_caps(&attr_ex);

	CHECK(attr.node_guid != 0);
	EQUAL(ibv_get_device_guid(device), attr.node_guid);
	EQUAL(strcmp(ibv_get_device_name(device), "ferry_0"), 0);
	CHECK(strstr(ibv_node_type_str(device->node_type), "channel adapter"));
	CHECK(strstr(ibv_event_type_str(IBV_EVENT_SRQ_LIMIT_REACHED), "SRQ limit"));
	check_port(ep->context);
}

/* The driver gives no context to a provider that was built for another version of the interface. */
TEST(other_interface_versions_are_refused)
{
	struct raw_command valid = raw_alloc_context();
	struct raw_command without_version = valid;
	struct raw_command later_version = valid;

	without_version.driver_request_size = 0;
	EQUAL(raw_run(without_version, NULL), EPROTO);

	ROCE_REQUEST(later_version, context_cmd)->interface_version = FERRY_INTERFACE_VERSION + 1;
	EQUAL(raw_run(later_version, NULL), EPROTO);

	EQUAL(raw_run(valid, NULL), 0);
}

/*
 * Verbs, sysfs and `rdma` agree on the firmware version, and the node description can be changed.
 */
TEST(firmware_and_description)
{
	const int max_node_desc_length = 64;
	struct ibv_context *context = MADE(open_device());
	struct ibv_device_attr attr;

	EQUAL(ibv_query_device(context, &attr), 0);
	EQUAL(shell("grep -cx '%s' " SYSFS_DIR "fw_ver", attr.fw_ver), 1);
	EQUAL(shell("rdma dev | grep -c ' fw %s '", attr.fw_ver), 1);
	EQUAL(shell("grep -cx 'Ferry RoCE' " SYSFS_DIR "node_desc"), 1);

	/* A description of 100 characters is cut short. Reading it adds a newline. */
	EQUAL(shell("printf %%0100d 0 >" SYSFS_DIR "node_desc; wc -c <" SYSFS_DIR "node_desc"),
	      max_node_desc_length + 1);
	write_file(SYSFS_DIR "node_desc", "Ferry RoCE");
	EQUAL(shell("grep -cx 'Ferry RoCE' " SYSFS_DIR "node_desc"), 1);
}

/* Checks that the device has a "cq" or "srq" with the number that `rdma` shows for this process. */
static void check_device_has_shown_number(const char *kind)
{
	long long number = shell("rdma -dd resource show %s pid %d | grep -m1 -o 'drv_.*n [0-9]*'",
				 kind, getpid());

	EQUAL(shell("ferry ctl objects --guest 0 | grep -c '^guest0 %s %#llx '", kind, number), 1);
}

/* `rdma -dd resource show` prints the driver's own details of QPs, MRs, CQs and SRQs. */
TEST(details_of_resources)
{
	const int extra_mrs = 500;
	struct endpoint *pinned = OPEN_ENDPOINT(.depth = 32);
	struct endpoint *on_demand = OPEN_ENDPOINT(.srq = true, .on_demand = true);
	long long matches;

	matches = shell("rdma -dd resource show qp lqpn %u | grep -c 'sq_depth 32 drv_rq_depth 32'",
			pinned->qp->qp_num);
	EQUAL(matches, 1);
	matches = shell("rdma -dd resource show mr lkey %u | grep -c 'memory pinned'",
			pinned->mr->lkey);
	EQUAL(matches, 1);
	matches = shell("rdma -dd resource show mr lkey %u | grep -c 'memory on-demand'",
			on_demand->mr->lkey);
	EQUAL(matches, 1);
	check_device_has_shown_number("cq");
	check_device_has_shown_number("srq");

	/*
	 * The details of this many MRs overflow a netlink message, so ib_core asks the driver again
	 * for the MR that was cut off. Each MR must still be shown once.
	 */
	for (int i = 0; i < extra_mrs; i++)
		MADE(ibv_reg_mr(pinned->pd, pinned->buffer, 1, 0));
	matches = shell("rdma -dd resource show mr pid %d | grep -c 'memory pinned'", getpid());
	/* The 1 is the MR that the endpoint `pinned` has from the start. */
	EQUAL(matches, 1 + extra_mrs);
}

/* Arms the CQ, posts a batch of RDMA writes, and returns the seconds until the completion event. */
static double seconds_until_cq_event(int num_writes)
{
	double start = seconds();
	double elapsed;

	EQUAL(ibv_req_notify_cq(requester->cq, ANY_COMPLETION), 0);
	ibv_wr_start(ibv_qp_to_qp_ex(requester->qp));
	for (int i = 0; i < num_writes; i++)
		add_wr(requester, WR(IBV_WR_RDMA_WRITE, .length = 8, REMOTE_BUFFER(responder)));
	EQUAL(ibv_wr_complete(ibv_qp_to_qp_ex(requester->qp)), 0);
	CHECK(get_cq_event(requester, TIMEOUT_SECONDS));
	elapsed = seconds() - start;

	for (int i = 0; i < num_writes; i++)
		EXPECT_WC(requester, IBV_WC_SUCCESS);
	return elapsed;
}

/* A moderated CQ delays its event until it has cq_count completions, or cq_period has passed. */
TEST(cq_moderation)
{
	enum {
		CQ_COUNT = 4,
		CQ_PERIOD_US = 60000,
	};
	/*
	 * These bounds, in seconds, tell an event that has waited for the period from a prompt one.
	 */
	const double delayed = 0.055;
	const double prompt = 0.05;
	struct ibv_modify_cq_attr attr = {
		.attr_mask = IBV_CQ_ATTR_MODERATE,
		.moderate = { .cq_count = CQ_COUNT, .cq_period = CQ_PERIOD_US },
	};
	struct ibv_device_attr_ex device_attr;

	OPEN_PAIR(.comp_channel = true);
	EQUAL(ibv_query_device_ex(requester->context, NULL, &device_attr), 0);
	CHECK(device_attr.cq_mod_caps.max_cq_count >= CQ_COUNT);
	CHECK(device_attr.cq_mod_caps.max_cq_period >= CQ_PERIOD_US);

	EQUAL(ibv_modify_cq(requester->cq, &attr), 0);
	CHECK(seconds_until_cq_event(CQ_COUNT - 1) >= delayed);
	/* A busy host can delay any event, so it is enough that one try is prompt. */
	EVENTUALLY(seconds_until_cq_event(CQ_COUNT) < prompt);

	/* A period of 0 turns moderation off. */
	attr.moderate.cq_period = 0;
	EQUAL(ibv_modify_cq(requester->cq, &attr), 0);
	EVENTUALLY(seconds_until_cq_event(1) < prompt);
}
