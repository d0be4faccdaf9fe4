// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* Counts the completions that are polled. An EFA is not told, so it cannot see a CQ overrun. */

#include "preload.h"

#include <dlfcn.h>

struct cq {
	struct object object;
	uint64_t id;
	int (*start_poll)(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr);
	int (*next_poll)(struct ibv_cq_ex *cq);
};

static int (*real_poll_cq)(struct ibv_cq *cq, int most, struct ibv_wc *wc);

/* A `count` of UNKNOWN ends the counting. */
static void count_polled(const struct cq *own, uint64_t count)
{
	struct record *record;

	if (!own || !count)
		return;
	lock_objects();
	record = kept_record(own->object.slot);
	if (record && record->cq.polled != UNKNOWN)
		record->cq.polled = count == UNKNOWN ? UNKNOWN : record->cq.polled + count;
	unlock_objects();
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *wc)
{
	int count = real_poll_cq(cq, most, wc);

	/* An error takes an entry too. */
	if (count)
		count_polled(find_object(cq, BY_ADDRESS), count < 0 ? 1 : count);
	return count;
}

static int start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr)
{
	struct cq *own = find_object(cq, BY_ADDRESS);
	int error = own->start_poll(cq, attr);

	count_polled(own, error != ENOENT);
	return error;
}

static int next_poll(struct ibv_cq_ex *cq)
{
	struct cq *own = find_object(cq, BY_ADDRESS);
	int error = own->next_poll(cq);

	count_polled(own, error != ENOENT);
	return error;
}

bool is_efa(struct ibv_context *context)
{
	Dl_info info;

	return context->ops.poll_cq == poll_cq ||
	       (dladdr(context->ops.poll_cq, &info) && strstr(info.dli_fname, "libefa"));
}

uint64_t watch_cq(struct ibv_cq *cq)
{
	static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
	static uint64_t ids;
	/* Its provider makes every CQ with room for an extended one. */
	struct ibv_cq_ex *extended = (struct ibv_cq_ex *)cq;
	struct cq *own;

	if (!cq || !is_efa(cq->context))
		return UNKNOWN;
	pthread_mutex_lock(&mutex);
	own = find_object(cq, BY_ADDRESS);
	if (!own && (own = malloc(sizeof(*own)))) {
		*own = (struct cq){ { .owner = cq, .key = BY_ADDRESS },
				    ids++,
				    extended->start_poll,
				    extended->next_poll };
		keep_record(&own->object.slot, (struct record){ CQ, .cq.id = own->id });
		add_object(&own->object);
		if (own->start_poll) {
			extended->start_poll = start_poll;
			extended->next_poll = next_poll;
		}
	}
	if (cq->context->ops.poll_cq != poll_cq) {
		real_poll_cq = cq->context->ops.poll_cq;
		cq->context->ops.poll_cq = poll_cq;
	}
	pthread_mutex_unlock(&mutex);
	return own ? own->id : UNKNOWN;
}

EXPORTED int ibv_destroy_cq(struct ibv_cq *cq)
{
	return DESTROY(ibv_destroy_cq, cq);
}

/* Its caller is going to read the ring itself. */
EXPORTED int efadv_query_cq(struct ibv_cq *cq, void *attr, uint32_t size)
{
	typeof(efadv_query_cq) *real = REAL("libefa.so.1", efadv_query_cq);

	if (watch_cq(cq) != UNKNOWN)
		count_polled(find_object(cq, BY_ADDRESS), UNKNOWN);
	return real ? real(cq, attr, size) : EOPNOTSUPP;
}
