// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tests of the verbs that EFA and the RoCE device both have.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. A TOOL() is a part of a test, which
 * tools/tests/guest/behaviour.sh starts in a guest. post_recv() takes an offset in the buffer,
 * which is also the wr_id, and a length. The last argument of fill(), filled() and
 * transfer_and_verify() is an arbitrary seed for the data. counter() reads a statistic of the
 * emulated device.
 */

#include "endpoint.h"

#include <arpa/inet.h>
#include <sys/wait.h>

/* A send, an RDMA write and an RDMA read move the right data, and no admin command fails. */
TEST(send_write_and_read)
{
	long long failures_before = counter("admin_failures");

	expect_working_device();
	/* The device would have refused any admin command that had a reserved bit set. */
	EQUAL(counter("admin_failures"), failures_before);
}

/* A send and an RDMA write each deliver their immediate data in the WC of a receive. */
TEST(immediate_data)
{
	const uint32_t write_length = 1 << 20;
	const size_t recv_wr_id = 5;
	struct ibv_wc wc;

	OPEN_PAIR(.buffer_size = write_length);
	post_recv(responder, 0, 8);
	EXPECT_WR_SUCCESS(requester, IBV_WR_SEND_WITH_IMM, .imm_data = 0x01020304);
	wc = wait_for_wc(responder);
	EQUAL(wc.opcode, IBV_WC_RECV);
	CHECK(wc.wc_flags & IBV_WC_WITH_IMM);
	/* src_qp is defined only for datagram transports, such as SRD. */
	if (device_kind == EFA)
		EQUAL(wc.src_qp, requester->qp->qp_num);
	EQUAL(ntohl(wc.imm_data), 0x01020304);

	/*
	 * The write's data does not go to the receive's buffer, so the receive has a length of 0.
	 */
	post_recv(responder, recv_wr_id, 0);
	fill(requester->buffer, write_length, 2);
	EXPECT_WR_SUCCESS(requester, IBV_WR_RDMA_WRITE_WITH_IMM, .length = write_length,
			  .imm_data = 9, REMOTE_BUFFER(responder));
	wc = wait_for_wc(responder);
	EQUAL(wc.opcode, IBV_WC_RECV_RDMA_WITH_IMM);
	EQUAL(wc.wr_id, recv_wr_id);
	EQUAL(ntohl(wc.imm_data), 9);
	EQUAL(wc.byte_len, write_length);
	CHECK(filled(responder->buffer, write_length, 2));
}

/*
 * With the default rnr_retry of 7, which means no limit, a send goes on waiting for its receive
 * after the transport's other timeouts would have expired.
 */
TEST(rnr_retries_for_ever)
{
	struct ibv_wc wc;

	OPEN_PAIR();
	POST_WR(requester, IBV_WR_SEND, .length = 8);
	/* These 1.5 seconds are more than EFA's timeout for a peer, and than RC's ACK timeout. */
	CHECK(!poll_cq_within(requester, &wc, 1.5));
	post_recv(responder, 0, 8);
	EXPECT_WC(requester, IBV_WC_SUCCESS);
}

/* Returns how many interrupts a completion vector has raised on the guest's two CPUs. */
static long long count_interrupts(int comp_vector)
{
	/* MSI-X vector 0 is for the driver's admin commands, and the completion vectors follow. */
	int msix_vector = 1 + comp_vector;

	return shell("pci_address=$(basename $(readlink /sys/class/infiniband/%s/device)); "
		     "awk '/MSIX-'$pci_address' +%d.[Ee]dge/ { print $2 + $3 }' /proc/interrupts",
		     device_name, msix_vector);
}

static void check_events_on_vector(int comp_vector, int other_vector)
{
	const int num_events = 3;
	struct endpoint *ep = OPEN_ENDPOINT(.comp_channel = true, .comp_vector = comp_vector);
	long long interrupts_before = count_interrupts(comp_vector);
	long long other_interrupts_before = count_interrupts(other_vector);

	/* The guest has two CPUs, and one completion vector for each. */
	EQUAL(ep->context->num_comp_vectors, 2);
	for (int i = 0; i < num_events; i++) {
		EQUAL(ibv_req_notify_cq(ep->cq, ANY_COMPLETION), 0);
		CHECK(!get_cq_event(ep, QUIET_SECONDS / 2));
		POST_WR(ep, IBV_WR_RDMA_WRITE, REMOTE_BUFFER(ep));
		CHECK(get_cq_event(ep, TIMEOUT_SECONDS));
		EXPECT_WC(ep, IBV_WC_SUCCESS);
	}
	/* The CQ has not been armed again, so this completion raises no event. */
	EXPECT_WR_SUCCESS(ep, IBV_WR_RDMA_WRITE, REMOTE_BUFFER(ep));
	CHECK(!get_cq_event(ep, QUIET_SECONDS / 2));

	EQUAL(count_interrupts(comp_vector), interrupts_before + num_events);
	EQUAL(count_interrupts(other_vector), other_interrupts_before);
	close_endpoint(ep);
}

