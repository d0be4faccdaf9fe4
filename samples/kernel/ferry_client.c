// SPDX-License-Identifier: GPL-2.0
/*
 * A kernel client that moves verified data between two machines over SRD.
 *
 * Load it on both. Give each the other's GID and "qpn" as "peer_gid" and "peer_qpn", then write to
 * "run" on both; the write returns the result. run.sh does all that. Both sides do the same:
 *
 *  1. Fast-register a region of scattered pages, and send the peer its address and key.
 *  2. Read the peer's region and check it, then overwrite it.
 *  3. Say so with an inline send. When the peer has said so too, check what it wrote.
 *  4. Invalidate the region.
 *
 * SRD keeps no order, so each step waits for the completion of the one before.
 */

#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/inet.h>
#include <linux/module.h>
#include <linux/scatterlist.h>
#include <rdma/efa_verbs.h>
#include <rdma/ib_verbs.h>

#define PORT 1
#define QKEY 0x46455259
#define QUEUE_DEPTH 8
#define REGION_PAGES 5
#define REGION_SIZE (REGION_PAGES * PAGE_SIZE)
#define FINISHED 0x600dda7a
#define TIMEOUT (30 * HZ)

struct message {
	__be64 address;
	__be32 rkey;
	/* Of the pattern that the region holds, or has been given. */
	__be32 seed;
};

/* All that the device reaches through the PD's local_dma_lkey. */
struct buffers {
	struct message outbox;
	struct message inbox[2];
	u8 staging[REGION_SIZE];
};

struct request {
	struct ib_cqe cqe;
	struct completion done;
	struct ib_wc wc;
};

struct client {
	struct ib_device *device;
	struct ib_pd *pd;
	struct ib_cq *cq;
	struct ib_qp *qp;
	struct ib_ah *ah;
	struct ib_mr *mr;
	struct buffers *buffers;
	dma_addr_t buffers_dma;
	struct scatterlist pages[REGION_PAGES];
	int mapped;
	/* Not on the stack: a request that has timed out still completes, in the drain. */
	struct request send;
	struct request recv[2];
};

static DEFINE_MUTEX(client_lock);
static struct client *the_client;

static unsigned int qpn;
module_param(qpn, uint, 0444);
MODULE_PARM_DESC(qpn, "This side's QP number (output)");

static unsigned int peer_qpn;
module_param(peer_qpn, uint, 0644);
MODULE_PARM_DESC(peer_qpn, "The peer's QP number");

static char peer_gid[48];
module_param_string(peer_gid, peer_gid, sizeof(peer_gid), 0644);
MODULE_PARM_DESC(peer_gid, "The peer's GID, written like an IPv6 address");

static u8 pattern(u32 seed, size_t offset)
{
	return ((seed + (u32)offset) * 2654435761U) >> 24;
}

static void fill(u8 *bytes, size_t length, u32 seed)
{
	for (size_t i = 0; i < length; i++)
		bytes[i] = pattern(seed, i);
}

static int verify(const u8 *bytes, size_t length, u32 seed)
{
	for (size_t i = 0; i < length; i++)
		if (bytes[i] != pattern(seed, i))
			return -EILSEQ;
	return 0;
}

static void request_done(struct ib_cq *cq, struct ib_wc *wc)
{
	struct request *request = container_of(wc->wr_cqe, struct request, cqe);

	request->wc = *wc;
	complete(&request->done);
}

static void request_init(struct request *request)
{
	request->cqe.done = request_done;
	init_completion(&request->done);
}

static int request_wait(struct request *request)
{
	long left = wait_for_completion_killable_timeout(&request->done, TIMEOUT);

	if (left <= 0)
		return left ?: -ETIMEDOUT;
	if (request->wc.status == IB_WC_SUCCESS)
		return 0;
	pr_err("%s (vendor_err %u)\n", ib_wc_status_msg(request->wc.status),
	       request->wc.vendor_err);
	return -EIO;
}

