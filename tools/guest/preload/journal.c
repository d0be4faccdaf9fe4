// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* The journal: a file in the guest's memory, which the process maps. */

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

#define DIRECTORY "/run/ferry/check/journals"
/*
 * The file is sparse, and has its whole size from the start. So the slots grow without a file
 * descriptor, which the program might close, and without the path, to which it might lose access.
 */
#define FILE_SIZE (1ull << 34)

enum {
	FIRST_SLOTS = 256,
	CACHED_SITES = 1021,
	/* This slot counts the stale uses that could get none of their own. */
	SPARE_SLOT = 0,
};

/* It has pages of its own, which a child gets zeroed, so that the child opens another journal. */
static struct __attribute__((aligned(4096))) {
	bool is_open;
	struct journal *journal;
	/* Return addresses that are known to have a site. */
	uint64_t sites[CACHED_SITES];
	/* The rest is used under lock_objects(). The slots move when they grow. */
	struct record *slots;
	size_t mapped_slots, most_slots;
	/* The first of a list that is linked through `time`, or else SPARE_SLOT. */
	size_t free_slot;
} own;

void *find_real(const char *library, const char *name)
{
	void *function = dlsym(RTLD_NEXT, name), *handle;

	/* That does not see what a plugin has loaded for itself. */
	if (!function && (handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD)))
		function = dlsym(handle, name);
	return function;
}

uint64_t now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static void *map(int file, size_t offset, size_t size)
{
	return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, offset);
}

static struct journal *open_journal(void)
{
	const size_t first_size = FIRST_SLOTS * sizeof(struct record);
	struct journal *new = MAP_FAILED;
	struct record *slots = MAP_FAILED;
	struct rlimit limit;
	uint64_t size = FILE_SIZE;
	char path[80];
	int file;

	/* A larger file would end the program with SIGXFSZ. */
	if (!getrlimit(RLIMIT_FSIZE, &limit) && limit.rlim_cur < size)
		size = limit.rlim_cur;
	if (size < sizeof(*new) + first_size)
		return NULL;
	snprintf(path, sizeof(path), DIRECTORY "/%020lu-%d", now(), getpid());
	file = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	if (file < 0)
		return NULL;
	if (!ftruncate(file, size)) {
		new = map(file, 0, sizeof(*new));
		slots = map(file, sizeof(*new), first_size);
	}
	close(file);
	if (new == MAP_FAILED || slots == MAP_FAILED)
		return NULL;
	prctl(PR_GET_NAME, new->name);
	new->pid = getpid();
	new->slot_count = SPARE_SLOT + 1;
	own.slots = slots;
	own.mapped_slots = FIRST_SLOTS;
	own.most_slots = (size - sizeof(*new)) / sizeof(*slots);
	return new;
}

/* NULL if the process cannot have one. */
static struct journal *journal(void)
{
	if (!__atomic_load_n(&own.is_open, __ATOMIC_ACQUIRE)) {
		int error = errno;

		lock_objects();
		if (!own.is_open) {
			madvise(&own, sizeof(own), MADV_WIPEONFORK);
			own.journal = open_journal();
			__atomic_store_n(&own.is_open, true, __ATOMIC_RELEASE);
		}
		unlock_objects();
		errno = error;
	}
	return own.journal;
}

static bool grow_slots(void)
{
	size_t size = own.mapped_slots * sizeof(*own.slots);
	int error = errno;
	void *moved = MAP_FAILED;

	/* A registration cache hooks the C library's mremap(), and its hook may call verbs. */
	if (2 * own.mapped_slots <= own.most_slots)
		moved = (void *)syscall(SYS_mremap, own.slots, size, 2 * size, MREMAP_MAYMOVE);
	errno = error;
	if (moved == MAP_FAILED)
		return false;
	own.slots = moved;
	own.mapped_slots *= 2;
	return true;
}

/* Returns the new slot, or SPARE_SLOT if the process has no memory for one. */
static size_t append(struct record record)
{
	size_t index = own.journal->slot_count;

	if (index == own.mapped_slots && !grow_slots())
		return SPARE_SLOT;
	own.slots[index] = record;
	__atomic_store_n(&own.journal->slot_count, index + 1, __ATOMIC_RELEASE);
	return index;
}

