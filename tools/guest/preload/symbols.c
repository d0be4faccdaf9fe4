// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* Finds the functions of libibverbs and libefa that this library's wrappers call. */

#include "preload.h"

#include <dlfcn.h>

void *find_real_function(const char *library, const char *name)
{
	void *function = dlsym(RTLD_NEXT, name);
	void *handle;

	if (function)
		return function;

	/* RTLD_NEXT does not search a library that a plugin has loaded with RTLD_LOCAL. */
	handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
	if (!handle)
		return NULL;
	return dlsym(handle, name);
}
