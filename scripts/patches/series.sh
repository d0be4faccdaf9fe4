# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=sh disable=SC2016,SC2154 # ./make sets the variables
# The steps of the series, and their messages.

kernel=rust/kernel rdma=rust/kernel/rdma driver=drivers/infiniband/hw/ferry
headers=rust/bindings/bindings_helper.h
option=CONFIG_RUST_RDMA_ABSTRACTIONS
# What only the RDMA abstractions can use.
for_rdma="#[cfg_attr(not($option), allow(dead_code))]
"

base MAINTAINERS Documentation/infiniband/index.rst drivers/infiniband/Kconfig \
	drivers/infiniband/hw/Makefile rust/bindgen_parameters $headers rust/helpers/helpers.c \
	$kernel/Kconfig.test $kernel/dma.rs $kernel/lib.rs $kernel/pci.rs $kernel/sync.rs \
	$kernel/types.rs $kernel/workqueue.rs

# helper NAME NEXT [OPTION]: the list is sorted, and NEXT follows NAME in it.
helper() {
	add "rust/helpers/$1.c"
	line="#include \"$1.c\""
	[ $# = 2 ] || line=$(printf '#ifdef %s\n%s\n#endif' "$3" "$line")
	insert rust/helpers/helpers.c "^#include \"$2" "$line"
}

# piece PARENT NAME BEFORE [ATTRIBUTE]: a module of rdma::support, with the items that that exports.
piece() {
	add "$kernel/$1/$2.rs"
	items=$(sed -n "s/^pub use $2:://p" "$top/drivers/infiniband/rust/support.rs")
	insert "$kernel/$1.rs" "$3" "${4-}mod $2;
pub use self::$2::$items
"
}

modules() { for each; do add "$rdma/$each.rs"; done; }

# Pieces that any driver could use

piece sync signal '^/// Represents a lockdep class'
commit "rust: sync: add Signal, a completion with a timed wait" <<END
A process that has been killed must still wait for its device to answer
a command, but not for ever. CondVar's timed wait ends at a signal, and
Completion has no timeout and can be used only once.
END

piece types leakable '^/// Used to transfer ownership'
commit "rust: types: add Leakable" <<END
Memory must not be freed while a device that refuses to stop can still
write to it. Its owner learns that late, when it has only a reference.
Add a wrapper whose drop can be called off.
END

helper periodic pid_namespace
piece workqueue periodic '^/// Creates a \[`Work`\] initialiser'
commit "rust: workqueue: add Periodic" <<END
A watchdog runs again and again, borrows from the bound device, and has
to be cancelled before that is unbound. DelayedWork needs a 'static,
counted owner. Add work that is cancelled when it is dropped.
END

helper shared_pages signal
piece dma shared_pages '^/// DMA address type' "$for_rdma"
commit "rust: dma: add SharedPages" <<END
A ring that a device shares with a process is mapped page by page into
that process, and is never touched by the kernel. Add zeroed, contiguous
pages with a streaming mapping for that.
END

adapter='^/// An adapter for the registration'
helper bar_window barrier
piece pci bar_window "$adapter" "$for_rdma"
commit "rust: pci: map a BAR in pieces" <<END
Bar maps a whole BAR, uncached. A device that takes descriptors through
write-combined pages, and doorbells through uncached ones, needs each
piece mapped with its own caching, for the kernel or for a process.
END

helper bus_master clk
piece pci bus_master "$adapter"
commit "rust: pci: add BusMaster" <<END
Before a driver frees memory that a failed device was told of, it must
stop that device's DMA and see that it has stopped. Add that, a function
reset, and disabling the device at unbind.
END

piece pci msix "$adapter"
commit "rust: pci: keep MSI-X vectors with their handlers" <<END
An irq::Registration borrows from the IrqVectorRegistration, so a driver
with a varying number of vectors cannot keep both in one value without
unsafe code. Add a type that does, and frees them in order.
END

piece pci shutdown "$adapter"
commit "rust: pci: let a driver hear of a shutdown" <<END
A device must stop its DMA before a kexec. Add an adapter that also sets
the shutdown callback, so that drivers without one stay as they are.
END

helper system task
add $kernel/system.rs
insert $headers '^#include <linux/wait.h>' '#include <linux/utsname.h>'
insert $kernel/lib.rs '^pub mod task;' 'pub mod system;'
commit "rust: add the kernel's name and the number of online CPUs" <<END
Some devices are told which kernel drives them, and most size their
interrupt vectors by the CPUs that are online.
END

# The abstractions

helper rdma refcount $option
insert $headers '^#if defined.CONFIG_DRM_PANIC' "#ifdef $option
$(grep '^#include' "$top/drivers/infiniband/rust/bindings.h")
#endif
"
enums=$(grep -v '^#' "$top/drivers/infiniband/rust/callback_enums" | while read -r enum; do
	printf '\n--newtype-enum %s\n' "$enum"
	printf -- "--with-attribute-custom-enum=%s='#[cfi_encoding=\"%s\"]'" "$enum" "${#enum}$enum"
done)
insert rust/bindgen_parameters '^# `seccomp`' "# The same for RDMA$enums

# Unused, and packed in a way that bindgen gets wrong.
--blocklist-type ib_user_mad_reg_req
"
insert MAINTAINERS '^INGENIC JZ4780' "INFINIBAND SUBSYSTEM [RUST]
M:	$name <$email>
L:	linux-rdma@vger.kernel.org
L:	rust-for-linux@vger.kernel.org
S:	Maintained
F:	drivers/infiniband/Kconfig.rust
F:	rust/helpers/rdma.c
F:	$rdma.rs
F:	$rdma/
"
commit "rust: rdma: add bindings and helpers" <<END
Prepare for abstractions of the RDMA core. The enums that ib_device_ops passes
to a driver get their names for CFI.

The verbs that every driver has refer to each other. The next patches add
them by subject, and then together to the build.
END

modules macros object link context udata support
commit "rust: rdma: add objects and their users" <<END
The core allocates a verbs object, and the driver's part is built in place
behind the C part. It is dropped at destroy, which cannot fail; a driver
may refuse only where a process can be told. Add that, a process's context,
and checked access to its requests and replies.
END

modules binding umem mmap
commit "rust: rdma: add pinned memory and mappings" <<END
Umem owns a process's pinned pages and yields their DMA blocks. A mapping
belongs to the object that offered it, and goes with it.
END

modules operations device attr port health counters ioctl
commit "rust: rdma: add devices" <<END
A driver implements Operations and hands its state to a Builder, which has
a call for each optional family of verbs. Dropping the Registration
destroys every object, also those of running processes, and then the state.
END

modules roce
commit "rust: rdma: add RoCE ports" <<END
A RoCE port follows its network interface, which may come and go, and
passes the core's GID table on to the driver.
END

modules pd ah mr
commit "rust: rdma: add protection domains, address handles and regions" <<END
The core's callbacks for each, on top of the common object.
END

modules cq qp srq
add $rdma/cq $rdma/qp
commit "rust: rdma: add completion queues, queue pairs and SRQs" <<END
A driver reports events through handles that do nothing once their object
is gone, so an interrupt cannot race with a destroy.
END

modules kernel_verbs wr wc outstanding
commit "rust: rdma: add posting and polling for kernel clients" <<END
A client's wr_id is a pointer that the core calls through. So a driver
never sees one: it gets a token, which is good for one completion.
END

modules comp_cntr
commit "rust: rdma: add completion counters" <<END
Counters in a process's memory, which a QP raises in place of completions.
END

modules odp
add $rdma/odp
commit "rust: rdma: add on-demand paging" <<END
The MMU notifiers, their locks and the fault work are here. A driver only
changes its device's page table.
END

# The modules that nothing else needs, and what names them in the table of families.
optional='xrc:xrc multicast:multicast window:windows pma:performance_management
	node:firmware|description resources:resources tests:none'

# root [MODULE]: rdma.rs, from now on with that module too.
root() {
	optional=$(echo "$optional" | sed -E "s/\b${1-none}:[^[:space:]]*//")
	add $rdma.rs
	for each in $optional; do
		sed -Ei "/^(pub )?mod ${each%:*};/d; /^pub use ${each%:*}::/d; /^\/\/! \|.*Builder::(${each#*:})\`/d" $rdma.rs
	done
	grep -q '^mod tests;' $rdma.rs || sed -i /KUNIT_TEST/d $rdma.rs
}

family() {
	modules "$1"
	root "$1"
	commit "rust: rdma: add $2"
}

root
add drivers/infiniband/Kconfig.rust
insert drivers/infiniband/Kconfig '^config INFINIBAND_VIRT_DMA' 'source "drivers/infiniband/Kconfig.rust"
'
insert $kernel/lib.rs '^pub mod regulator;' "#[cfg($option)]
pub mod rdma;"
commit "rust: rdma: add the abstractions to the build" <<END
They are part of the kernel crate, and so need the core built in.

This is all that a driver needs. The optional families that nothing here
depends on follow one by one.
END

family xrc XRC <<END
Domains, their SRQs, and the QPs that receive for them.
END
family multicast multicast <<END
Attaching a datagram QP to a group, and detaching it.
END
family window "memory windows" <<END
Making and destroying windows of both types. Binding is a work request.
END
family pma "a port's performance counters" <<END
Answer the management datagrams from which the core fills a port's counters
in sysfs.
END
family node "the firmware's version and the node's description" <<END
The first is shown in sysfs and by netlink. The second can be changed.
END
family resources "a driver's details of its objects" <<END
Named numbers and texts, as "rdma -dd resource" shows them.
END

insert $kernel/Kconfig.test '^endif' "config RUST_RDMA_KUNIT_TEST
	bool \"KUnit tests for the Rust RDMA abstractions\" if !KUNIT_ALL_TESTS
	depends on ${option#CONFIG_}
	default KUNIT_ALL_TESTS
	help
	  This option enables KUnit tests for the Rust RDMA abstractions.
	  These are only for development and testing, not for regular
	  kernel use cases.

	  If unsure, say N.
"
family tests "KUnit tests" <<END
They cover the tokens of outstanding requests, sets of flags, and the
conversion of addresses.
END

# The driver

layer() { for each; do add "$driver/$each.rs" "$driver/$each"; done; }

layer abi
add include/uapi/rdma/ferry-abi.h
insert MAINTAINERS '^FILE LOCKING' "FERRY RDMA DRIVER
M:	$name <$email>
L:	linux-rdma@vger.kernel.org
L:	rust-for-linux@vger.kernel.org
S:	Maintained
F:	Documentation/infiniband/ferry.rst
F:	$driver/
F:	include/rdma/efa_verbs.h
F:	include/uapi/rdma/ferry-abi.h
"
commit "RDMA/ferry: Add the device and user interfaces" <<END
Ferry is a driver in Rust for the AWS Elastic Fabric Adapter, with the user
ABI of the efa driver, and for an emulated RoCE device that extends EFA's
interface by the rest of the verbs. It has only run on emulated devices.

Start with the layouts of registers, commands, events and descriptors.
END

layer hw
commit "RDMA/ferry: Add the admin queue, events and health" <<END
This layer talks to a device, and trusts nothing that it says. Memory that
a device was told of is kept until it has let go or has been fenced.
END

layer verbs kverbs
commit "RDMA/ferry: Add the verbs that both devices have" <<END
Protection domains, regions, counters, and the common part of the kernel
clients' data path.
END

layer efa
add include/rdma/efa_verbs.h
commit "RDMA/ferry: Add EFA" <<END
SRD and UD queue pairs for rdma-core's libefa, and for kernel clients.
Those post SRD requests in the layouts of Amazon's out-of-tree efa driver.
END

layer roce
commit "RDMA/ferry: Add the RoCE device" <<END
RC, UC, UD and XRC, with SRQs, windows, multicast and on-demand paging.
END

add $driver/ferry.rs $driver/instance.rs $driver/recovery.rs $driver/Kconfig
sed -i '/KUNIT_TEST/,+1d' $driver/ferry.rs
sed -i '/^config INFINIBAND_FERRY_KUNIT_TEST/,$d' $driver/Kconfig
sed -i '$d' $driver/Kconfig
printf '%s\n' '# SPDX-License-Identifier: GPL-2.0' 'obj-$(CONFIG_INFINIBAND_FERRY) += ferry.o' >$driver/Makefile
insert drivers/infiniband/hw/Makefile hfi1/ 'obj-$(CONFIG_INFINIBAND_FERRY)		+= ferry/'
insert drivers/infiniband/Kconfig hw/hfi1/ "source \"$driver/Kconfig\""
commit "RDMA/ferry: Add probing and recovery, and build the driver" <<END
A device that has failed is reset and registered again once its last user
has left. The module has no aliases, so it does not displace efa.
END

layer tests
add $driver/ferry.rs $driver/Kconfig
commit "RDMA/ferry: Add KUnit tests" <<END
They drive the rings, the admin queue, page lists, posting and polling
without a device.
END

add Documentation/infiniband/ferry.rst
insert Documentation/infiniband/index.rst '^   ipoib' '   ferry'
commit "RDMA/ferry: Add documentation" <<END
Say how to switch between efa and ferry, where they differ, and what kernel
clients may do on EFA.
END

# A new file that no step names would be left out in silence.
(cd "$files" && find . -type f) | while read -r file; do
	cmp -s "$files/$file" "$file" || die "no step of scripts/patches/series.sh adds $file"
done