static struct ib_sge local_sge(struct client *c, void *start, u32 length)
{
	return (struct ib_sge){
		.addr = c->buffers_dma + (start - (void *)c->buffers),
		.length = length,
		.lkey = c->pd->local_dma_lkey,
	};
}

/* Posts a request and waits for it. The driver refuses any that is not signaled. */
static int execute(struct client *c, struct ib_send_wr *wr)
{
	wr->wr_cqe = &c->send.cqe;
	wr->send_flags |= IB_SEND_SIGNALED;
	return ib_post_send(c->qp, wr, NULL) ?: request_wait(&c->send);
}

static struct ib_srd_wr to_peer(struct client *c, enum ib_wr_opcode opcode, struct ib_sge *sge)
{
	return (struct ib_srd_wr){
		.wr = { .opcode = opcode, .sg_list = sge, .num_sge = 1 },
		.ah = c->ah,
		.remote_qpn = peer_qpn,
		.remote_qkey = QKEY,
	};
}

/* The peer's device also wants a handle that points back here before it serves our RDMA. */
static int create_ah(struct client *c)
{
	struct rdma_ah_attr attr = { .type = rdma_ah_find_type(c->device, PORT) };
	union ib_gid gid;
	struct ib_ah *ah;

	if (!in6_pton(peer_gid, -1, gid.raw, '\n', NULL))
		return -EINVAL;
	rdma_ah_set_port_num(&attr, PORT);
	rdma_ah_set_grh(&attr, &gid, 0, 0, 0, 0);
	/* A handle takes an admin command, so it cannot be made in atomic context. */
	ah = rdma_create_ah(c->pd, &attr, RDMA_CREATE_AH_SLEEPABLE);
	if (IS_ERR(ah))
		return PTR_ERR(ah);
	c->ah = ah;
	return 0;
}

static int register_region(struct client *c, u32 seed)
{
	struct ib_reg_wr reg = {
		.wr.opcode = IB_WR_REG_MR,
		.mr = c->mr,
		.access = IB_ACCESS_LOCAL_WRITE | IB_ACCESS_REMOTE_READ | IB_ACCESS_REMOTE_WRITE,
	};
	int count;

	for (int i = 0; i < REGION_PAGES; i++)
		fill(sg_virt(&c->pages[i]), PAGE_SIZE, seed + i * PAGE_SIZE);
	c->mapped = ib_dma_map_sg(c->device, c->pages, REGION_PAGES, DMA_BIDIRECTIONAL);
	if (!c->mapped)
		return -ENOMEM;
	count = ib_map_mr_sg(c->mr, c->pages, c->mapped, NULL, PAGE_SIZE);
	if (count != c->mapped)
		return count < 0 ? count : -EINVAL;

	/* The low byte of a key is part of the MR's number, so ib_update_fast_reg_key() fails. */
	efa_inc_fast_reg_key_gen(c->mr);
	reg.key = c->mr->rkey;
	return execute(c, &reg.wr);
}

static void unmap_region(struct client *c)
{
	if (c->mapped)
		ib_dma_unmap_sg(c->device, c->pages, REGION_PAGES, DMA_BIDIRECTIONAL);
	c->mapped = 0;
}

static int exchange_offers(struct client *c, u32 seed)
{
	struct message *offer = &c->buffers->outbox;
	struct ib_sge sge = local_sge(c, offer, sizeof(*offer));
	struct ib_srd_wr send = to_peer(c, IB_WR_SEND, &sge);

	offer->address = cpu_to_be64(c->mr->iova);
	offer->rkey = cpu_to_be32(c->mr->rkey);
	offer->seed = cpu_to_be32(seed);
	return execute(c, &send.wr) ?: request_wait(&c->recv[0]);
}

static int transfer(struct client *c, enum ib_wr_opcode opcode)
{
	const struct message *offer = &c->buffers->inbox[0];
	struct ib_sge sge = local_sge(c, c->buffers->staging, REGION_SIZE);
	struct ib_srd_rdma_wr rdma = {
		.wr = to_peer(c, opcode, &sge),
		.remote_addr = be64_to_cpu(offer->address),
		.rkey = be32_to_cpu(offer->rkey),
	};

	return execute(c, &rdma.wr.wr);
}

