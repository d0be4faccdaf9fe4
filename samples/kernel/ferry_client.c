// SPDX-License-Identifier: GPL-2.0
/*
 * A kernel client that moves data between two machines over SRD, the reliable but unordered
 * transport of AWS EFA, and checks every byte.
 *
 * Load the module on both machines. Write the other machine's GID to the parameter "peer_gid", and
 * the other's "qpn" to "peer_qpn". Then write to "run" on both; that write returns the result.
 * samples/kernel/run.sh does all of this. Both sides take the same steps:
 *
 *  1. Fast-register an MR of scattered pages, and send the peer its address and rkey.
 *  2. Read the peer's MR by RDMA and check the data, then overwrite it by RDMA.
 *  3. Tell the peer of that write with an inline send, and wait for the same from the peer.
 *  4. Invalidate the MR, and check what the peer has written to it.
 *
 * SRD keeps no order, so each send WR is posted only after the one before has completed.
 */

#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/inet.h>
#include <linux/module.h>
#include <linux/scatterlist.h>
#include <rdma/efa_verbs.h>
#include <rdma/ib_verbs.h>

#define PORT_NUM 1
/* Any qkey will do, if both sides use the same. */
#define QKEY 0x46455259
#define QUEUE_DEPTH 8
#define MR_PAGES 5
#define MR_SIZE (MR_PAGES * PAGE_SIZE)
/* The immediate data of the MSG_WRITE_DONE message. Its value is arbitrary. */
#define WRITE_DONE_IMM 0x600dda7a
#define WR_TIMEOUT (30 * HZ)

/* The two messages that each side sends, in their order. */
enum message_type {
	/* Gives the address and rkey of the sender's MR, and the seed of the data in it. */
	MSG_MR_INFO,
	/* Gives the seed of the data that the sender has written to the receiver's MR. */
	MSG_WRITE_DONE,
	NUM_MESSAGES,
};

struct message {
	__be64 remote_addr;
	__be32 rkey;
	/* Selects a test pattern; see pattern_byte(). */
	__be32 seed;
};

/* The coherent DMA memory, which the device reaches through the PD's local_dma_lkey. */
struct dma_buffers {
	struct message send_message;
	struct message recv_messages[NUM_MESSAGES];
	/* The local side of the RDMA read and of the RDMA write. */
	u8 rdma_data[MR_SIZE];
};

/* Lets a thread sleep until a WR has completed, and then read the work completion. */
struct wr_waiter {
	struct ib_cqe cqe;
	struct completion done;
	struct ib_wc wc;
};

struct client {
	struct ib_device *device;
	struct ib_pd *pd;
	struct ib_cq *cq;
	struct ib_qp *qp;
	/* NULL until the exchange is run. */
	struct ib_ah *ah;
	struct ib_mr *mr;
	struct dma_buffers *buffers;
	dma_addr_t buffers_dma;
	struct scatterlist mr_pages[MR_PAGES];
	/* The result of ib_dma_map_sg() for mr_pages, or 0 while they are not mapped. */
	int dma_nents;
	/* The waiters are not on a stack: a WR that timed out still completes, in ib_drain_qp(). */
	struct wr_waiter send_waiter;
	struct wr_waiter recv_waiters[NUM_MESSAGES];
};

/* The module uses one device at most. The lock guards active_client and all that it points to. */
static DEFINE_MUTEX(client_lock);
static struct client *active_client;

static unsigned int qpn;
module_param(qpn, uint, 0444);
MODULE_PARM_DESC(qpn, "This side's QP number (output)");

static unsigned int peer_qpn;
module_param(peer_qpn, uint, 0644);
MODULE_PARM_DESC(peer_qpn, "The peer's QP number");

static char peer_gid[INET6_ADDRSTRLEN];
module_param_string(peer_gid, peer_gid, sizeof(peer_gid), 0644);
MODULE_PARM_DESC(peer_gid, "The peer's GID, written like an IPv6 address");

/* The test pattern is a hash of seed + offset, so adding n to the seed skips n bytes. */
static u8 pattern_byte(u32 seed, size_t offset)
{
	/* About 2^32 divided by the golden ratio. */
	const u32 hash_multiplier = 2654435761U;

	return ((seed + (u32)offset) * hash_multiplier) >> 24;
}