static void add_site(uint64_t address, uint64_t base, const char *path)
{
	struct record record = { SITE, .caller = { { address, base } } };
	size_t length = strlen(path);

	for (size_t i = 0; i < own.journal->slot_count; i++)
		if (own.slots[i].kind == SITE && own.slots[i].caller.addresses[0] == address)
			return;
	for (size_t done = 0; done < length; done += sizeof(record.piece)) {
		size_t left = length - done;

		memset(record.piece, 0, sizeof(record.piece));
		memcpy(record.piece, path + done,
		       left < sizeof(record.piece) ? left : sizeof(record.piece));
		append(record);
	}
}

/* Says whether the address lies in a file. */
static bool describe_site(uint64_t address)
{
	/* The stack of a program's thread or coroutine may have no room for this. */
	static char program[PATH_MAX];
	struct link_map *file;
	int error = errno;
	Dl_info info;

	if (!dladdr1((void *)address, &info, (void **)&file, RTLD_DL_LINKMAP))
		return false;
	lock_objects();
	if (program[0] || file->l_name[0] ||
	    readlink("/proc/self/exe", program, sizeof(program) - 1) > 0)
		add_site(address, file->l_addr, file->l_name[0] ? file->l_name : program);
	unlock_objects();
	errno = error;
	return true;
}

/* The process may be gone when its addresses are wanted. Those that are in no file become 0. */
static void note_sites(struct caller *caller)
{
	for (size_t i = 0; i < 2; i++) {
		uint64_t address = caller->addresses[i];
		uint64_t *cached = &own.sites[address % CACHED_SITES];

		if (!address || __atomic_load_n(cached, __ATOMIC_ACQUIRE) == address)
			continue;
		if (describe_site(address))
			__atomic_store_n(cached, address, __ATOMIC_RELEASE);
		else
			caller->addresses[i] = 0;
	}
}

/* Makes a record ready to be stored, and says whether there is a journal for it. */
static bool prepare(struct record *record)
{
	if (!journal())
		return false;
	note_sites(&record->caller);
	record->time = now();
	return true;
}

static uint64_t next(uint64_t *count)
{
	return __atomic_fetch_add(count, 1, __ATOMIC_RELAXED);
}

static void store_call(struct record record)
{
	own.journal->calls[next(&own.journal->call_count) % CALLS] = record;
}

void note_call(struct record record)
{
	if (prepare(&record))
		store_call(record);
}

void note_post(struct record record)
{
	if (prepare(&record))
		own.journal->posts[next(&own.journal->post_count) % POSTS] = record;
}

static bool is_same_caller(struct caller one, struct caller other)
{
	return one.addresses[0] == other.addresses[0] && one.addresses[1] == other.addresses[1];
}

static size_t find_stale_slot(struct record record)
{
	for (size_t i = SPARE_SLOT + 1; i < own.journal->slot_count; i++) {
		const struct record *other = &own.slots[i];

		if (other->kind == record.kind && is_same_caller(other->caller, record.caller) &&
		    is_same_caller(other->stale.registrar, record.stale.registrar))
			return i;
	}
	return append(record);
}

void note_stale(struct record record)
{
	size_t index;

	if (!prepare(&record))
		return;
	note_sites(&record.stale.registrar);
	lock_objects();
	index = find_stale_slot(record);
	if (!own.slots[index].kind) {
		/* The spare slot names no caller, so that no caller's suppression hides the others. */
		record.caller = record.stale.registrar = (struct caller){};
		own.slots[index] = record;
	}
	own.slots[index].stale.count++;
	unlock_objects();
}

struct record *kept_record(struct slot slot)
{
	return slot.journal && slot.journal == own.journal ? &own.slots[slot.index] : NULL;
}

void keep_record(struct slot *slot, struct record record)
{
	size_t index;

	if (!prepare(&record))
		return;
	lock_objects();
	if (kept_record(*slot)) {
		index = slot->index;
		own.slots[index] = record;
	} else if (own.free_slot != SPARE_SLOT) {
		index = own.free_slot;
		own.free_slot = own.slots[index].time;
		own.slots[index] = record;
	} else {
		index = append(record);
	}
	if (index != SPARE_SLOT)
		*slot = (struct slot){ own.journal, index };
	unlock_objects();
}

void retire_record(struct slot slot)
{
	struct record *record;

	lock_objects();
	record = kept_record(slot);
	if (record) {
		store_call(*record);
		*record = (struct record){ .time = own.free_slot };
		own.free_slot = slot.index;
	}
	unlock_objects();
}
