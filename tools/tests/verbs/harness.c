// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * The main() of the `verbs` program, and the helpers that harness.h declares.
 *
 * Each TEST() and TOOL() of the other files registers itself here before main() runs.
 * `verbs NAME ARGUMENT...` runs one of them, and `verbs --list` prints the tests for the runner.
 *
 * The program runs in a QEMU guest. The runner is the host program in tools/tests/src, which starts
 * the guests and the tests. `ferry ctl` queries and controls the guests' emulated devices.
 */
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

#define MAX_PROGRAMS 512
#define EXIT_USAGE 2

/* A test or a tool. */
struct program {
	const char *name;
	void (*run)(void);
	/* Where a test is defined. For a tool, `file` is NULL. */
	const char *file;
	int line;
};

static struct program programs[MAX_PROGRAMS];
static size_t program_count;
/* The words of the command line that follow the name of the test or tool. */
static char **arguments;
/* The text of the last call of trying(), which a failure prints. */
static char failure_context[128];

enum device device_kind;
const char *device_name;

void add_test(const char *file, int line, const char *name, void (*run)(void))
{
	CHECK(program_count < COUNT(programs));
	programs[program_count] = (struct program){
		.name = name,
		.run = run,
		.file = file,
		.line = line,
	};
	program_count++;
}

void add_program(const char *name, void (*run)(void))
{
	add_test(NULL, 0, name, run);
}

void fail(const char *file, int line, const char *format, ...)
{
	int last_errno = errno;
	va_list values;

	fflush(stdout);
	fprintf(stderr, "%s:%d: failed: ", file, line);
	va_start(values, format);
	vfprintf(stderr, format, values);
	va_end(values);
	fprintf(stderr, " (last errno: %s) %s\n", strerror(last_errno), failure_context);
	_exit(EXIT_FAILURE);
}

void check_equal(const char *file, int line, const char *what, long long actual, long long expected)
{
	if (actual != expected)
		fail(file, line, "%s is %lld, not %lld", what, actual, expected);
}

void trying(const char *format, ...)
{
	va_list values;

	va_start(values, format);
	vsnprintf(failure_context, sizeof(failure_context), format, values);
	va_end(values);
}

const char *argument(int index)
{
	/* The array ends with a NULL, which must not come at or before the index. */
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
	if (child == 0) {
		run();
		_exit(EXIT_SUCCESS);
	}
	return child;
}

void await(pid_t child)
{
	int status;

	EQUAL(waitpid(child, &status, 0), child);
	EQUAL(status, 0);
}

/* One thread of in_threads(). */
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
	int memfd = memfd_create("dma-buf", MFD_ALLOW_SEALING | (huge ? MFD_HUGETLB : 0));
	int udmabuf = open("/dev/udmabuf", O_RDWR);
	struct udmabuf_create request = { .memfd = memfd, .size = length };
	int dma_buf;

	EQUAL(ftruncate(memfd, length), 0);
	/* udmabuf accepts only a file that cannot shrink. */
	EQUAL(fcntl(memfd, F_ADD_SEALS, F_SEAL_SHRINK), 0);
	*view = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, memfd, 0);
	CHECK(*view != MAP_FAILED);
	dma_buf = ioctl(udmabuf, UDMABUF_CREATE, &request);
	CHECK(dma_buf >= 0);
	EQUAL(close(udmabuf), 0);
	EQUAL(close(memfd), 0);
	return dma_buf;
}

void announce(void)
{
	puts("ready");
	fflush(stdout);
}

/* The value of a line's last word, or 0 if that word is not a number. */
static long long last_number(const char *line)
{
	const char *last_space = strrchr(line, ' ');

	return strtoll(last_space ? last_space : line, NULL, 0);
}

long long shell(const char *format, ...)
{
	char command[512];
	char last_line[64] = "";
	va_list values;
	FILE *output;
	int status;

	va_start(values, format);
	vsnprintf(command, sizeof(command), format, values);
	va_end(values);
	output = MADE(popen(command, "r"));
	while (fgets(last_line, sizeof(last_line), output))
		continue;
	status = pclose(output);
	if (status)
		fail(__FILE__, __LINE__, "%s", command);
	return last_number(last_line);
}

void write_file(const char *path, const char *text)
{
	int fd = open(path, O_WRONLY);
	ssize_t written = write(fd, text, strlen(text));

	if (written < 0)
		fail(__FILE__, __LINE__, "writing %s to %s", text, path);
	close(fd);
}

