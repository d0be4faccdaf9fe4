// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Counts the CQEs that the program polls from each CQ of an EFA.
 *
 * A program need not tell an EFA how far it has polled a CQ, so the device cannot detect an overrun
 * by itself. When the device suspects an overrun, it asks for this count.
 *
 * This file is part of the library that `ferry run --check` preloads into a guest's programs. The
 * counts go to the process's journal, a file from which Ferry's agent in the guest answers the
 * device. Each CQ's record has a slot there: a place that it keeps until the CQ is destroyed.
 * preload.h documents the shared functions, such as find_object(), which here returns a CQ's struct
 * tracked_cq or NULL.
 */

#include "preload.h"

#include <dlfcn.h>

struct tracked_cq {
	struct object object;
	/* Names the CQ in the journal. */
	uint64_t id;
	/* The provider's functions, for an extended CQ. */
	int (*real_start_poll)(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr);
	int (*real_next_poll)(struct ibv_cq_ex *cq);
};

static int (*real_poll_cq)(struct ibv_cq *cq, int num_entries, struct ibv_wc *wc);

/* Adds to a CQ's count of polled CQEs. A count of POLLED_UNKNOWN ends the counting for good. */
static void count_polled(const struct tracked_cq *tracked, uint64_t count)
{
	struct record *record;

	if (!tracked)
		return;

	lock_objects();
	record = slot_record(tracked->object.slot);
	if (record && record->cq.polled != POLLED_UNKNOWN) {
		if (count == POLLED_UNKNOWN)
			record->cq.polled = POLLED_UNKNOWN;
		else
			record->cq.polled += count;
	}
	unlock_objects();
}

static int poll_cq(struct ibv_cq *cq, int num_entries, struct ibv_wc *wc)
{
	int result = real_poll_cq(cq, num_entries, wc);
	/* A poll that returns an error has consumed one CQE, the one that it could not process. */
	uint64_t consumed = result < 0 ? 1 : result;

	if (consumed)
		count_polled(find_object(cq, BY_ADDRESS), consumed);
	return result;
}

/* ENOENT means an empty CQ. Any other result, here and in next_poll(), has consumed a CQE. */
static int start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr)
{
	struct tracked_cq *tracked = find_object(cq, BY_ADDRESS);
	int error = tracked->real_start_poll(cq, attr);

	if (error != ENOENT)
		count_polled(tracked, 1);
	return error;
}

static int next_poll(struct ibv_cq_ex *cq)
{
	struct tracked_cq *tracked = find_object(cq, BY_ADDRESS);
	int error = tracked->real_next_poll(cq);

	if (error != ENOENT)
		count_polled(tracked, 1);
	return error;
}

bool is_efa(struct ibv_context *context)
{
	Dl_info info;

	/*
	 * track_cq() installs this file's poll_cq() only in an EFA's context. In any other case,
	 * the provider is the library that holds the context's poll_cq.
	 */
	if (context->ops.poll_cq == poll_cq)
		return true;
	if (!dladdr(context->ops.poll_cq, &info))
		return false;
	return strstr(info.dli_fname, "libefa") != NULL;
}

/* Adds a CQ to the table and to the journal. Returns NULL if there is no memory. */
static struct tracked_cq *add_cq(struct ibv_cq *cq)
{
	static uint64_t next_id;
	/* libefa allocates every CQ as an extended one. In a plain CQ, start_poll is NULL. */
	struct ibv_cq_ex *cq_ex = (struct ibv_cq_ex *)cq;
	struct tracked_cq *tracked = malloc(sizeof(*tracked));

	if (!tracked)
		return NULL;
	*tracked = (struct tracked_cq){
		.object = { .owner = cq, .key = BY_ADDRESS },
		.id = next_id,
		.real_start_poll = cq_ex->start_poll,
		.real_next_poll = cq_ex->next_poll,
	};
	next_id++;
	slot_write(&tracked->object.slot,
		   (struct record){ .kind = RECORD_CQ, .cq.id = tracked->id });
	add_object(&tracked->object);

	if (tracked->real_start_poll) {
		cq_ex->start_poll = start_poll;
		cq_ex->next_poll = next_poll;
	}
	return tracked;
}

uint64_t track_cq(struct ibv_cq *cq)
{
	/* Keeps two threads from wrapping the same functions twice, and protects add_cq()'s ids. */
	static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
	struct tracked_cq *tracked;

	if (!cq || !is_efa(cq->context))
		return CQ_ID_NONE;

	pthread_mutex_lock(&mutex);
	tracked = find_object(cq, BY_ADDRESS);
	if (!tracked)
		tracked = add_cq(cq);
	if (cq->context->ops.poll_cq != poll_cq) {
		real_poll_cq = cq->context->ops.poll_cq;
		cq->context->ops.poll_cq = poll_cq;
	}
	pthread_mutex_unlock(&mutex);

	return tracked ? tracked->id : CQ_ID_NONE;
}

EXPORTED int ibv_destroy_cq(struct ibv_cq *cq)
{
	struct object *object = remove_object(cq, BY_ADDRESS);
	int error = REAL_VERB(ibv_destroy_cq)(cq);

	finish_destroy(object, error);
	return error;
}

/* A program calls this to read the CQ's ring directly, where its polls cannot be counted. */
EXPORTED int efadv_query_cq(struct ibv_cq *cq, void *attr, uint32_t inlen)
{
	typeof(efadv_query_cq) *real_query_cq = REAL_EFADV(efadv_query_cq);
	uint64_t id = track_cq(cq);

	if (id != CQ_ID_NONE)
		count_polled(find_object(cq, BY_ADDRESS), POLLED_UNKNOWN);
	if (!real_query_cq)
		return EOPNOTSUPP;
	return real_query_cq(cq, attr, inlen);
}
