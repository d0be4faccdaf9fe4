// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Finds the real functions of libibverbs and libefa. The library that `ferry run --check` preloads
 * into a guest's programs hides them behind wrappers of the same names, which have to call them.
 */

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
