// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * A hash table that maps each QP, CQ and MR of the program to the state that is kept for it.
 *
 * This file is part of the library that `ferry run --check` preloads into a guest's programs.
 * preload.h documents the functions.
 */

#include "preload.h"

/* A prime, since the addresses that are hashed are aligned. */
#define BUCKET_COUNT 4093

static struct object *buckets[BUCKET_COUNT];

/*
 * Never call malloc() or free() with this mutex held. A registration cache, such as that of UCX or
 * libfabric, hooks those functions and may call verbs from its hooks.
 */
static pthread_mutex_t objects_mutex = PTHREAD_MUTEX_INITIALIZER;

void lock_objects(void)
{
	pthread_mutex_lock(&objects_mutex);
}

void unlock_objects(void)
{
	pthread_mutex_unlock(&objects_mutex);
}

/*
 * Returns the address of the pointer, in a bucket's chain, to the object with `owner` and `key`. If
 * there is no such object, the pointer is the NULL that ends the chain.
 */
static struct object **find_link(const void *owner, uint64_t key)
{
	struct object **link = &buckets[((uintptr_t)owner + key) % BUCKET_COUNT];

	while (*link && ((*link)->owner != owner || (*link)->key != key))
		link = &(*link)->next;
	return link;
}

void *find_object_locked(const void *owner, uint64_t key)
{
	return *find_link(owner, key);
}

void *find_object(const void *owner, uint64_t key)
{
	void *object;

	lock_objects();
	object = find_object_locked(owner, key);
	unlock_objects();
	return object;
}

void add_object(struct object *object)
{
	struct object *replaced = remove_object(object->owner, object->key);

	free_object(replaced);

	lock_objects();
	object->next = NULL;
	*find_link(object->owner, object->key) = object;
	unlock_objects();
}

struct object *remove_object(const void *owner, uint64_t key)
{
	struct object **link;
	struct object *object;

	lock_objects();
	link = find_link(owner, key);
	object = *link;
	if (object)
		*link = object->next;
	unlock_objects();
	return object;
}

void free_object(struct object *object)
{
	if (!object)
		return;
	slot_free(object->slot);
	free(object);
}

void finish_destroy(struct object *object, int error)
{
	if (object && error)
		add_object(object);
	else
		free_object(object);
}