/*
 * Runs `argv`, a `ferry ctl` command, which must succeed. Unless `key` is NULL, a line of the
 * output must have `key` as a word, and the result is the number at the end of that line.
 *
 * The function uses neither a shell nor grep, since starting a program is the largest cost of the
 * tests on a kernel with debugging options.
 */
static long long ferry_ctl(const char *key, const char *const *argv)
{
	posix_spawn_file_actions_t actions;
	char key_in_spaces[64];
	long long number = 0;
	bool found = false;
	int pipe_ends[2];
	char line[256];
	FILE *output;
	pid_t child;

	EQUAL(pipe2(pipe_ends, O_CLOEXEC), 0);
	EQUAL(posix_spawn_file_actions_init(&actions), 0);
	EQUAL(posix_spawn_file_actions_adddup2(&actions, pipe_ends[1], STDOUT_FILENO), 0);
	EQUAL(posix_spawnp(&child, argv[0], &actions, NULL, (char *const *)argv, environ), 0);
	posix_spawn_file_actions_destroy(&actions);
	close(pipe_ends[1]);

	snprintf(key_in_spaces, sizeof(key_in_spaces), " %s ", key ? key : "");
	output = MADE(fdopen(pipe_ends[0], "r"));
	while (fgets(line, sizeof(line), output)) {
		if (key && strstr(line, key_in_spaces)) {
			found = true;
			number = last_number(line);
		}
	}
	fclose(output);
	await(child);
	if (key && !found)
		fail(__FILE__, __LINE__, "ferry ctl %s printed no %s", argv[2], key);
	return number;
}

#define FERRY_CTL(key, ...) ferry_ctl(key, (const char *[]){ "ferry", "ctl", __VA_ARGS__, NULL })

void inject(const char *fault)
{
	char fault_on_guest0[256];

	snprintf(fault_on_guest0, sizeof(fault_on_guest0), "%s,guest=0", fault);
	FERRY_CTL(NULL, "fault", fault_on_guest0);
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

	if (length == 0)
		return true;
	/*
	 * Comparing each byte with the next lets memcmp() do the work, which is faster than a loop
	 * on an emulated CPU.
	 */
	return bytes[0] == byte && memcmp(bytes, bytes + 1, length - 1) == 0;
}

/*
 * The byte that fill() puts at `offset`: the top byte of a multiplicative hash, so that data which
 * is shifted, or comes from another seed, does not match. The factors are 2^16 and 2^32 divided by
 * the golden ratio.
 */
static uint8_t pattern_byte(size_t offset, uint32_t seed)
{
	uint32_t position = offset + seed * 40503u + 1;

	return (position * 2654435761u) >> 24;
}

void fill(void *buffer, size_t length, uint32_t seed)
{
	uint8_t *bytes = buffer;

	for (size_t i = 0; i < length; i++)
		bytes[i] = pattern_byte(i, seed);
}

bool filled(const void *buffer, size_t length, uint32_t seed)
{
	const uint8_t *bytes = buffer;

	for (size_t i = 0; i < length; i++) {
		if (bytes[i] != pattern_byte(i, seed))
			return false;
	}
	return true;
}

/*
 * Sets device_kind and device_name. EFA is the default, since a test may start while no driver is
 * bound to the EFA, which then has no name in sysfs.
 */
static void identify_device(void)
{
	static const char *const names[] = { [EFA] = "efa_0", [ROCE] = "ferry_0", [RXE] = "rxe0" };

	if (access("/sys/class/infiniband/ferry_0", F_OK) == 0)
		device_kind = ROCE;
	if (access("/sys/class/infiniband/rxe0", F_OK) == 0)
		device_kind = RXE;
	device_name = names[device_kind];
}

/* Prints "FILE LINE NAME" for each test. The runner runs a file's tests in the order of its lines. */
static void list_tests(void)
{
	for (size_t i = 0; i < program_count; i++) {
		if (programs[i].file)
			printf("%s %d %s\n", programs[i].file, programs[i].line, programs[i].name);
	}
}

static const struct program *find_program(const char *name)
{
	for (size_t i = 0; i < program_count; i++) {
		if (strcmp(name, programs[i].name) == 0)
			return &programs[i];
	}
	return NULL;
}

int main(int argc, char **argv)
{
	const char *name = argc > 1 ? argv[1] : "";
	const struct program *program = find_program(name);

	if (strcmp(name, "--list") == 0) {
		list_tests();
		return EXIT_SUCCESS;
	}
	if (!program) {
		fprintf(stderr, "usage: verbs TEST | verbs TOOL [ARGUMENT...] | verbs --list\n");
		return EXIT_USAGE;
	}
	identify_device();
	arguments = argv + 2;
	program->run();
	return EXIT_SUCCESS;
}
