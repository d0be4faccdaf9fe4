/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/*
 * libferry-check.so, the library that --check preloads into every dynamically linked program of a
 * guest.
 *
 * The emulated device finds RDMA mistakes, but cannot tell which process or function made a verbs
 * call, nor whether a process still maps the pages of an MR. This library wraps the verbs, and
 * writes those facts to the process's journal: a file in the guest's memory that outlives the
 * process. The agent, Ferry's process in the guest, reads the journals when the device asks about a
 * call.
 *
 * journal.c   writes the journal
 * objects.c   maps a QP, CQ or MR to the state that this library keeps for it
 * qps.c       wraps the verbs of QPs and AHs, and the posting of WRs
 * cqs.c       wraps the polling of CQs
 * mrs.c       wraps the verbs of MRs, and detects stale MRs
 * symbols.c   finds the real functions behind the wrappers
 *
 * An MR is stale if the process has unmapped or replaced its pages since it registered them.
 */
#ifndef PRELOAD_H
#define PRELOAD_H

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdlib.h>

/* Marks a function that takes the place of the one in libibverbs or libefa. */
#define EXPORTED __attribute__((visibility("default")))

#define PAGE_BYTES 4096

/*
 * The journal's layout, from enum record_kind to struct journal, must match
 * tools/guest/src/check/record.rs.
 */

enum record_kind {
	RECORD_NONE,
	RECORD_POST_SEND,
	RECORD_MODIFY_QP,
	RECORD_REG_MR,
	RECORD_DEREG_MR,
	RECORD_DESTROY_AH,
	RECORD_STALE_SEND,
	RECORD_STALE_RECV,
	RECORD_CQ,
	RECORD_CALL_SITE,
};

/* How many records the journal's ring of calls and its ring of posted send WRs hold. */
#define CALL_RING_SIZE 4096
#define POST_RING_SIZE 16384

/* The id of a CQ whose polls are not counted, such as any CQ of the RoCE device. */
#define CQ_ID_NONE UINT64_MAX
/* The count of polled CQEs, for a CQ whose ring the program reads directly. */
#define POLLED_UNKNOWN UINT64_MAX

/* Where in the program a verb was called. */
struct caller {
	uint64_t return_address;
	/* A guess at the return address of the next frame up, or 0. See CALLER(). */
	uint64_t outer_return_address;
};

/* One entry of the journal. */
struct record {
	uint32_t kind; /* enum record_kind */
	uint32_t qp_num;
	union {
		uint64_t time_ns;
		/* In a free slot: the index of the next free slot. */
		uint64_t next_free;
	};
	union {
		struct caller caller;
		/* RECORD_CALL_SITE: a return address, and where its ELF file is loaded. */
		struct {
			uint64_t return_address;
			uint64_t load_base;
		} site;
	};
	union {
		/* RECORD_POST_SEND */
		struct {
			uint64_t wr_id;
			/* How many WRs were posted to the QP before. See is_counted() in qps.c. */
			uint64_t ordinal;
			/* The address in the first SGE, or 0 if the WR has none or is inline. */
			uint64_t addr;
		} post;
		/* RECORD_MODIFY_QP */
		struct {
			uint64_t send_cq_id;
			uint64_t recv_cq_id;
		} qp;
		/* RECORD_REG_MR. RECORD_DEREG_MR has only the lkey. */
		struct {
			uint64_t lkey;
			uint64_t iova;
			uint64_t addr;
			bool is_pinned;
		} mr;
		/* RECORD_DESTROY_AH */
		struct {
			uint64_t ahn;
		} ah;
		/* RECORD_CQ */
		struct {
			uint64_t id;
			uint64_t polled;
		} cq;
		/*
		 * RECORD_STALE_SEND and RECORD_STALE_RECV. One record counts all WRs that have the
		 * same caller and the same registrar, and describes the first of them.
		 */
		struct {
			uint64_t wr_id;
			uint64_t lkey;
			/* The first address whose page has changed. */
			uint64_t addr;
			uint64_t count;
			/* Where the MR was registered. */
			struct caller registrar;
		} stale;
		/* RECORD_CALL_SITE: the ELF file's path, continued in the site's next record. */
		char path_fragment[48];
	};
};

/*
 * The start of a journal file. The two rings hold the latest history, and overwrite their oldest
 * records. An array of slots follows this structure. Slots hold the records that newer ones must
 * not displace: call sites, uses of stale MRs, and the objects that the process still has.
 */
struct __attribute__((aligned(PAGE_BYTES))) journal {
	char process_name[16];
	uint64_t pid;
	/* How many records have ever been written to each ring. */
	uint64_t call_count;
	uint64_t post_count;
	uint64_t slot_count;
	struct record calls[CALL_RING_SIZE];
	struct record posts[POST_RING_SIZE];
};

