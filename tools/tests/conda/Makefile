# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# Builds test programs against conda-forge's rdma-core, libfabric, Open MPI and MPICH, which are
# newer than Debian's. tools/tests/steps/conda.sh runs this Makefile from the top of the checkout,
# inside the Debian root file system that the guests use.

# conda.sh creates these two conda environments. Each program goes into the one whose libraries it
# uses.
OPENMPI := build/conda/openmpi
MPICH := build/conda/mpich

HARNESS := $(addprefix tools/tests/verbs/,harness.c endpoint.c connection.c post_poll.c events.c)

# The target's environment provides the headers, and the libraries both at link time and at run time.
COMPILE = gcc -O1 -fno-strict-aliasing -D_GNU_SOURCE -Wall -Wextra -Wshadow -Wformat=2 -Werror \
	-isystem $(@D)/../include -L$(@D)/../lib '-Wl,-rpath,$$ORIGIN/../lib' -o $@ $(filter %.c,$^)

all: $(addprefix $(OPENMPI)/bin/,verbs libfabric collectives windows)
all: $(addprefix $(MPICH)/bin/,collectives windows)

$(OPENMPI)/bin/verbs: tools/tests/conda/efa.c $(HARNESS) $(wildcard tools/tests/verbs/*.h) \
		tools/tests/verbs/features.c tools/tests/verbs/efa_features.c
	$(COMPILE) -lefa -libverbs -lpthread

# conda-forge's libfabric package has no headers, so Debian's are used.
$(OPENMPI)/bin/libfabric: tools/tests/conda/libfabric.c
	$(COMPILE) -l:libfabric.so.1

$(OPENMPI)/bin/%: tools/tests/mpi/%.c
	$(COMPILE) -lmpi

$(MPICH)/bin/%: tools/tests/mpi/%.c
	$(COMPILE) -lmpi
