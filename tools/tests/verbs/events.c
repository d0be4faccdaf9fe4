// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Waits for asynchronous events and completion events. endpoint.h documents the public functions.
 *
 * An endpoint is what a test works with: an open device with a QP, a CQ and a registered buffer.
 */

#include "endpoint.h"

#include <poll.h>

static bool becomes_readable(int fd, double timeout_seconds)
{
	struct pollfd pollfd = { .fd = fd, .events = POLLIN };

	return poll(&pollfd, 1, timeout_seconds * 1000) == 1;
}

int get_async_event(struct ibv_context *context, const void *object, double timeout_seconds)
{
	struct ibv_async_event event;

	if (!becomes_readable(context->async_fd, timeout_seconds))
		return NO_EVENT;
	EQUAL(ibv_get_async_event(context, &event), 0);
	ibv_ack_async_event(&event);
	/* `element` is a union, so its member `qp` also holds the pointer to a CQ or an SRQ. */
	if (object && (void *)event.element.qp != object)
		fail(__FILE__, __LINE__, "'%s' is about another object",
		     ibv_event_type_str(event.event_type));
	return event.event_type;
}

bool get_cq_event(struct endpoint *ep, double timeout_seconds)
{
	struct ibv_cq *cq;
	void *cq_context;

	if (!becomes_readable(ep->channel->fd, timeout_seconds))
		return false;
	EQUAL(ibv_get_cq_event(ep->channel, &cq, &cq_context), 0);
	CHECK(cq == ep->cq);
	ibv_ack_cq_events(cq, 1);
	return true;
}
