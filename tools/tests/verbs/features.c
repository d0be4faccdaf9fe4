// SPDX-License-Identifier: GPL-2.0
/* All that libefa can ask for, each checked by its effect. */

#include "endpoint.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/udmabuf.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/wait.h>

TEST(send_write_and_read)
{
	long long refused = counter("admin_failures");

	expect_working_device();
	/* The device refuses a command with a reserved bit set. */
	EQUAL(counter("admin_failures"), refused);
}

TEST(device_queries)
{
	struct endpoint *ep = OPEN();
	struct ibv_device_attr_ex device;
	struct efadv_device_attr efa;
	struct ibv_port_attr port;
	__be16 pkey;

	EQUAL(ibv_query_device_ex(ep->context, NULL, &device), 0);
	EQUAL(device.orig_attr.vendor_id, 0x1d0f);
	EQUAL(device.orig_attr.max_qp, 256);
	EQUAL(ibv_get_device_guid(ep->context->device), ep->gid.global.interface_id);
	CHECK(!strcmp(ibv_get_device_name(ep->context->device), "efa_0"));
	CHECK(!strcmp(ibv_node_type_str(ep->context->device->node_type), "unspecified"));
	EQUAL(ibv_query_port(ep->context, 1, &port), 0);
	CHECK(!strcmp(ibv_port_state_str(port.state), "active"));
	EQUAL(port.max_msg_sz, 8928);
	EQUAL(ibv_query_pkey(ep->context, 1, 0, &pkey), 0);
	EQUAL(pkey, 0xffff);
	EQUAL(efadv_query_device(ep->context, &efa, sizeof(efa)), 0);
	EQUAL(efa.inline_buf_size, 32);
	EQUAL(efa.max_rdma_size, 1 << 30);
	EQUAL(efa.device_caps,
	      EFADV_DEVICE_ATTR_CAPS_RDMA_READ | EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE |
		      EFADV_DEVICE_ATTR_CAPS_RNR_RETRY | EFADV_DEVICE_ATTR_CAPS_CQ_WITH_SGID |
		      EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV);
}

TEST(query_qp)
{
	struct endpoint *ep = OPEN(.limit_rnr = true, .rnr_retry = 3);
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	EQUAL(ibv_query_qp(ep->qp, &attr,
			   IBV_QP_STATE | IBV_QP_QKEY | IBV_QP_RNR_RETRY | IBV_QP_CAP, &init),
	      0);
	EQUAL(attr.qp_state, IBV_QPS_RTS);
	EQUAL(attr.qkey, QKEY);
	EQUAL(attr.rnr_retry, 3);
	EQUAL(attr.cap.max_send_wr, 64);
	EQUAL(init.cap.max_recv_sge, 3);
}

TEST(query_mr)
{
	struct efadv_mr_attr attr;

	memset(&attr, 0xff, sizeof(attr));
	EQUAL(efadv_query_mr(OPEN()->mr, &attr, sizeof(attr)), 0);
	EQUAL(attr.ic_id_validity, 7);
	EQUAL(attr.recv_ic_id | attr.rdma_read_ic_id | attr.rdma_recv_ic_id, 0);
}

TEST(inline_and_scattered)
{
	struct endpoint *from = OPEN(), *to = OPEN();
	uint8_t message[32];
	struct ibv_sge gather[] = { { (uintptr_t)message, 20, 0 },
				    { (uintptr_t)message + 20, 12, 0 } };
	struct ibv_sge scatter[3];
	struct ibv_recv_wr recv = { .sg_list = scatter, .num_sge = 3 }, *bad_recv;
	struct ibv_send_wr *bad_send;
	struct ibv_send_wr send = {
		.sg_list = gather,
		.num_sge = 2,
		.opcode = IBV_WR_SEND,
		.send_flags = IBV_SEND_INLINE,
		.wr.ud = { from->ah, to->qp->qp_num, QKEY },
	};

	fill(message, sizeof(message), 1);
	EQUAL(ibv_post_send(from->qp, &send, &bad_send), 0);
	memset(message, 0, sizeof(message));
	for (int i = 0; i < 3; i++)
		scatter[i] = (struct ibv_sge){ (uintptr_t)to->buffer + 100 * i, 11, to->mr->lkey };
	EQUAL(ibv_post_recv(to->qp, &recv, &bad_recv), 0);
	EQUAL(next_completion(to).byte_len, 32);
	for (int i = 0; i < 32; i++)
		message[i] = to->buffer[i / 11 * 100 + i % 11];
	CHECK(filled(message, sizeof(message), 1) && !to->buffer[11] && !to->buffer[210]);
}

