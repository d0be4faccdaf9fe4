// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* What both devices can do, each checked by its effect. */

#include "endpoint.h"

#include <arpa/inet.h>
#include <fcntl.h>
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

TEST(immediate_data)
{
	struct endpoint *from = OPEN(.size = 1 << 20), *to = OPEN(.size = 1 << 20);
	struct ibv_wc wc;

	join(from, to);
	post_receive(to, 0, 8);
	SUCCEEDS(from, IBV_WR_SEND_WITH_IMM, .immediate = 0x01020304);
	wc = next_completion(to);
	CHECK(wc.opcode == IBV_WC_RECV && wc.wc_flags & IBV_WC_WITH_IMM);
	/* A connected QP is not told who sent. */
	CHECK(device_kind != EFA || wc.src_qp == from->qp->qp_num);
	EQUAL(ntohl(wc.imm_data), 0x01020304);

	post_receive(to, 5, 0);
	fill(from->buffer, 1 << 20, 2);
	SUCCEEDS(from, IBV_WR_RDMA_WRITE_WITH_IMM, .length = 1 << 20, .immediate = 9, REMOTE(to));
	wc = next_completion(to);
	CHECK(wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM && wc.wr_id == 5 && ntohl(wc.imm_data) == 9);
	CHECK(wc.byte_len == 1 << 20 && filled(to->buffer, 1 << 20, 2));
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
		"awk '/MSIX-'$(basename $(readlink /sys/class/infiniband/%s/device))' +%d.[Ee]dge/ { print $2 + $3 }' /proc/interrupts",
		device_name, 1 + vector);
}

TEST(events_on_each_vector)
{
	for (int vector = 0; vector < 2; vector++) {
		struct endpoint *ep = OPEN(.channel = true, .vector = vector);
		long long own = interrupts(vector), other = interrupts(!vector);

		EQUAL(ep->context->num_comp_vectors, 2);
		for (int i = 0; i < 3; i++) {
			EQUAL(ibv_req_notify_cq(ep->cq, 0), 0);
			CHECK(!is_notified(ep, 0.05));
			POST(ep, IBV_WR_RDMA_WRITE, REMOTE(ep));
			CHECK(is_notified(ep, 30));
			COMPLETES(ep, IBV_WC_SUCCESS);
		}
		SUCCEEDS(ep, IBV_WR_RDMA_WRITE, REMOTE(ep));
		CHECK(!is_notified(ep, 0.05));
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
		IOVA = 0x700000 + SKIP
	};
	struct endpoint *ep = OPEN();
	uint8_t *view;
	int buffer = make_dma_buf(SIZE, false, &view);
	struct ibv_mr *mr;

	mr = MADE(ibv_reg_dmabuf_mr(ep->pd, SKIP, LENGTH, IOVA, buffer, ALL_ACCESS));
	close(buffer);

	fill(ep->buffer, LENGTH, 5);
	SUCCEEDS(ep, IBV_WR_RDMA_WRITE, .length = LENGTH, .remote = IOVA, .rkey = mr->rkey);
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
		EQUAL(restart_qp(one) ?: restart_qp(other), 0);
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