static void fill_pattern(u8 *bytes, size_t length, u32 seed)
{
	for (size_t i = 0; i < length; i++)
		bytes[i] = pattern_byte(seed, i);
}

static int verify_pattern(const u8 *bytes, size_t length, u32 seed)
{
	for (size_t i = 0; i < length; i++)
		if (bytes[i] != pattern_byte(seed, i))
			return -EILSEQ;
	return 0;
}

/* The completion callback of every WR. It runs in softirq context. */
static void wr_done(struct ib_cq *cq, struct ib_wc *wc)
{
	struct wr_waiter *waiter = container_of(wc->wr_cqe, struct wr_waiter, cqe);

	waiter->wc = *wc;
	complete(&waiter->done);
}

static void init_waiter(struct wr_waiter *waiter)
{
	waiter->cqe.done = wr_done;
	init_completion(&waiter->done);
}

/* Sleeps until the waiter's WR has completed. Returns 0 only if the WR succeeded. */
static int wait_for_wr(struct wr_waiter *waiter)
{
	long time_left = wait_for_completion_killable_timeout(&waiter->done, WR_TIMEOUT);

	if (time_left < 0)
		return time_left;
	if (time_left == 0)
		return -ETIMEDOUT;
	if (waiter->wc.status != IB_WC_SUCCESS) {
		pr_err("%s (vendor_err %u)\n", ib_wc_status_msg(waiter->wc.status),
		       waiter->wc.vendor_err);
		return -EIO;
	}
	return 0;
}

/* Returns an SGE for a part of client->buffers. */
static struct ib_sge buffer_sge(struct client *client, void *start, u32 length)
{
	size_t offset = start - (void *)client->buffers;

	return (struct ib_sge){
		.addr = client->buffers_dma + offset,
		.length = length,
		.lkey = client->pd->local_dma_lkey,
	};
}

static int post_send_and_wait(struct client *client, struct ib_send_wr *wr)
{
	int err;

	wr->wr_cqe = &client->send_waiter.cqe;
	/* On EFA, the driver refuses an unsignaled WR, so every WR gets this flag. */
	wr->send_flags |= IB_SEND_SIGNALED;
	err = ib_post_send(client->qp, wr, NULL);
	if (err)
		return err;
	return wait_for_wr(&client->send_waiter);
}

/* Returns a WR with one SGE, addressed to the peer's QP. */
static struct ib_srd_wr wr_to_peer(struct client *client, enum ib_wr_opcode opcode,
				   struct ib_sge *sge)
{
	return (struct ib_srd_wr){
		.wr = { .opcode = opcode, .sg_list = sge, .num_sge = 1 },
		.ah = client->ah,
		.remote_qpn = peer_qpn,
		.remote_qkey = QKEY,
	};
}

/*
 * Creates the AH for the peer. Both sides need one for RDMA in either direction, since EFA serves a
 * read or a write only if the responder has an AH for the requester.
 */
static int create_ah(struct client *client)
{
	struct rdma_ah_attr ah_attr = { .type = rdma_ah_find_type(client->device, PORT_NUM) };
	union ib_gid dgid;
	struct ib_ah *ah;

	if (!in6_pton(peer_gid, -1, dgid.raw, '\n', NULL))
		return -EINVAL;
	rdma_ah_set_port_num(&ah_attr, PORT_NUM);
	/* The flow label, SGID index, hop limit and traffic class are all 0. */
	rdma_ah_set_grh(&ah_attr, &dgid, 0, 0, 0, 0);

	/* EFA creates an AH by an admin command, which sleeps. */
	ah = rdma_create_ah(client->pd, &ah_attr, RDMA_CREATE_AH_SLEEPABLE);
	if (IS_ERR(ah))
		return PTR_ERR(ah);
	client->ah = ah;
	return 0;
}