TEST(immediate_data)
{
	struct endpoint *from = OPEN(.size = 1 << 20), *to = OPEN(.size = 1 << 20);
	struct ibv_wc wc;

	join(from, to);
	post_receive(to, 0, 8);
	EQUAL(OUTCOME(from, IBV_WR_SEND_WITH_IMM, .immediate = 0x01020304), 0);
	wc = next_completion(to);
	CHECK(wc.opcode == IBV_WC_RECV && wc.wc_flags & IBV_WC_WITH_IMM &&
	      wc.src_qp == from->qp->qp_num);
	EQUAL(ntohl(wc.imm_data), 0x01020304);

	post_receive(to, 5, 0);
	fill(from->buffer, 1 << 20, 2);
	EQUAL(OUTCOME(from, IBV_WR_RDMA_WRITE_WITH_IMM, .length = 1 << 20, .immediate = 9,
		      REMOTE(to)),
	      0);
	wc = next_completion(to);
	CHECK(wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM && wc.wr_id == 5 && ntohl(wc.imm_data) == 9);
	CHECK(wc.byte_len == 1 << 20 && filled(to->buffer, 1 << 20, 2));
}

static struct efadv_cq *start_poll(struct endpoint *ep)
{
	double end = seconds() + 30;

	while (ibv_start_poll(ep->cq_ex, &(struct ibv_poll_cq_attr){}))
		CHECK(seconds() < end);
	EQUAL(ep->cq_ex->status, IBV_WC_SUCCESS);
	return efadv_cq_from_ibv_cq_ex(ep->cq_ex);
}

TEST(unsolicited_write)
{
	struct endpoint *from = OPEN(.unsolicited = true), *to = OPEN(.unsolicited = true);

	join(from, to);
	fill(from->buffer, 100, 3);
	EQUAL(OUTCOME(from, IBV_WR_RDMA_WRITE_WITH_IMM, .length = 100, .immediate = 7, REMOTE(to)),
	      0);
	CHECK(efadv_wc_is_unsolicited(start_poll(to)));
	CHECK(ntohl(ibv_wc_read_imm_data(to->cq_ex)) == 7 && filled(to->buffer, 100, 3));
}

TEST(source_gid_and_ah_number)
{
	struct endpoint *from = OPEN(), *to = OPEN(.no_ah = true);
	struct efadv_ah_attr ah;
	union ibv_gid gid;

	join(from, to);
	post_receive(to, 0, 8);
	EQUAL(OUTCOME(from, IBV_WR_SEND), 0);
	EQUAL(efadv_wc_read_sgid(start_poll(to), &gid), 0);
	CHECK(!memcmp(&gid, &from->gid, sizeof(gid)) && ibv_wc_read_slid(to->cq_ex) == 0xffff);
	ibv_end_poll(to->cq_ex);

	EQUAL(efadv_query_ah(MADE(create_ah(to->pd, gid)), &ah, sizeof(ah)), 0);
	post_receive(to, 0, 8);
	EQUAL(OUTCOME(from, IBV_WR_SEND), 0);
	EQUAL(next_completion(to).slid, ah.ahn);
}

TEST(ah_cache)
{
	struct endpoint *ep = OPEN();
	struct ibv_ah *first = ep->ah;

	ep->ah = MADE(create_ah(ep->pd, ep->gid));
	EQUAL(live("ah"), 1);
	EQUAL(ibv_destroy_ah(first), 0);
	EQUAL(OUTCOME(ep, IBV_WR_RDMA_WRITE, .length = 8, REMOTE(ep)), 0);
	MADE(create_ah(MADE(ibv_alloc_pd(ep->context)), ep->gid));
	EQUAL(live("ah"), 2);
	EQUAL(ibv_destroy_ah(ep->ah), 0);
	EQUAL(live("ah"), 1);
}

TEST(ud_leaves_headroom_and_drops)
{
	struct endpoint *from = OPEN(.ud = true), *to = OPEN(.ud = true);
	long long drops = counter("rx_drops");

	join(from, to);
	fill(from->buffer, 100, 4);
	EQUAL(OUTCOME(from, IBV_WR_SEND, .length = 50), 0);
	EQUAL(counter("rx_drops"), drops + 1);
	post_receive(to, 0, PAGE);
	EQUAL(OUTCOME(from, IBV_WR_SEND, .length = 100), 0);
	EQUAL(next_completion(to).byte_len, UD_HEADROOM + 100);
	CHECK(filled(to->buffer + UD_HEADROOM, 100, 4));
}

TEST(rnr_retries_for_ever)
{
	struct endpoint *from = OPEN(), *to = OPEN();
	struct ibv_wc wc;

	join(from, to);
	POST(from, IBV_WR_SEND, .length = 8);
	CHECK(!poll_for(from, &wc, 1.5));
	post_receive(to, 0, 8);
	EQUAL(next_completion(from).status, IBV_WC_SUCCESS);
}

