// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* Allocates 32 PDs, and prints a line with a '.' for each success and an 'x' for each failure. */

#include <infiniband/verbs.h>
#include <stdio.h>

#define PD_COUNT 32

int main(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = ibv_open_device(devices[0]);
	char results[PD_COUNT + 1] = "";

	for (int i = 0; i < PD_COUNT; i++)
		results[i] = ibv_alloc_pd(context) ? '.' : 'x';
	puts(results);
	return 0;
}
