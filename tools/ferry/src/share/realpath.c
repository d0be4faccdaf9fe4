// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * A replacement for realpath(), preloaded into the virtiofsd of a directory whose path is not
 * UTF-8.
 *
 * virtiofsd gets the directory as /proc/self/fd/N/., resolves that path, and exits unless the
 * result is UTF-8. With this function it keeps the path that it was given.
 */

#include <stdlib.h>
#include <string.h>

char *realpath(const char *path, char *resolved)
{
	if (!resolved)
		return strdup(path);
	return strcpy(resolved, path);
}
