// SPDX-License-Identifier: GPL-2.0
/* The journal: a file in the guest's memory, which the process maps. */

#include "preload.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

#define DIRECTORY "/run/ferry/check/journals"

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

static struct journal *open_journal(void)
{
	struct journal *new = MAP_FAILED;
	char path[80];
	int file;

	snprintf(path, sizeof(path), DIRECTORY "/%020lu-%d", now(), getpid());
	file = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	if (file < 0)
		return NULL;
	if (!ftruncate(file, sizeof(*new)))
		new = mmap(NULL, sizeof(*new), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	close(file);
	if (new == MAP_FAILED)
		return NULL;
	prctl(PR_GET_NAME, new->name);
	new->pid = getpid();
	return new;
}

struct journal *journal(void)
{
	/* A page of its own, which a child gets zeroed, so that it opens another. */
	static union {
		struct {
			struct journal *journal;
			bool is_open;
		};
		char page[4096];
	} own __attribute__((aligned(4096)));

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

static void describe_site(struct site *site)
{
	struct link_map *map;
	Dl_info info;

	if (!dladdr1((void *)site->address, &info, (void **)&map, RTLD_DL_LINKMAP))
		return;
	site->base = map->l_addr;
	if (map->l_name[0])
		snprintf(site->path, sizeof(site->path), "%s", map->l_name);
	else if (readlink("/proc/self/exe", site->path, sizeof(site->path) - 1) < 0)
		site->base = 0;
}

/* The process may be gone when its addresses are wanted. */
static void note_site(struct journal *own, uint64_t address)
{
	for (size_t tries = 0; address && tries < 8; tries++) {
		struct site *site = &own->sites[(address + tries) % SITES];
		uint64_t found = 0;

		if (__atomic_compare_exchange_n(&site->address, &found, address, false,
						__ATOMIC_RELAXED, __ATOMIC_RELAXED))
			describe_site(site);
		if (!found || found == address)
			return;
	}
}

static void store(struct journal *own, struct record *place, struct record record)
{
	note_site(own, record.caller.addresses[0]);
	note_site(own, record.caller.addresses[1]);
	record.time = now();
	*place = record;
}

static uint64_t next(uint64_t *count)
{
	return __atomic_fetch_add(count, 1, __ATOMIC_RELAXED);
}

void note_call(struct record record)
{
	struct journal *own = journal();

	if (own)
		store(own, &own->calls[next(&own->call_count) % CALLS], record);
}

void note_post(struct record record)
{
	struct journal *own = journal();

	if (own)
		store(own, &own->posts[next(&own->post_count) % POSTS], record);
}

void note_stale(struct record record)
{
	struct journal *own = journal();
	struct record *place;

	if (!own)
		return;
	for (place = own->stale; place < own->stale + STALE_USES - 1 && place->kind; place++)
		if (place->caller.addresses[0] == record.caller.addresses[0])
			break;
	if (!place->kind)
		store(own, place, record);
	next(&place->stale.count);
}
