/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/*
 * The library that --check preloads into a guest's programs. It notes what only a process knows in
 * a journal, which outlives the process and which the guest's agent reads.
 */
#ifndef PRELOAD_H
#define PRELOAD_H

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdlib.h>

#define EXPORTED __attribute__((visibility("default")))

/* The journal's layout is also in src/guest/check/journal.rs. */
enum kind {
	POST = 1,
	MODIFY,
	REGISTER,
	DEREGISTER,
	DESTROY_AH,
	STALE_REQUEST,
	STALE_RECEIVE,
	CQ,
	SITE,
};

enum {
	CALLS = 4096,
	POSTS = 16384,
};

/* For a CQ's id, and for the count of what has been polled from it. */
#define UNKNOWN UINT64_MAX

/* A return address, and a guess at the one above it. */
struct caller {
	uint64_t addresses[2];
};

struct record {
	uint32_t kind, qp;
	uint64_t time;
	struct caller caller;
	union {
		struct {
			uint64_t wr_id, ordinal, address;
		} post;
		struct {
			uint64_t cqs[2];
		} modify;
		struct {
			uint64_t key, iova, address, is_pinned;
		} region;
		struct {
			uint64_t number;
		} ah;
		struct {
			uint64_t id, polled;
		} cq;
		/* All uses from one place, of regions that were registered at one place. */
		struct {
			uint64_t wr_id, key, address, count;
			struct caller registrar;
		} stale;
		/*
		 * A site's `caller` has a return address, and the base of the file that it lies in.
		 * The file's path is the pieces of all such records, in their order.
		 */
		char piece[48];
	};
};

/*
 * The rings hold the latest history. They are followed by any number of slots, for the records
 * that must never be overwritten: sites, stale uses, and the objects that the process still has.
 */
struct __attribute__((aligned(4096))) journal {
	char name[16];
	uint64_t pid, call_count, post_count, slot_count;
	struct record calls[CALLS];
	struct record posts[POSTS];
};

/* Where an object's record is kept. After a fork, that may be in the parent's journal. */
struct slot {
	const struct journal *journal;
	size_t index;
};

/*
 * Without optimisation, the inline functions of verbs.h are real ones. Then there are also frame
 * pointers, which lead on to their caller.
 */
#define CALLER() find_caller(__builtin_frame_address(0))

static inline struct caller find_caller(const uint64_t *frame)
{
	const uint64_t *above = (const uint64_t *)frame[0];
	bool is_frame = above > frame && above < frame + 32;

	return (struct caller){ { frame[1], is_frame ? above[1] : 0 } };
}

/* What the program would have called without this library. */
#define REAL(library, name)                                \
	({                                                 \
		static typeof(name) *real_;                \
		if (!real_)                                \
			real_ = find_real(library, #name); \
		real_;                                     \
	})
#define VERB(name) REAL("libibverbs.so.1", name)

/* journal.c */

void *find_real(const char *library, const char *name);
/* In nanoseconds. */
uint64_t now(void);
/* Each call of these adds to the journal. The last counts those from one place together. */
void note_call(struct record record);
void note_post(struct record record);
void note_stale(struct record record);
/* Keeps a record in place of the slot's last. A slot starts as zeros. */
void keep_record(struct slot *slot, struct record record);
/* The slot's record or NULL, for as long as the caller holds lock_objects(). */
struct record *kept_record(struct slot slot);
/* Moves the slot's record to the ring of calls, since its object is gone. */
void retire_record(struct slot slot);

/* objects.c: what is kept for a QP, a CQ or a region. It starts with an `object`. */

struct object {
	const void *owner;
	uint64_t key;
	struct object *next;
	struct slot slot;
};

/* Held while an object is used that another thread may destroy. */
void lock_objects(void);
void unlock_objects(void);
void *find_locked(const void *owner, uint64_t key);
void *find_object(const void *owner, uint64_t key);
/* It takes the place of any other of its name. */
void add_object(struct object *object);
/* Returns it, for the caller to free or to add again. */
void *take_object(const void *owner, uint64_t key);
/* It may be NULL. */
void free_object(struct object *object);

/* The key of an object that its address names. */
#define BY_ADDRESS UINT64_MAX

/* What is kept is taken out first, since another thread's new object may get the same address. */
#define DESTROY(verb, address)                                          \
	({                                                              \
		struct object *own_ = take_object(address, BY_ADDRESS); \
		int error_ = VERB(verb)(address);                       \
		if (error_ && own_)                                     \
			add_object(own_);                               \
		else                                                    \
			free_object(own_);                              \
		error_;                                                 \
	})

/* regions.c */

/* Notes `use` if a buffer's pages are no longer those that were registered. */
void check_buffers(struct ibv_context *context, const struct ibv_sge *buffers, size_t count,
		   struct record use);

/* cqs.c */

bool is_efa(struct ibv_context *context);
/* Returns the id that the CQ has in the journal. */
uint64_t watch_cq(struct ibv_cq *cq);

#endif
