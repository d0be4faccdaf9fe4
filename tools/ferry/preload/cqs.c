// SPDX-License-Identifier: GPL-2.0
/* Counts the completions that are polled. An EFA is not told, so it cannot see a CQ overrun. */

#include "preload.h"

#include <dlfcn.h>

struct cq {
	struct object object;
	uint64_t place;
	int (*start_poll)(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr);
	int (*next_poll)(struct ibv_cq_ex *cq);
};

static int (*real_poll_cq)(struct ibv_cq *cq, int most, struct ibv_wc *wc);

static void count_polled(const struct cq *own, uint64_t count)
{
	struct journal *all = count ? journal() : NULL;

	if (all && own && all->polled[own->place] != UNKNOWN)
		__atomic_fetch_add(&all->polled[own->place], count, __ATOMIC_RELAXED);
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

static bool is_efa(struct ibv_context *context)
{
	Dl_info info;

	return context->ops.poll_cq == poll_cq ||
	       (dladdr(context->ops.poll_cq, &info) && strstr(info.dli_fname, "libefa"));
}

uint64_t watch_cq(struct ibv_cq *cq)
{
	static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
	static uint64_t places;
	/* Its provider makes every CQ with room for an extended one. */
	struct ibv_cq_ex *extended = (struct ibv_cq_ex *)cq;
	struct cq *own;

	if (!cq || !is_efa(cq->context))
		return UNKNOWN;
	pthread_mutex_lock(&mutex);
	own = find_object(cq, BY_ADDRESS);
	if (!own && places < CQS && (own = malloc(sizeof(*own)))) {
		*own = (struct cq){ { cq, BY_ADDRESS, NULL },
				    places++,
				    extended->start_poll,
				    extended->next_poll };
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
	return own ? own->place : UNKNOWN;
}

EXPORTED int ibv_destroy_cq(struct ibv_cq *cq)
{
	return DESTROY(ibv_destroy_cq, cq);
}

/* Its caller is going to read the ring itself. */
EXPORTED int efadv_query_cq(struct ibv_cq *cq, void *attr, uint32_t size)
{
	typeof(efadv_query_cq) *real = REAL("libefa.so.1", efadv_query_cq);
	uint64_t place = watch_cq(cq);

	if (place != UNKNOWN && journal())
		journal()->polled[place] = UNKNOWN;
	return real ? real(cq, attr, size) : EOPNOTSUPP;
}
