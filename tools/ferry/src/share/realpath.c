// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Preloaded into the virtiofsd of a directory whose path is not UTF-8.
 *
 * virtiofsd is given the directory as /proc/self/fd/N/., resolves that, and ends unless the result
 * is UTF-8. With this function it keeps the path that it was given.
 */

#include <stdlib.h>
#include <string.h>

char *realpath(const char *path, char *resolved)
{
	return resolved ? strcpy(resolved, path) : strdup(path);
}