/*
 * Refers to one slot, or to none if it is all zeros. After a fork, `journal` may be the parent's
 * journal, and the child must then not use the slot.
 */
struct slot {
	const struct journal *journal;
	size_t index;
};

/*
 * Returns the caller of the wrapper in which this macro is used.
 *
 * In a program built without optimisation, ibv_post_send() and the other inline functions of
 * verbs.h are real functions, so the return address lies in one of them and tells the user nothing.
 * But such a program has frame pointers, which lead to the return address one frame further up.
 */
#define CALLER() find_caller(__builtin_frame_address(0))

/* What a frame pointer points to on x86-64. */
struct stack_frame {
	const struct stack_frame *outer;
	uint64_t return_address;
};

static inline struct caller find_caller(const struct stack_frame *frame)
{
	/*
	 * The inline functions have small frames. A saved %rbp that points further away is no frame
	 * pointer, and must not be followed.
	 */
	const uintptr_t max_frame_bytes = 256;
	struct caller caller = { .return_address = frame->return_address };
	uintptr_t outer = (uintptr_t)frame->outer;

	if (outer > (uintptr_t)frame && outer < (uintptr_t)frame + max_frame_bytes)
		caller.outer_return_address = frame->outer->return_address;
	return caller;
}

/* journal.c */

/* Returns CLOCK_MONOTONIC in nanoseconds. */
uint64_t now_ns(void);
/* Adds a record to the ring of calls. */
void journal_add_call(struct record record);
/* Adds a record to the ring of posted send WRs. */
void journal_add_post(struct record record);
/* Counts one use of a stale MR. */
void journal_count_stale(struct record record);
/* Writes a live object's record to its slot, and allocates the slot first if there is none. */
void slot_write(struct slot *slot, struct record record);
/* Returns the slot's record or NULL. The pointer is valid while the caller holds lock_objects(). */
struct record *slot_record(struct slot slot);
/*
 * Frees the slot of an object that has been destroyed, and moves its record to the ring of calls.
 */
void slot_free(struct slot slot);

/* objects.c */

/*
 * The first member of the state that is kept for a QP, CQ or MR. `owner` and `key` identify it: for
 * an MR they are its ibv_context and its lkey, and for a QP or CQ its own address and BY_ADDRESS.
 */
struct object {
	const void *owner;
	uint64_t key;
	struct object *next;
	struct slot slot;
};

/* The key of an object that its address alone identifies. No lkey has this value. */
#define BY_ADDRESS UINT64_MAX

/* Protects the table of objects and the journal's slots. */
void lock_objects(void);
void unlock_objects(void);
/* Returns the object, or NULL. */
void *find_object(const void *owner, uint64_t key);
/* As find_object(), for a caller that holds lock_objects() lest another thread free the object. */
void *find_object_locked(const void *owner, uint64_t key);
/* Adds an object from malloc() to the table, and frees any other with the same owner and key. */
void add_object(struct object *object);
/* Removes an object from the table and returns it, or returns NULL. */
struct object *remove_object(const void *owner, uint64_t key);
/* Frees an object that is not in the table, and its slot. The object may be NULL. */
void free_object(struct object *object);
/*
 * Frees a removed object if its destroy verb has succeeded, and otherwise puts it back.
 *
 * A wrapper removes the object before it calls the verb. Afterwards would be too late, since
 * another thread may by then have created a new QP or CQ at the same address.
 */
void finish_destroy(struct object *object, int error);

/* symbols.c */

/* Returns the function `name` of `library`, which the wrapper of that name hides, or NULL. */
void *find_real_function(const char *library, const char *name);

/* As find_real_function(), with the function's type. Each use looks the function up only once. */
#define REAL(library, name)                                         \
	({                                                          \
		static typeof(name) *real_;                         \
		if (!real_)                                         \
			real_ = find_real_function(library, #name); \
		real_;                                              \
	})
#define REAL_VERB(name) REAL("libibverbs.so.1", name)
#define REAL_EFADV(name) REAL("libefa.so.1", name)

/* mrs.c */

/*
 * Counts a use of a stale MR for each SGE of a WR whose pages have changed since registration.
 * `use` is the record to count, with the kind, QP number, caller and wr_id filled in.
 */
void check_sg_list(struct ibv_context *context, const struct ibv_sge *sg_list, size_t num_sge,
		   struct record use);

/* cqs.c */

/* Returns whether the context's provider is libefa. */
bool is_efa(struct ibv_context *context);
/* Starts to count the CQEs polled from an EFA's CQ. Returns the CQ's id, or CQ_ID_NONE. */
uint64_t track_cq(struct ibv_cq *cq);

#endif
