// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* Waits for events. */

#include "endpoint.h"

#include <poll.h>

static bool becomes_readable(int fd, double limit)
{
	return poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, limit * 1000) == 1;
}

int event_within(struct ibv_context *context, const void *object, double limit)
{
	struct ibv_async_event event;

	if (!becomes_readable(context->async_fd, limit))
		return NO_EVENT;
	EQUAL(ibv_get_async_event(context, &event), 0);
	ibv_ack_async_event(&event);
	/* A CQ or an SRQ is in the same place. */
	if (object && (void *)event.element.qp != object)
		fail(__FILE__, __LINE__, "'%s' is about another object",
		     ibv_event_type_str(event.event_type));
	return event.event_type;
}

bool is_notified(struct endpoint *ep, double limit)
{
	struct ibv_cq *cq;
	void *unused;

	if (!becomes_readable(ep->channel->fd, limit))
		return false;
	EQUAL(ibv_get_cq_event(ep->channel, &cq, &unused), 0);
	CHECK(cq == ep->cq);
	ibv_ack_cq_events(cq, 1);
	return true;
}
