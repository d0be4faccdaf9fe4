# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# The test programs that need conda-forge's headers or libraries. It runs in the guests' root.

OPENMPI := build/conda/openmpi
MPICH := build/conda/mpich
HARNESS := $(addprefix tools/tests/verbs/,harness.c endpoint.c connection.c requests.c events.c)
COMPILE = gcc -O1 -fno-strict-aliasing -D_GNU_SOURCE -Wall -Wextra -Wshadow -Wformat=2 -Werror \
	-isystem $(@D)/../include -L$(@D)/../lib '-Wl,-rpath,$$ORIGIN/../lib' -o $@ $(filter %.c,$^)

all: $(addprefix $(OPENMPI)/bin/,verbs libfabric collectives windows)
all: $(addprefix $(MPICH)/bin/,collectives windows)

$(OPENMPI)/bin/verbs: tools/tests/conda/efa.c $(HARNESS) $(wildcard tools/tests/verbs/*.h) \
		tools/tests/verbs/features.c tools/tests/verbs/efa_features.c
	$(COMPILE) -lefa -libverbs -lpthread

# That package has no headers, and Debian's will do.
$(OPENMPI)/bin/libfabric: tools/tests/conda/libfabric.c
	$(COMPILE) -l:libfabric.so.1

$(OPENMPI)/bin/%: tools/tests/mpi/%.c
	$(COMPILE) -lmpi

$(MPICH)/bin/%: tools/tests/mpi/%.c
	$(COMPILE) -lmpi