static long long interrupts(int vector)
{
	return shell(
		"awk '/MSIX-'$(basename $(readlink /sys/class/infiniband/efa_0/device))' +%d-edge/ { print $2 + $3 }' /proc/interrupts",
		1 + vector);
}

TEST(events_on_each_vector)
{
	for (int vector = 0; vector < 2; vector++) {
		struct endpoint *ep = OPEN(.channel = true, .vector = vector);
		struct pollfd channel = { ep->channel->fd, POLLIN, 0 };
		long long own = interrupts(vector), other = interrupts(!vector);
		struct ibv_cq *cq;
		void *unused;

		EQUAL(ep->context->num_comp_vectors, 2);
		for (int i = 0; i < 3; i++) {
			EQUAL(ibv_req_notify_cq(ep->cq, 0), 0);
			EQUAL(poll(&channel, 1, 50), 0);
			POST(ep, IBV_WR_RDMA_WRITE, REMOTE(ep));
			EQUAL(ibv_get_cq_event(ep->channel, &cq, &unused), 0);
			CHECK(cq == ep->cq && next_completion(ep).status == IBV_WC_SUCCESS);
			ibv_ack_cq_events(cq, 1);
		}
		EQUAL(OUTCOME(ep, IBV_WR_RDMA_WRITE, REMOTE(ep)), 0);
		EQUAL(poll(&channel, 1, 50), 0);
		EQUAL(interrupts(vector), own + 3);
		EQUAL(interrupts(!vector), other);
		close_endpoint(ep);
	}
}

TEST(dma_buf)
{
	enum {
		SIZE = 64 * PAGE,
		SKIP = 3 * PAGE + 5,
		LENGTH = 40000,
		IOVA = 0x700005
	};
	struct endpoint *ep = OPEN();
	int memory = memfd_create("dma-buf", MFD_ALLOW_SEALING), buffer;
	struct udmabuf_create create = { .memfd = memory, .size = SIZE };
	struct ibv_mr *mr;
	uint8_t *view;

	CHECK(!ftruncate(memory, SIZE) && !fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK));
	view = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
	buffer = ioctl(open("/dev/udmabuf", O_RDWR), UDMABUF_CREATE, &create);
	mr = MADE(ibv_reg_dmabuf_mr(ep->pd, SKIP, LENGTH, IOVA, buffer, ALL_ACCESS));
	close(buffer);

	fill(ep->buffer, LENGTH, 5);
	EQUAL(OUTCOME(ep, IBV_WR_RDMA_WRITE, .length = LENGTH, .remote = IOVA, .rkey = mr->rkey),
	      0);
	CHECK(filled(view + SKIP, LENGTH, 5) && !view[SKIP - 1] && !view[SKIP + LENGTH]);
	EQUAL(ibv_dereg_mr(mr), 0);
}

static void transfer_around_fork(void)
{
	struct endpoint *one = OPEN(), *other = OPEN();
	int gate[2], status;
	pid_t child;

	join(one, other);
	CHECK(exchange(one, other, 1) && !pipe(gate));
	child = fork();
	if (!child) {
		expect_working_device();
		_exit(read(gate[0], &status, 1) != 1);
	}
	/* If the parent's writes now went to copies of its pages, the device would miss them. */
	CHECK(exchange(one, other, 2) && write(gate[1], "", 1) == 1);
	CHECK(waitpid(child, &status, 0) == child && !status && exchange(one, other, 3));
}

TEST(fork_as_it_is)
{
	transfer_around_fork();
}

TEST(fork_after_fork_init)
{
	EQUAL(ibv_fork_init(), 0);
	transfer_around_fork();
}

TEST(qp_works_after_reset)
{
	struct endpoint *one = OPEN(.depth = 4), *other = OPEN(.depth = 4);

	join(one, other);
	for (int round = 0; round < 5; round++) {
		for (int i = 0; i <= round; i++)
			CHECK(exchange(one, other, i));
		EQUAL(set_state(one->qp, IBV_QPS_RESET) ?: start_qp(one->qp, one->wishes), 0);
		EQUAL(set_state(other->qp, IBV_QPS_RESET) ?: start_qp(other->qp, other->wishes), 0);
	}
}

/* The script watches the system calls between the two marks. */
TOOL(post_and_poll)
{
	struct endpoint *ep = OPEN();
	struct ibv_wc wc;

	CHECK(access("/start", F_OK));
	for (int i = 0; i < 200; i++) {
		post_receive(ep, 0, 64);
		POST(ep, IBV_WR_SEND, .length = 64);
		for (int done = 0; done < 2;)
			done += ibv_poll_cq(ep->cq, 1, &wc) == 1 && wc.status == IBV_WC_SUCCESS;
	}
	CHECK(access("/end", F_OK));
}