/* Fills the MR's pages with a pattern, maps them for DMA, and fast-registers them. */
static int register_mr(struct client *client, u32 seed)
{
	struct ib_reg_wr reg_wr = {
		.wr.opcode = IB_WR_REG_MR,
		.mr = client->mr,
		.access = IB_ACCESS_LOCAL_WRITE | IB_ACCESS_REMOTE_READ | IB_ACCESS_REMOTE_WRITE,
	};
	int mr_nents;

	for (int i = 0; i < MR_PAGES; i++)
		fill_pattern(sg_virt(&client->mr_pages[i]), PAGE_SIZE, seed + i * PAGE_SIZE);

	client->dma_nents =
		ib_dma_map_sg(client->device, client->mr_pages, MR_PAGES, DMA_BIDIRECTIONAL);
	if (!client->dma_nents)
		return -ENOMEM;

	mr_nents = ib_map_mr_sg(client->mr, client->mr_pages, client->dma_nents, NULL, PAGE_SIZE);
	if (mr_nents < 0)
		return mr_nents;
	if (mr_nents != client->dma_nents)
		return -EINVAL;

	/*
	 * On other devices a client calls ib_update_fast_reg_key() here, which changes the key's
	 * low byte. On EFA that byte is part of the MR's number, so another field of the key, its
	 * generation, is changed instead.
	 */
	efa_inc_fast_reg_key_gen(client->mr);
	reg_wr.key = client->mr->rkey;
	return post_send_and_wait(client, &reg_wr.wr);
}

static void unmap_mr_pages(struct client *client)
{
	if (client->dma_nents)
		ib_dma_unmap_sg(client->device, client->mr_pages, MR_PAGES, DMA_BIDIRECTIONAL);
	client->dma_nents = 0;
}

/* Sends MSG_MR_INFO, and waits for the peer's. */
static int exchange_mr_info(struct client *client, u32 seed)
{
	struct message *message = &client->buffers->send_message;
	struct ib_sge sge = buffer_sge(client, message, sizeof(*message));
	struct ib_srd_wr send_wr = wr_to_peer(client, IB_WR_SEND, &sge);
	int err;

	message->remote_addr = cpu_to_be64(client->mr->iova);
	message->rkey = cpu_to_be32(client->mr->rkey);
	message->seed = cpu_to_be32(seed);
	err = post_send_and_wait(client, &send_wr.wr);
	if (err)
		return err;
	return wait_for_wr(&client->recv_waiters[MSG_MR_INFO]);
}

/* Runs an RDMA read or write between rdma_data and the whole of the peer's MR. */
static int run_rdma(struct client *client, enum ib_wr_opcode opcode)
{
	const struct message *peer_mr = &client->buffers->recv_messages[MSG_MR_INFO];
	struct ib_sge sge = buffer_sge(client, client->buffers->rdma_data, MR_SIZE);
	struct ib_srd_rdma_wr rdma_wr = {
		.wr = wr_to_peer(client, opcode, &sge),
		.remote_addr = be64_to_cpu(peer_mr->remote_addr),
		.rkey = be32_to_cpu(peer_mr->rkey),
	};

	return post_send_and_wait(client, &rdma_wr.wr.wr);
}

static int read_and_verify_peer_mr(struct client *client)
{
	u32 seed = be32_to_cpu(client->buffers->recv_messages[MSG_MR_INFO].seed);
	int err;

	err = run_rdma(client, IB_WR_RDMA_READ);
	if (err)
		return err;
	return verify_pattern(client->buffers->rdma_data, MR_SIZE, seed);
}

/* Overwrites the peer's MR with a pattern, and then sends MSG_WRITE_DONE. */
static int write_peer_mr(struct client *client, u32 seed)
{
	/* ib_post_send() copies inline data, so the SGE has a kernel address and no lkey. */
	struct message message = { .seed = cpu_to_be32(seed) };
	struct ib_sge sge = { .addr = (uintptr_t)&message, .length = sizeof(message) };
	struct ib_srd_wr send_wr = wr_to_peer(client, IB_WR_SEND_WITH_IMM, &sge);
	int err;

	fill_pattern(client->buffers->rdma_data, MR_SIZE, seed);
	err = run_rdma(client, IB_WR_RDMA_WRITE);
	if (err)
		return err;

	send_wr.wr.send_flags = IB_SEND_INLINE;
	send_wr.wr.ex.imm_data = cpu_to_be32(WRITE_DONE_IMM);
	return post_send_and_wait(client, &send_wr.wr);
}

