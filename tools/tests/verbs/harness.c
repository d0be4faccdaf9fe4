// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#include "harness.h"

#include <fcntl.h>
#include <linux/udmabuf.h>
#include <pthread.h>
#include <spawn.h>
#include <stdarg.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>

static struct {
	const char *name;
	void (*run)(void);
} programs[256];
static size_t program_count;
static char **arguments;
static char row[128];

enum device device_kind;
const char *device_name;

void add_program(const char *name, void (*run)(void))
{
	CHECK(program_count < COUNT(programs));
	programs[program_count].name = name;
	programs[program_count++].run = run;
}

void fail(const char *file, int line, const char *format, ...)
{
	int error = errno;
	va_list list;

	fflush(stdout);
	fprintf(stderr, "%s:%d: failed: ", file, line);
	va_start(list, format);
	vfprintf(stderr, format, list);
	va_end(list);
	fprintf(stderr, " (last errno: %s) %s\n", strerror(error), row);
	_exit(1);
}

void check_equal(const char *file, int line, const char *what, long long actual, long long expected)
{
	if (actual != expected)
		fail(file, line, "%s is %lld, not %lld", what, actual, expected);
}

void trying(const char *format, ...)
{
	va_list list;

	va_start(list, format);
	vsnprintf(row, sizeof(row), format, list);
	va_end(list);
}

const char *argument(int index)
{
	for (int i = 0; i <= index; i++)
		CHECK(arguments[i]);
	return arguments[index];
}

int rounds(int quick, int thorough)
{
	return getenv("STRESS") ? thorough : quick;
}

double seconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

pid_t spawn(void (*run)(void))
{
	pid_t child = fork();

	CHECK(child >= 0);
	if (!child) {
		run();
		_exit(0);
	}
	return child;
}

void await(pid_t child)
{
	int status;

	EQUAL(waitpid(child, &status, 0), child);
	EQUAL(status, 0);
}

struct thread {
	pthread_t id;
	void (*run)(int);
	int number;
};

static void *run_thread(void *data)
{
	struct thread *thread = data;

	thread->run(thread->number);
	return NULL;
}

void in_threads(int count, void (*run)(int))
{
	struct thread threads[count];

	for (int i = 0; i < count; i++) {
		threads[i] = (struct thread){ .run = run, .number = i };
		EQUAL(pthread_create(&threads[i].id, NULL, run_thread, &threads[i]), 0);
	}
	for (int i = 0; i < count; i++)
		pthread_join(threads[i].id, NULL);
}

uint8_t *fresh_memory(size_t length)
{
	void *start = mmap(NULL, length, PROT_READ | PROT_WRITE,
			   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	CHECK(start != MAP_FAILED);
	return start;
}

int make_dma_buf(size_t length, bool huge, uint8_t **view)
{
	int memory = memfd_create("dma-buf", MFD_ALLOW_SEALING | (huge ? MFD_HUGETLB : 0));
	int device = open("/dev/udmabuf", O_RDWR), buffer;
	struct udmabuf_create create = { .memfd = memory, .size = length };

	CHECK(!ftruncate(memory, length) && !fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK));
	*view = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
	buffer = ioctl(device, UDMABUF_CREATE, &create);
	CHECK(*view != MAP_FAILED && buffer >= 0 && !close(device) && !close(memory));
	return buffer;
}

void announce(void)
{
	puts("ready");
	fflush(stdout);
}

static long long last_word(const char *line)
{
	return strtoll(strrchr(line, ' ') ?: line, NULL, 0);
}

long long shell(const char *format, ...)
{
	char command[512], line[64] = "";
	va_list list;
	FILE *pipe;

	va_start(list, format);
	vsnprintf(command, sizeof(command), format, list);
	va_end(list);
	pipe = MADE(popen(command, "r"));
	while (fgets(line, sizeof(line), pipe))
		;
	if (pclose(pipe))
		fail(__FILE__, __LINE__, "%s", command);
	return last_word(line);
}

void write_file(const char *path, const char *text)
{
	int fd = open(path, O_WRONLY);

	if (write(fd, text, strlen(text)) < 0)
		fail(__FILE__, __LINE__, "writing %s to %s", text, path);
	close(fd);
}

/*
 * Runs `ferry ctl`, which must succeed. If there is a `name`, a line must have that word, and the
 * result is the number at its end. No shell and no grep take part, since starting a program is the
 * largest cost of the tests on the debug kernel.
 */
static long long ferry_ctl(const char *name, const char *const *words)
{
	posix_spawn_file_actions_t actions;
	char line[256], word[64];
	long long number = 0;
	bool found = !name;
	FILE *output;
	int ends[2];
	pid_t child;

	CHECK(!pipe2(ends, O_CLOEXEC));
	EQUAL(posix_spawn_file_actions_init(&actions), 0);
	EQUAL(posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO), 0);
	EQUAL(posix_spawnp(&child, words[0], &actions, NULL, (char *const *)words, environ), 0);
	posix_spawn_file_actions_destroy(&actions);
	close(ends[1]);

	snprintf(word, sizeof(word), " %s ", name ?: "");
	output = MADE(fdopen(ends[0], "r"));
	while (fgets(line, sizeof(line), output)) {
		if (name && strstr(line, word)) {
			found = true;
			number = last_word(line);
		}
	}
	fclose(output);
	await(child);
	if (!found)
		fail(__FILE__, __LINE__, "ferry ctl %s printed no %s", words[2], name);
	return number;
}

#define FERRY_CTL(name, ...) ferry_ctl(name, (const char *[]){ "ferry", "ctl", __VA_ARGS__, NULL })

void inject(const char *fault)
{
	char spec[256];

	snprintf(spec, sizeof(spec), "%s,guest=0", fault);
	FERRY_CTL(NULL, "fault", spec);
}

long long counter(const char *name)
{
	return FERRY_CTL(name, "counters", "--guest", "0", name);
}

long long live(const char *kind)
{
	return FERRY_CTL(kind, "objects", "--guest", "0", "--count");
}

bool all_are(const void *buffer, size_t length, uint8_t byte)
{
	const uint8_t *bytes = buffer;

	return !length || (bytes[0] == byte && !memcmp(bytes, bytes + 1, length - 1));
}

static uint8_t pattern(size_t offset, uint32_t seed)
{
	return (uint32_t)(offset + seed * 40503u + 1) * 2654435761u >> 24;
}

void fill(void *buffer, size_t length, uint32_t seed)
{
	for (size_t i = 0; i < length; i++)
		((uint8_t *)buffer)[i] = pattern(i, seed);
}

bool filled(const void *buffer, size_t length, uint32_t seed)
{
	for (size_t i = 0; i < length; i++)
		if (((const uint8_t *)buffer)[i] != pattern(i, seed))
			return false;
	return true;
}

static void identify_device(void)
{
	static const char *const names[] = { [EFA] = "efa_0", [ROCE] = "ferry_0", [RXE] = "rxe0" };

	if (!access("/sys/class/infiniband/ferry_0", F_OK))
		device_kind = ROCE;
	if (!access("/sys/class/infiniband/rxe0", F_OK))
		device_kind = RXE;
	device_name = names[device_kind];
}

int main(int argc, char **argv)
{
	identify_device();
	for (size_t i = 0; i < program_count && argc > 1; i++) {
		if (!strcmp(argv[1], programs[i].name)) {
			arguments = argv + 2;
			programs[i].run();
			return 0;
		}
	}
	fprintf(stderr, "usage: verbs NAME [ARGUMENT...], with the name of a test or a tool\n");
	return 2;
}
