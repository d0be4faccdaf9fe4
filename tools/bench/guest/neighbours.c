// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

/*
 * Measures whether busy NICs slow down the other NICs of the same emulator process. One guest has
 * four EFAs. The latency of small sends from the first to the second is measured twice: alone, and
 * beside a steady stream of large RDMA writes from the third to the fourth.
 */
#include "bench.h"

#include <infiniband/efadv.h>

/* An EFA has only one GID. */
#define GID_INDEX 0
/* The Q_Key and the queues' depth are arbitrary. */
#define QKEY 1
#define QP_DEPTH 16
#define SEND_LENGTH 64
#define WRITE_LENGTH (16 * MIB)
#define SENDS_PER_SAMPLE 20000

/* An SRD QP on a NIC of its own, with all that it needs to reach its peer. */
struct endpoint {
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	struct ibv_ah *peer_ah;
	struct endpoint *peer;
};

static void open_endpoint(struct endpoint *endpoint, struct ibv_device *nic, size_t mr_length)
{
	struct ibv_context *nic_context = CHECK_PTR(ibv_open_device(nic));
	struct ibv_pd *nic_pd = CHECK_PTR(ibv_alloc_pd(nic_context));
	struct ibv_cq *nic_cq = CHECK_PTR(ibv_create_cq(nic_context, 2 * QP_DEPTH, NULL, NULL, 0));
	struct efadv_qp_init_attr efa_attr = { .driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD };
	struct ibv_qp_init_attr_ex attr = {
		.qp_type = IBV_QPT_DRIVER,
		.send_cq = nic_cq,
		.recv_cq = nic_cq,
		.cap.max_send_wr = QP_DEPTH,
		.cap.max_recv_wr = QP_DEPTH,
		.cap.max_send_sge = 1,
		.cap.max_recv_sge = 1,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = nic_pd,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE,
	};
	void *buffer = alloc_populated(mr_length);

	endpoint->cq = nic_cq;
	endpoint->qp =
		CHECK_PTR(efadv_create_qp_ex(nic_context, &attr, &efa_attr, sizeof(efa_attr)));
	endpoint->mr = CHECK_PTR(ibv_reg_mr(nic_pd, buffer, mr_length, MR_ACCESS));
	datagram_qp_to_rts(endpoint->qp, QKEY);
}

static void set_peer(struct endpoint *endpoint, struct endpoint *peer)
{
	struct ibv_ah_attr attr = { .is_global = 1, .port_num = PORT_NUM };

	CHECK_ZERO(ibv_query_gid(peer->qp->context, PORT_NUM, GID_INDEX, &attr.grh.dgid));
	endpoint->peer_ah = CHECK_PTR(ibv_create_ah(endpoint->qp->pd, &attr));
	endpoint->peer = peer;
}

/* Opens an endpoint on each of the two devices in @nics, and makes them each other's peers. */
static void open_pair(struct endpoint pair[2], struct ibv_device *nics[2], size_t mr_length)
{
	open_endpoint(&pair[0], CHECK_PTR(nics[0]), mr_length);
	open_endpoint(&pair[1], CHECK_PTR(nics[1]), mr_length);
	set_peer(&pair[0], &pair[1]);
	set_peer(&pair[1], &pair[0]);
}

/* Posts a signaled IBV_WR_SEND or IBV_WR_RDMA_WRITE of the endpoint's whole MR to its peer. */
static void post_to_peer(struct endpoint *endpoint, enum ibv_wr_opcode opcode)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(endpoint->qp);
	struct endpoint *peer = endpoint->peer;
	struct ibv_mr *mr = endpoint->mr;

	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	if (opcode == IBV_WR_RDMA_WRITE)
		ibv_wr_rdma_write(qp, peer->mr->rkey, (uintptr_t)peer->mr->addr);
	else
		ibv_wr_send(qp);
	ibv_wr_set_sge(qp, mr->lkey, (uintptr_t)mr->addr, mr->length);
	ibv_wr_set_ud_addr(qp, endpoint->peer_ah, peer->qp->qp_num, QKEY);
	CHECK_ZERO(ibv_wr_complete(qp));
}

/* Polls for one completion, and returns whether there was one. Exits if it is an error. */
static bool poll_once(struct endpoint *endpoint)
{
	struct ibv_wc wc;
	int count = ibv_poll_cq(endpoint->cq, 1, &wc);

	if (count < 0)
		errx(1, "ibv_poll_cq failed");
	if (count == 0)
		return false;
	if (wc.status != IBV_WC_SUCCESS)
		errx(1, "a WR failed: %s", ibv_wc_status_str(wc.status));
	return true;
}

static void wait_for_completion(struct endpoint *endpoint)
{
	while (!poll_once(endpoint))
		continue;
}

/*
 * Returns the median microseconds from posting a send on @sender to the completion of its receive.
 * Unless @writer is NULL, each of its completed RDMA writes is replaced by a new one between sends.
 */
static double time_sends(struct endpoint *sender, struct endpoint *writer)
{
	static double latencies[SENDS_PER_SAMPLE];
	struct endpoint *receiver = sender->peer;
	struct ibv_sge sge = {
		.addr = (uintptr_t)receiver->mr->addr,
		.length = SEND_LENGTH,
		.lkey = receiver->mr->lkey,
	};
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 };
	struct ibv_recv_wr *bad_wr;

	for (int i = 0; i < SENDS_PER_SAMPLE; i++) {
		double start;

		CHECK_ZERO(ibv_post_recv(receiver->qp, &wr, &bad_wr));
		start = now_us();
		post_to_peer(sender, IBV_WR_SEND);
		wait_for_completion(receiver);
		latencies[i] = now_us() - start;

		wait_for_completion(sender);
		while (writer && poll_once(writer))
			post_to_peer(writer, IBV_WR_RDMA_WRITE);
	}
	return median(latencies, SENDS_PER_SAMPLE);
}

void measure_busy_neighbours(void)
{
	struct ibv_device **nics = CHECK_PTR(ibv_get_device_list(NULL));
	struct endpoint senders[2];
	struct endpoint writers[2];

	/* The sends use NICs 0 and 1, and the RDMA writes use NICs 2 and 3. */
	open_pair(senders, &nics[0], SEND_LENGTH);
	open_pair(writers, &nics[2], WRITE_LENGTH);
	printf("alone %f\n", time_sends(&senders[0], NULL));

	/* Fills the writer's send queue, which time_sends() then keeps full. */
	for (int i = 0; i < QP_DEPTH; i++)
		post_to_peer(&writers[0], IBV_WR_RDMA_WRITE);
	printf("beside %f\n", time_sends(&senders[0], &writers[0]));
}
