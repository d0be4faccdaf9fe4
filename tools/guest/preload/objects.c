// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* A table of what is kept for QPs, CQs and regions. */

#include "preload.h"

enum {
	BUCKETS = 4093
};

static struct object *buckets[BUCKETS];
/* No memory is allocated or freed under it, since a registration cache's hooks call verbs. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

void lock_objects(void)
{
	pthread_mutex_lock(&mutex);
}

void unlock_objects(void)
{
	pthread_mutex_unlock(&mutex);
}

/* The link that leads to an object, or the null one at the end of its chain. */
static struct object **link_to(const void *owner, uint64_t key)
{
	struct object **link = &buckets[((uintptr_t)owner + key) % BUCKETS];

	while (*link && ((*link)->owner != owner || (*link)->key != key))
		link = &(*link)->next;
	return link;
}

void *find_locked(const void *owner, uint64_t key)
{
	return *link_to(owner, key);
}

void *find_object(const void *owner, uint64_t key)
{
	void *object;

	lock_objects();
	object = find_locked(owner, key);
	unlock_objects();
	return object;
}

void add_object(struct object *object)
{
	free_object(take_object(object->owner, object->key));
	lock_objects();
	object->next = NULL;
	*link_to(object->owner, object->key) = object;
	unlock_objects();
}

void *take_object(const void *owner, uint64_t key)
{
	struct object **link, *object;

	lock_objects();
	link = link_to(owner, key);
	object = *link;
	if (object)
		*link = object->next;
	unlock_objects();
	return object;
}

void free_object(struct object *object)
{
	if (object)
		retire_record(object->slot);
	free(object);
}
