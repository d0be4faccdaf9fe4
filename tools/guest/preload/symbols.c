// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Finds the real functions of libibverbs and libefa.
 *
 * This file is part of libferry-check.so, which `ferry run --check` preloads into a guest's
 * programs. Its wrappers have the names of the real functions, so a wrapper that called one by name
 * would call itself.
 */

#include "preload.h"

#include <dlfcn.h>

void *find_real_function(const char *library, const char *name)
{
	void *function = dlsym(RTLD_NEXT, name);
	void *handle;

	if (function)
		return function;

	/*
	 * RTLD_NEXT searches only the global scope. `library` is not in that scope if the program
	 * has loaded it, or a module that needs it, with dlopen(RTLD_LOCAL). So `library` is
	 * searched by name, and RTLD_NOLOAD keeps this call from loading it if the program has not.
	 */
	handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
	if (!handle)
		return NULL;
	return dlsym(handle, name);
}