static int read_peer(struct client *c)
{
	u32 seed = be32_to_cpu(c->buffers->inbox[0].seed);

	return transfer(c, IB_WR_RDMA_READ) ?: verify(c->buffers->staging, REGION_SIZE, seed);
}

static int write_peer(struct client *c, u32 seed)
{
	/* Inline data is copied by the post, from a kernel address and without a key. */
	struct message notice = { .seed = cpu_to_be32(seed) };
	struct ib_sge sge = { .addr = (uintptr_t)&notice, .length = sizeof(notice) };
	struct ib_srd_wr send = to_peer(c, IB_WR_SEND_WITH_IMM, &sge);

	send.wr.send_flags = IB_SEND_INLINE;
	send.wr.ex.imm_data = cpu_to_be32(FINISHED);
	fill(c->buffers->staging, REGION_SIZE, seed);
	return transfer(c, IB_WR_RDMA_WRITE) ?: execute(c, &send.wr);
}

static int check_region(struct client *c)
{
	struct ib_send_wr invalidate = {
		.opcode = IB_WR_LOCAL_INV,
		.ex.invalidate_rkey = c->mr->rkey,
	};
	const struct ib_wc *wc = &c->recv[1].wc;
	u32 seed;
	int err;

	err = request_wait(&c->recv[1]) ?: execute(c, &invalidate);
	if (err)
		return err;
	if (!(wc->wc_flags & IB_WC_WITH_IMM) || be32_to_cpu(wc->ex.imm_data) != FINISHED)
		return -EPROTO;

	/* With the key gone, the peer can no longer change what is checked. */
	unmap_region(c);
	seed = be32_to_cpu(c->buffers->inbox[1].seed);
	for (int i = 0; i < REGION_PAGES && !err; i++)
		err = verify(sg_virt(&c->pages[i]), PAGE_SIZE, seed + i * PAGE_SIZE);
	return err;
}

static int run_set(const char *value, const struct kernel_param *param)
{
	u32 seed = get_random_u32();
	struct client *c;
	int err;

	guard(mutex)(&client_lock);
	c = the_client;
	if (!c)
		return -ENODEV;
	if (c->ah)
		return -EALREADY;

	err = create_ah(c);
	err = err ?: register_region(c, seed);
	err = err ?: exchange_offers(c, seed);
	err = err ?: read_peer(c);
	err = err ?: write_peer(c, ~seed);
	err = err ?: check_region(c);
	if (err)
		pr_err("failed: %pe\n", ERR_PTR(err));
	else
		pr_info("verified %lu bytes read and %lu written\n", REGION_SIZE, REGION_SIZE);
	return err;
}

static const struct kernel_param_ops run_ops = { .set = run_set };
module_param_cb(run, &run_ops, NULL, 0200);
MODULE_PARM_DESC(run, "Write anything to run the exchange, once");

static int start_qp(struct client *c)
{
	static const int masks[] = {
		[IB_QPS_INIT] = IB_QP_PKEY_INDEX | IB_QP_PORT | IB_QP_QKEY,
		[IB_QPS_RTS] = IB_QP_SQ_PSN,
	};
	struct ib_qp_attr attr = { .port_num = PORT, .qkey = QKEY };
	int err = 0;

	for (attr.qp_state = IB_QPS_INIT; attr.qp_state <= IB_QPS_RTS && !err; attr.qp_state++)
		err = ib_modify_qp(c->qp, &attr, IB_QP_STATE | masks[attr.qp_state]);

	for (int i = 0; i < ARRAY_SIZE(c->recv) && !err; i++) {
		struct ib_sge sge = local_sge(c, &c->buffers->inbox[i], sizeof(struct message));
		struct ib_recv_wr wr = { .wr_cqe = &c->recv[i].cqe, .sg_list = &sge, .num_sge = 1 };

		request_init(&c->recv[i]);
		err = ib_post_recv(c->qp, &wr, NULL);
	}
	return err;
}