/* Waits for the peer's MSG_WRITE_DONE, invalidates the MR, and checks what the peer wrote. */
static int invalidate_and_verify_mr(struct client *client)
{
	struct wr_waiter *write_done = &client->recv_waiters[MSG_WRITE_DONE];
	struct ib_send_wr invalidate_wr = {
		.opcode = IB_WR_LOCAL_INV,
		.ex.invalidate_rkey = client->mr->rkey,
	};
	u32 seed;
	int err;

	err = wait_for_wr(write_done);
	if (err)
		return err;

	/* Once the rkey is invalid, the peer cannot change the data while it is checked. */
	err = post_send_and_wait(client, &invalidate_wr);
	if (err)
		return err;

	if (!(write_done->wc.wc_flags & IB_WC_WITH_IMM) ||
	    be32_to_cpu(write_done->wc.ex.imm_data) != WRITE_DONE_IMM)
		return -EPROTO;

	unmap_mr_pages(client);
	seed = be32_to_cpu(client->buffers->recv_messages[MSG_WRITE_DONE].seed);
	for (int i = 0; i < MR_PAGES; i++) {
		const u8 *page = sg_virt(&client->mr_pages[i]);

		err = verify_pattern(page, PAGE_SIZE, seed + i * PAGE_SIZE);
		if (err)
			return err;
	}
	return 0;
}

/* Takes the steps that the top of this file lists. */
static int run_exchange(struct client *client)
{
	u32 mr_seed = get_random_u32();
	u32 write_seed = ~mr_seed;
	int err;

	err = create_ah(client);
	if (err)
		return err;
	err = register_mr(client, mr_seed);
	if (err)
		return err;
	err = exchange_mr_info(client, mr_seed);
	if (err)
		return err;
	err = read_and_verify_peer_mr(client);
	if (err)
		return err;
	err = write_peer_mr(client, write_seed);
	if (err)
		return err;
	return invalidate_and_verify_mr(client);
}

/* Handles a write to the parameter "run". */
static int run_param_set(const char *value, const struct kernel_param *param)
{
	int err;

	guard(mutex)(&client_lock);
	if (!active_client)
		return -ENODEV;
	if (active_client->ah)
		return -EALREADY;

	err = run_exchange(active_client);
	if (err)
		pr_err("failed: %pe\n", ERR_PTR(err));
	else
		pr_info("verified %lu bytes read and %lu written\n", MR_SIZE, MR_SIZE);
	return err;
}

static const struct kernel_param_ops run_param_ops = { .set = run_param_set };
module_param_cb(run, &run_param_ops, NULL, 0200);
MODULE_PARM_DESC(run, "Write anything to run the exchange, once");

/* An SRD QP goes through its states as a UD QP does: it needs to know nothing of its peers. */
static int move_qp_to_rts(struct ib_qp *qp)
{
	struct ib_qp_attr attr = { .port_num = PORT_NUM, .qkey = QKEY };
	int err;

	attr.qp_state = IB_QPS_INIT;
	err = ib_modify_qp(qp, &attr, IB_QP_STATE | IB_QP_PKEY_INDEX | IB_QP_PORT | IB_QP_QKEY);
	if (err)
		return err;

	attr.qp_state = IB_QPS_RTR;
	err = ib_modify_qp(qp, &attr, IB_QP_STATE);
	if (err)
		return err;

	attr.qp_state = IB_QPS_RTS;
	return ib_modify_qp(qp, &attr, IB_QP_STATE | IB_QP_SQ_PSN);
}

/* Posts one receive for each message that the peer will send. */
static int post_recvs(struct client *client)
{
	for (int i = 0; i < NUM_MESSAGES; i++) {
		struct message *message = &client->buffers->recv_messages[i];
		struct wr_waiter *waiter = &client->recv_waiters[i];
		struct ib_sge sge = buffer_sge(client, message, sizeof(*message));
		struct ib_recv_wr wr = { .wr_cqe = &waiter->cqe, .sg_list = &sge, .num_sge = 1 };
		int err;

		init_waiter(waiter);
		err = ib_post_recv(client->qp, &wr, NULL);
		if (err)
			return err;
	}
	return 0;
}

static int alloc_memory(struct client *client)
{
	sg_init_table(client->mr_pages, MR_PAGES);
	for (int i = 0; i < MR_PAGES; i++) {
		struct page *page = alloc_page(GFP_KERNEL);

		if (!page)
			return -ENOMEM;
		sg_set_page(&client->mr_pages[i], page, PAGE_SIZE, 0);
	}

	client->buffers = dma_alloc_coherent(client->device->dma_device, sizeof(*client->buffers),
					     &client->buffers_dma, GFP_KERNEL);
	if (!client->buffers)
		return -ENOMEM;
	return 0;
}