/* Each arming of a CQ gives one event, by one interrupt on the CQ's own completion vector. */
TEST(events_on_each_vector)
{
	check_events_on_vector(0, 1);
	check_events_on_vector(1, 0);
}

/* An MR can cover an unaligned part of a dma-buf, and outlives the dma-buf's file descriptor. */
TEST(dma_buf)
{
	enum {
		DMA_BUF_SIZE = 64 * PAGE,
		MR_OFFSET = 3 * PAGE + 5,
		MR_LENGTH = 40000,
		/*
		 * The base is arbitrary, but the iova must have the memory's offset within a page.
		 */
		IOVA = 0x700000 + MR_OFFSET,
	};
	struct endpoint *ep = OPEN_ENDPOINT();
	uint8_t *view;
	int fd = make_dma_buf(DMA_BUF_SIZE, /* huge */ false, &view);
	struct ibv_mr *mr;

	mr = MADE(ibv_reg_dmabuf_mr(ep->pd, MR_OFFSET, MR_LENGTH, IOVA, fd, READ_WRITE_ACCESS));
	close(fd);

	fill(ep->buffer, MR_LENGTH, 5);
	EXPECT_WR_SUCCESS(ep, IBV_WR_RDMA_WRITE, .length = MR_LENGTH, .remote_addr = IOVA,
			  .rkey = mr->rkey);
	CHECK(filled(view + MR_OFFSET, MR_LENGTH, 5));
	EQUAL(view[MR_OFFSET - 1], 0);
	EQUAL(view[MR_OFFSET + MR_LENGTH], 0);
	EQUAL(ibv_dereg_mr(mr), 0);
}

/* The parent writes a byte to this pipe when its child may exit. */
static int exit_pipe[2];

static void use_device_and_wait(void)
{
	char byte;

	expect_working_device();
	EQUAL(read(exit_pipe[0], &byte, 1), 1);
}

/*
 * Checks that a process's MRs work before a fork, while the child lives, and after the child exits.
 */
static void transfer_around_fork(void)
{
	pid_t child;

	OPEN_PAIR();
	CHECK(transfer_and_verify(requester, responder, 1));
	EQUAL(pipe(exit_pipe), 0);
	child = spawn(use_device_and_wait);

	/* If the parent's writes now went to copies of its pages, the device would miss them. */
	CHECK(transfer_and_verify(requester, responder, 2));
	EQUAL(write(exit_pipe[1], "", 1), 1);
	await(child);
	CHECK(transfer_and_verify(requester, responder, 3));
}

/* MRs survive a fork even without ibv_fork_init(). */
TEST(fork_as_it_is)
{
	transfer_around_fork();
}

TEST(fork_after_fork_init)
{
	EQUAL(ibv_fork_init(), 0);
	transfer_around_fork();
}

/* Each round leaves the small queues at another position before their QPs go through RESET. */
TEST(qp_works_after_reset)
{
	OPEN_PAIR(.depth = 4);
	for (int round = 0; round < 5; round++) {
		for (int i = 0; i <= round; i++)
			CHECK(transfer_and_verify(requester, responder, i));
		EQUAL(reset_and_move_to_rts(requester), 0);
		EQUAL(reset_and_move_to_rts(responder), 0);
	}
}

/* Unlike wait_for_wc(), this function never sleeps, and so makes no system call. */
static void spin_for_successful_wc(struct endpoint *ep)
{
	struct ibv_wc wc;

	for (;;) {
		int num_polled = ibv_poll_cq(ep->cq, 1, &wc);

		if (num_polled == 1 && wc.status == IBV_WC_SUCCESS)
			return;
	}
}

/*
 * Posts and polls under strace. The two calls of access() on missing files are markers, and
 * behaviour.sh checks that there is no system call between them.
 */
TOOL(post_and_poll)
{
	struct endpoint *ep = OPEN_ENDPOINT();

	EQUAL(access("/start", F_OK), -1);
	for (int i = 0; i < 200; i++) {
		post_recv(ep, 0, 64);
		POST_WR(ep, IBV_WR_SEND, .length = 64);
		/* The QP is connected to itself, so both the send and the receive complete. */
		spin_for_successful_wc(ep);
		spin_for_successful_wc(ep);
	}
	EQUAL(access("/end", F_OK), -1);
}