static int client_open(struct client *c)
{
	struct ib_qp_init_attr init = {
		.qp_type = EFA_QPT_SRD,
		.sq_sig_type = IB_SIGNAL_REQ_WR,
		.cap.max_send_wr = QUEUE_DEPTH,
		.cap.max_recv_wr = QUEUE_DEPTH,
		.cap.max_send_sge = 1,
		.cap.max_recv_sge = 1,
		.cap.max_inline_data = sizeof(struct message),
	};

	request_init(&c->send);
	sg_init_table(c->pages, REGION_PAGES);
	for (int i = 0; i < REGION_PAGES; i++) {
		struct page *page = alloc_page(GFP_KERNEL);

		if (!page)
			return -ENOMEM;
		sg_set_page(&c->pages[i], page, PAGE_SIZE, 0);
	}
	c->buffers = dma_alloc_coherent(c->device->dma_device, sizeof(*c->buffers), &c->buffers_dma,
					GFP_KERNEL);
	if (!c->buffers)
		return -ENOMEM;

	c->pd = ib_alloc_pd(c->device, 0);
	if (IS_ERR(c->pd))
		return PTR_ERR(c->pd);
	c->mr = ib_alloc_mr(c->pd, IB_MR_TYPE_MEM_REG, REGION_PAGES);
	if (IS_ERR(c->mr))
		return PTR_ERR(c->mr);
	c->cq = ib_alloc_cq(c->device, c, 2 * QUEUE_DEPTH, 0, IB_POLL_SOFTIRQ);
	if (IS_ERR(c->cq))
		return PTR_ERR(c->cq);
	init.send_cq = c->cq;
	init.recv_cq = c->cq;
	c->qp = ib_create_qp(c->pd, &init);
	return PTR_ERR_OR_ZERO(c->qp) ?: start_qp(c);
}

/* Undoes as much as client_open() and a run have done. */
static void client_free(struct client *c)
{
	if (!IS_ERR_OR_NULL(c->qp)) {
		ib_drain_qp(c->qp);
		ib_destroy_qp(c->qp);
	}
	if (!IS_ERR_OR_NULL(c->cq))
		ib_free_cq(c->cq);
	if (c->ah)
		rdma_destroy_ah(c->ah, RDMA_DESTROY_AH_SLEEPABLE);
	if (!IS_ERR_OR_NULL(c->mr))
		ib_dereg_mr(c->mr);
	if (!IS_ERR_OR_NULL(c->pd))
		ib_dealloc_pd(c->pd);
	if (c->buffers)
		dma_free_coherent(c->device->dma_device, sizeof(*c->buffers), c->buffers,
				  c->buffers_dma);
	unmap_region(c);
	for (int i = 0; i < REGION_PAGES && sg_page(&c->pages[i]); i++)
		__free_page(sg_page(&c->pages[i]));
	kfree(c);
}

/* Takes the first EFA. The core calls client_remove() only for a device that was taken. */
static int client_add(struct ib_device *device)
{
	struct client *c;
	int err;

	guard(mutex)(&client_lock);
	if (the_client || device->ops.driver_id != RDMA_DRIVER_EFA)
		return -EOPNOTSUPP;
	c = kzalloc(sizeof(*c), GFP_KERNEL);
	if (!c)
		return -ENOMEM;
	c->device = device;
	err = client_open(c);
	if (err) {
		pr_err("cannot use %s: %pe\n", dev_name(&device->dev), ERR_PTR(err));
		client_free(c);
		return err;
	}
	qpn = c->qp->qp_num;
	the_client = c;
	return 0;
}

static void client_remove(struct ib_device *device, void *data)
{
	guard(mutex)(&client_lock);
	client_free(the_client);
	the_client = NULL;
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
