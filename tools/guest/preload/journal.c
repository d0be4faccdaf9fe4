// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Writes the process's journal, a file in the guest's memory that the process maps. preload.h has
 * the layout. The journal is created at the first verbs call that is recorded, in a directory that
 * tools/guest/src/check.rs has made.
 *
 * These functions run inside the program's verbs calls, so they preserve errno.
 *
 * This file is part of the library that `ferry run --check` preloads into a guest's programs. The
 * journal records the process's verbs calls, so that the agent, Ferry's process in the guest, can
 * tell who made one. Besides two rings of recent records it has slots, in which a record stays
 * until its object is destroyed. An MR is stale if the process has unmapped or replaced its pages
 * since it registered them.
 */

#include "preload.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define JOURNAL_DIRECTORY "/run/ferry/check/journals"

/*
 * 16 GiB. The file is sparse, and has its full size from the start. So the slots can grow without a
 * file descriptor, which the program might close, and without the path, to which it might lose
 * access.
 */
#define JOURNAL_FILE_SIZE (1ull << 34)

#define INITIAL_SLOTS 256
/* A prime, so that return addresses spread evenly over the cache. */
#define SITE_CACHE_SIZE 1021
#define NSEC_PER_SEC 1000000000ull

/*
 * Slot 0 is never allocated, so its index stands for "no slot". The record in slot 0 counts those
 * uses of stale MRs that got no slot of their own because the journal could not grow.
 */
#define NO_SLOT 0

/*
 * This structure fills whole pages, which MADV_WIPEONFORK zeroes in a child. So a child opens a
 * journal of its own.
 */
static struct __attribute__((aligned(PAGE_BYTES))) {
	/* Set once open_journal() has been tried. `journal` is NULL if that failed. */
	bool is_initialized;
	struct journal *journal;
	/* A cache of the return addresses that have a RECORD_CALL_SITE. */
	uint64_t known_sites[SITE_CACHE_SIZE];

	/*
	 * lock_objects() protects the members below. The array of slots moves when it grows, so a
	 * pointer into it is valid only under that lock.
	 */
	struct record *slots;
	size_t mapped_slots;
	size_t max_slots;
	/* The head of the list of free slots, or NO_SLOT. */
	size_t first_free;
} state;

uint64_t now_ns(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * NSEC_PER_SEC + time.tv_nsec;
}

static void *map_shared(int fd, size_t offset, size_t size)
{
	return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
}

/* Returns the size to give the file. Exceeding RLIMIT_FSIZE would kill the program with SIGXFSZ. */
static uint64_t allowed_file_size(void)
{
	struct rlimit limit;

	if (getrlimit(RLIMIT_FSIZE, &limit))
		return JOURNAL_FILE_SIZE;
	return limit.rlim_cur < JOURNAL_FILE_SIZE ? limit.rlim_cur : JOURNAL_FILE_SIZE;
}

/* Creates and maps the journal. On failure, state.journal stays NULL. */
static void open_journal(void)
{
	const size_t slots_size = INITIAL_SLOTS * sizeof(struct record);
	uint64_t file_size = allowed_file_size();
	struct journal *journal;
	struct record *slots;
	char path[80];
	int fd;

	if (file_size < sizeof(*journal) + slots_size)
		return;

	/* The time is padded to 20 digits, so that the names sort by age. */
	snprintf(path, sizeof(path), JOURNAL_DIRECTORY "/%020lu-%d", now_ns(), getpid());
	fd = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	if (fd < 0)
		return;
	if (ftruncate(fd, file_size)) {
		close(fd);
		return;
	}
	journal = map_shared(fd, 0, sizeof(*journal));
	slots = map_shared(fd, sizeof(*journal), slots_size);
	close(fd);
	if (journal == MAP_FAILED || slots == MAP_FAILED)
		return;

	prctl(PR_GET_NAME, journal->process_name);
	journal->pid = getpid();
	journal->slot_count = NO_SLOT + 1;
	state.slots = slots;
	state.mapped_slots = INITIAL_SLOTS;
	state.max_slots = (file_size - sizeof(*journal)) / sizeof(*slots);
	state.journal = journal;
}