/* Creates all that does not depend on the peer. After a failure, client_free() cleans up. */
static int client_init(struct client *client)
{
	struct ib_qp_init_attr init_attr = {
		.qp_type = EFA_QPT_SRD,
		.sq_sig_type = IB_SIGNAL_REQ_WR,
		.cap.max_send_wr = QUEUE_DEPTH,
		.cap.max_recv_wr = QUEUE_DEPTH,
		.cap.max_send_sge = 1,
		.cap.max_recv_sge = 1,
		.cap.max_inline_data = sizeof(struct message),
	};
	int err;

	init_waiter(&client->send_waiter);
	err = alloc_memory(client);
	if (err)
		return err;

	client->pd = ib_alloc_pd(client->device, 0);
	if (IS_ERR(client->pd))
		return PTR_ERR(client->pd);

	client->mr = ib_alloc_mr(client->pd, IB_MR_TYPE_MEM_REG, MR_PAGES);
	if (IS_ERR(client->mr))
		return PTR_ERR(client->mr);

	/* The CQ has room for both queues' completions, and uses completion vector 0. */
	client->cq = ib_alloc_cq(client->device, client, 2 * QUEUE_DEPTH, 0, IB_POLL_SOFTIRQ);
	if (IS_ERR(client->cq))
		return PTR_ERR(client->cq);

	init_attr.send_cq = client->cq;
	init_attr.recv_cq = client->cq;
	client->qp = ib_create_qp(client->pd, &init_attr);
	if (IS_ERR(client->qp))
		return PTR_ERR(client->qp);

	err = move_qp_to_rts(client->qp);
	if (err)
		return err;
	return post_recvs(client);
}

/* Frees the client, with as much as client_init() and run_exchange() have created. */
static void client_free(struct client *client)
{
	if (!IS_ERR_OR_NULL(client->qp)) {
		ib_drain_qp(client->qp);
		ib_destroy_qp(client->qp);
	}
	if (!IS_ERR_OR_NULL(client->cq))
		ib_free_cq(client->cq);
	if (client->ah)
		rdma_destroy_ah(client->ah, RDMA_DESTROY_AH_SLEEPABLE);
	if (!IS_ERR_OR_NULL(client->mr))
		ib_dereg_mr(client->mr);
	if (!IS_ERR_OR_NULL(client->pd))
		ib_dealloc_pd(client->pd);
	if (client->buffers)
		dma_free_coherent(client->device->dma_device, sizeof(*client->buffers),
				  client->buffers, client->buffers_dma);
	unmap_mr_pages(client);
	for (int i = 0; i < MR_PAGES; i++) {
		struct page *page = sg_page(&client->mr_pages[i]);

		if (page)
			__free_page(page);
	}
	kfree(client);
}

/*
 * Accepts the first EFA device. ib_core calls this function for every RDMA device, and later
 * calls client_remove() only for a device for which this function has returned 0.
 */
static int client_add(struct ib_device *device)
{
	struct client *client;
	int err;

	guard(mutex)(&client_lock);
	if (active_client || device->ops.driver_id != RDMA_DRIVER_EFA)
		return -EOPNOTSUPP;

	client = kzalloc(sizeof(*client), GFP_KERNEL);
	if (!client)
		return -ENOMEM;
	client->device = device;
	err = client_init(client);
	if (err) {
		pr_err("cannot use %s: %pe\n", dev_name(&device->dev), ERR_PTR(err));
		client_free(client);
		return err;
	}
	qpn = client->qp->qp_num;
	active_client = client;
	return 0;
}

static void client_remove(struct ib_device *device, void *client_data)
{
	guard(mutex)(&client_lock);
	client_free(active_client);
	active_client = NULL;
}

static struct ib_client ferry_client = {
	.name = KBUILD_MODNAME,
	.add = client_add,
	.remove = client_remove,
};

static int __init ferry_client_init(void)
{
	return ib_register_client(&ferry_client);
}
module_init(ferry_client_init);

static void __exit ferry_client_exit(void)
{
	ib_unregister_client(&ferry_client);
}
module_exit(ferry_client_exit);

MODULE_DESCRIPTION("Sample kernel client of SRD on EFA");
MODULE_LICENSE("GPL");
