// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* What a program sees of the troubles of others, and of the device's process. */

#include "endpoint.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/wait.h>

static int done[2];

/* Sends each command that a program can cause, and heeds no error. */
static void use_each_command(void)
{
	struct endpoint *ep = try_endpoint((struct wishes){ .channel = true });
	char text[32];

	if (ep) {
		int counters = open("/sys/class/infiniband/efa_0/ports/1/hw_counters/tx_bytes", 0);

		if (read(counters, text, sizeof(text)) < 0)
			perror("reading a counter");
		ibv_query_qp(ep->qp, &(struct ibv_qp_attr){}, IBV_QP_STATE,
			     &(struct ibv_qp_init_attr){});
		if (!ibv_destroy_qp(ep->qp) && !ibv_destroy_cq(ep->cq) && !ibv_destroy_ah(ep->ah) &&
		    !ibv_dereg_mr(ep->mr) && !ibv_dealloc_pd(ep->pd)) {
			ibv_destroy_comp_channel(ep->channel);
			ibv_close_device(ep->context);
		}
	}
	close(done[1]);
	/* Under the C driver its exit may make the core warn, which ends the run. */
	pause();
}

/* Takes a fault, which another process meets. Prints whether this one's traffic and verbs work. */
TOOL(bystander)
{
	long long struck = counter("injected_faults");
	bool traffic, verbs;
	struct ibv_pd *pd;
	pid_t victim;

	OPEN_PAIR();
	inject(argument(0));
	EQUAL(pipe(done), 0);
	victim = spawn(use_each_command);
	close(done[1]);
	EQUAL(poll(&(struct pollfd){ done[0], POLLIN, 0 }, 1, 60000), 1);
	EQUAL(counter("injected_faults"), struck + 1);
	/* Time for a late answer, and for whatever the driver does of its own accord. */
	usleep(1500000);
	traffic = exchange(near, far, 1);
	verbs = (pd = ibv_alloc_pd(near->context)) && !ibv_dealloc_pd(pd);
	printf("%s traffic=%d verbs=%d\n", argument(0), traffic, verbs);
	fflush(stdout);
	kill(victim, SIGKILL);
	waitpid(victim, NULL, 0);
}

/*
 * Runs commands and traffic until there is input. Prints the longest that a round took, with the
 * pause before it: an access of the kernel's to a stalled device can stop the whole guest then.
 */
TOOL(outlast_stall)
{
	struct endpoint *ep = OPEN();
	double longest = 0, start = seconds();

	announce();
	while (!poll(&(struct pollfd){ STDIN_FILENO, POLLIN, 0 }, 1, 10)) {
		struct ibv_wc wc;

		POST(ep, IBV_WR_RDMA_WRITE, .length = 8, REMOTE(ep));
		EQUAL(ibv_dealloc_pd(MADE(ibv_alloc_pd(ep->context))), 0);
		CHECK(poll_for(ep, &wc, 60) && wc.status == IBV_WC_SUCCESS);
		longest = seconds() - start > longest ? seconds() - start : longest;
		start = seconds();
	}
	EXPECT_EVENT(ep, NULL, NO_EVENT);
	expect_working_device();
	printf("%.0f\n", longest);
}
