// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

/* The command line of build/bench/verbs, whose first argument chooses the measurement. */
#include "bench.h"

#include <string.h>

/* Creates @count QPs in RTS, prints "ready", and keeps the QPs until standard input ends. */
static void hold_qps(int count)
{
	/* The QPs never send or receive, so any Q_Key will do. */
	const uint32_t qkey = 0;

	for (int i = 0; i < count; i++)
		datagram_qp_to_rts(create_qp(IBV_QPT_UD), qkey);
	puts("ready");
	fflush(stdout);
	while (getchar() != EOF)
		continue;
}

int main(int argc, char **argv)
{
	open_device();
	if (argc == 3 && strcmp(argv[1], "hold") == 0)
		hold_qps(atoi(argv[2]));
	else if (argc == 3 && strcmp(argv[1], "control") == 0)
		measure_control_path(argv[2]);
	else if (argc == 2 && strcmp(argv[1], "scale") == 0)
		measure_scaling();
	else if (argc == 2 && strcmp(argv[1], "odp") == 0)
		measure_odp();
	else if (argc == 2 && strcmp(argv[1], "neighbours") == 0)
		measure_busy_neighbours();
	else if (argc == 3 && strcmp(argv[1], "floor") == 0)
		measure_latency_floor(atoi(argv[2]));
	else
		errx(2, "usage: verbs control WORKLOAD|scale|odp|neighbours|floor RANK|hold COUNT");
	return 0;
}