/* Opens the journal, unless that has been tried before. */
static void open_journal_once(void)
{
	int saved_errno;

	if (__atomic_load_n(&state.is_initialized, __ATOMIC_ACQUIRE))
		return;

	saved_errno = errno;
	lock_objects();
	if (!state.is_initialized) {
		madvise(&state, sizeof(state), MADV_WIPEONFORK);
		open_journal();
		__atomic_store_n(&state.is_initialized, true, __ATOMIC_RELEASE);
	}
	unlock_objects();
	errno = saved_errno;
}

/* Doubles the number of mapped slots, if it can. The caller holds lock_objects(). */
static void grow_slots(void)
{
	size_t size = state.mapped_slots * sizeof(*state.slots);
	int saved_errno = errno;
	void *slots;

	if (2 * state.mapped_slots > state.max_slots)
		return;

	/*
	 * This bypasses the C library, because a registration cache, such as UCX's, hooks mremap()
	 * there and may call verbs from its hook.
	 */
	slots = (void *)syscall(SYS_mremap, state.slots, size, 2 * size, MREMAP_MAYMOVE);
	errno = saved_errno;
	if (slots == MAP_FAILED)
		return;
	state.slots = slots;
	state.mapped_slots *= 2;
}

/*
 * Puts a record in a new slot, and returns its index or NO_SLOT. The caller holds lock_objects().
 */
static size_t append_slot(struct record record)
{
	size_t index = state.journal->slot_count;

	if (index == state.mapped_slots)
		grow_slots();
	if (index == state.mapped_slots)
		return NO_SLOT;

	state.slots[index] = record;
	/* The agent reads the journal while the process runs, so the count comes last. */
	__atomic_store_n(&state.journal->slot_count, index + 1, __ATOMIC_RELEASE);
	return index;
}

/* Writes the records of a call site, unless they exist. The caller holds lock_objects(). */
static void append_site(uint64_t return_address, uint64_t load_base, const char *path)
{
	struct record record = {
		.kind = RECORD_CALL_SITE,
		.site = { .return_address = return_address, .load_base = load_base },
	};
	const size_t fragment_size = sizeof(record.path_fragment);
	size_t length = strlen(path);

	for (size_t i = 0; i < state.journal->slot_count; i++) {
		const struct record *slot = &state.slots[i];

		if (slot->kind == RECORD_CALL_SITE && slot->site.return_address == return_address)
			return;
	}

	/* A path that is too long for one record continues in further records of the same site. */
	for (size_t offset = 0; offset < length; offset += fragment_size) {
		size_t remaining = length - offset;

		memset(record.path_fragment, 0, fragment_size);
		memcpy(record.path_fragment, path + offset,
		       remaining < fragment_size ? remaining : fragment_size);
		append_slot(record);
	}
}

/* Returns the path of a loaded ELF file, or NULL. The caller holds lock_objects(). */
static const char *path_of(const struct link_map *file)
{
	/* Static, because the stack of a program's thread or coroutine may be too small for it. */
	static char executable[PATH_MAX];
	ssize_t length;

	/* Only the executable has an empty name. */
	if (file->l_name[0])
		return file->l_name;
	if (executable[0])
		return executable;
	length = readlink("/proc/self/exe", executable, sizeof(executable) - 1);
	return length > 0 ? executable : NULL;
}

/*
 * Records which ELF file a return address lies in, since the process may be gone when the agent
 * needs to know. Returns the address, or 0 if it lies in no file.
 */
static uint64_t record_site(uint64_t address)
{
	uint64_t *cached = &state.known_sites[address % SITE_CACHE_SIZE];
	struct link_map *file;
	const char *path;
	int saved_errno;
	Dl_info info;

	if (!address || __atomic_load_n(cached, __ATOMIC_ACQUIRE) == address)
		return address;

	saved_errno = errno;
	if (!dladdr1((void *)address, &info, (void **)&file, RTLD_DL_LINKMAP))
		return 0;
	lock_objects();
	path = path_of(file);
	if (path)
		append_site(address, file->l_addr, path);
	unlock_objects();
	errno = saved_errno;

	__atomic_store_n(cached, address, __ATOMIC_RELEASE);
	return address;
}

static void record_sites(struct caller *caller)
{
	caller->return_address = record_site(caller->return_address);
	caller->outer_return_address = record_site(caller->outer_return_address);
}

/* Gives a record its time, and records its call sites. Returns false if there is no journal. */
static bool prepare_record(struct record *record)
{
	open_journal_once();
	if (!state.journal)
		return false;
	record_sites(&record->caller);
	record->time_ns = now_ns();
	return true;
}

/* Writes a record to the ring of calls, over the oldest one if the ring is full. */
static void push_call(struct record record)
{
	uint64_t count = __atomic_fetch_add(&state.journal->call_count, 1, __ATOMIC_RELAXED);

	state.journal->calls[count % CALL_RING_SIZE] = record;
}

void journal_add_call(struct record record)
{
	if (!prepare_record(&record))
		return;
	push_call(record);
}

void journal_add_post(struct record record)
{
	uint64_t count;

	if (!prepare_record(&record))
		return;
	count = __atomic_fetch_add(&state.journal->post_count, 1, __ATOMIC_RELAXED);
	state.journal->posts[count % POST_RING_SIZE] = record;
}

static bool is_same_caller(struct caller first, struct caller second)
{
	return first.return_address == second.return_address &&
	       first.outer_return_address == second.outer_return_address;
}

/*
 * Returns the slot that counts the uses of stale MRs with the same kind, the same caller and the
 * same place of registration as `use`, or NO_SLOT. The caller holds lock_objects().
 */
static size_t find_stale_slot(const struct record *use)
{
	for (size_t i = NO_SLOT + 1; i < state.journal->slot_count; i++) {
		const struct record *slot = &state.slots[i];

		if (slot->kind == use->kind && is_same_caller(slot->caller, use->caller) &&
		    is_same_caller(slot->stale.registrar, use->stale.registrar))
			return i;
	}
	return NO_SLOT;
}

void journal_count_stale(struct record record)
{
	size_t index;

	if (!prepare_record(&record))
		return;
	record_sites(&record.stale.registrar);

	lock_objects();
	index = find_stale_slot(&record);
	if (index == NO_SLOT)
		index = append_slot(record);
	if (index == NO_SLOT && state.slots[NO_SLOT].kind == RECORD_NONE) {
		/*
		 * Many callers share slot 0, so its record names none. Otherwise a --suppress rule
		 * for one caller would hide the others.
		 */
		record.caller = (struct caller){};
		record.stale.registrar = (struct caller){};
		state.slots[NO_SLOT] = record;
	}
	state.slots[index].stale.count++;
	unlock_objects();
}

struct record *slot_record(struct slot slot)
{
	if (!slot.journal || slot.journal != state.journal)
		return NULL;
	return &state.slots[slot.index];
}

void slot_write(struct slot *slot, struct record record)
{
	size_t index;

	if (!prepare_record(&record))
		return;

	lock_objects();
	if (slot_record(*slot)) {
		index = slot->index;
		state.slots[index] = record;
	} else if (state.first_free != NO_SLOT) {
		index = state.first_free;
		state.first_free = state.slots[index].next_free;
		state.slots[index] = record;
	} else {
		index = append_slot(record);
	}
	if (index != NO_SLOT)
		*slot = (struct slot){ .journal = state.journal, .index = index };
	unlock_objects();
}

void slot_free(struct slot slot)
{
	struct record *record;

	lock_objects();
	record = slot_record(slot);
	if (record) {
		push_call(*record);
		*record = (struct record){ .kind = RECORD_NONE, .next_free = state.first_free };
		state.first_free = slot.index;
	}
	unlock_objects();
}
