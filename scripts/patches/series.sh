# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=sh disable=SC2016,SC2154 # ./make defines the functions and the author.
#
# The patches that add Ferry to the kernel's source, and their messages. scripts/patches/make
# sources this file. `start_from FILE...` names the kernel's files that the patches change,
# `add PATH...` copies files from the checkout, `insert FILE PATTERN TEXT` puts TEXT before the
# first line of the kernel's FILE that matches PATTERN, and `commit SUBJECT` ends a patch.
#
# A crate's root module names all of its modules, so a crate cannot be compiled until it is whole.
# The rdma crate and the driver therefore each come layer by layer, from the lowest, and the last
# patch of each adds it to the build.

infiniband=drivers/infiniband
rdma=$infiniband/rust
driver=$infiniband/hw/ferry

# add_modules DIRECTORY NAME...: adds Rust modules, each with the folder of its children.
add_modules() {
	directory=$1
	shift
	for module; do
		add "$directory/$module.rs"
		if [ -d "$checkout/$directory/$module" ]; then
			add "$directory/$module"
		fi
	done
}

start_from MAINTAINERS Documentation/infiniband/index.rst \
	$infiniband/Kconfig $infiniband/Makefile $infiniband/hw/Makefile

# The rdma crate

add $rdma/bindings.h $rdma/bindgen_parameters $rdma/callback_enums $rdma/helpers.c $rdma/helpers
add_modules $rdma bindings
insert MAINTAINERS '^INGENIC JZ4780' "INFINIBAND SUBSYSTEM [RUST]
M:	$author_name <$author_email>
L:	linux-rdma@vger.kernel.org
L:	rust-for-linux@vger.kernel.org
S:	Maintained
F:	$rdma/
"
commit "RDMA/rust: Add bindings and helpers" <<END
Begin the rdma crate, a safe interface to the RDMA core for drivers that
are written in Rust.

The kernel crate is always built in, but distributions build the RDMA core
as a module. So this is a crate of its own, with its own bindings. The next
patches add it layer by layer, and then to the build.
END

add_modules $rdma support
commit "RDMA/rust: Add what PCI drivers miss in the kernel crate" <<END
None of this is particular to RDMA: a timed wait that a signal does not end,
parts of a BAR with their own caching, bus mastering and function resets,
MSI-X vectors that own their handlers, periodic work, pages that a device
shares with a process, and a shutdown callback. Each piece can move to the
kernel crate once it has a second user.
END

add_modules $rdma macros values
commit "RDMA/rust: Add attributes, work requests and completions" <<END
These are plain values with the names of their C counterparts. Integers that
stand for an enum in C are checked where they enter Rust.
END

add_modules $rdma objects/object objects/ucontext objects/udata objects/binding objects/umem \
	objects/mmap objects/mr objects/odp
commit "RDMA/rust: Add user contexts and user memory" <<END
The core allocates each verbs object, and the driver's part is built in place
behind the C part. Add that, checked access to a process's udata, pinned
memory, mmap entries, and on-demand paging. The MMU notifiers and their locks
are all here, so a driver only edits its device's page table.
END

add_modules $rdma objects
commit "RDMA/rust: Add CQs, QPs, SRQs and RoCE ports" <<END
A driver reports events through handles that do nothing once their object is
gone, so an interrupt cannot race with a destroy.

A kernel client's wr_id is a pointer that the core calls through. So a driver
never sees one. It gets a token, which is good for one completion.
END

add_modules $rdma device/operations
commit "RDMA/rust: Add the Operations trait" <<END
This is the counterpart of struct ib_device_ops. Optional verbs are methods
with a default. Only the features that bring types of their own, such as SRQs
and memory windows, are separate traits.
END

add_modules $rdma device/adapter
commit "RDMA/rust: Add the callbacks of ib_device_ops" <<END
Each callback checks what the core has passed, converts it, and calls the
driver. A request that a driver cannot be told of is refused, not ignored.
END

add_modules $rdma device
commit "RDMA/rust: Add device registration" <<END
A driver hands its state to a Builder, and keeps the Registration while it is
bound. Dropping the Registration destroys every object, also those of running
processes, and then the state.
END

add_modules $rdma tests examples
add $rdma/extract-examples
commit "RDMA/rust: Add KUnit tests" <<END
They cover the tokens of outstanding work requests and the conversions from C.
The examples in the documentation are compiled and run too.
END

add $rdma/rdma.rs $rdma/exports.c $rdma/Kconfig $rdma/Kbuild.include $rdma/Kbuild.module
insert $infiniband/Kconfig '^config INFINIBAND_VIRT_DMA' "source \"$rdma/Kconfig\"
"
printf '\n%s\n' 'include $(src)/rust/Kbuild.module' >>$infiniband/Makefile
commit "RDMA/rust: Build the crate as the module rdma_rust" <<END
Kbuild has no rule for a Rust crate that drivers import. So make the drivers'
directories wait for the crate's metadata, and export the crate's symbols, as
rust/Makefile does for the kernel crate. Any number of drivers can then share
the module, and the RDMA core can be a module too.
END

# The driver

add include/uapi/rdma/ferry-abi.h
add $driver/abi
# Only userspace's build of the ABI needs these.
rm -r $driver/abi/Cargo.toml $driver/abi/tests
insert MAINTAINERS '^FILE LOCKING' "FERRY RDMA DRIVER
M:	$author_name <$author_email>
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
ABI of the efa driver. It also drives an emulated RoCE device that extends
EFA's interface by the rest of the verbs. It has only run on emulated devices.

Start with the layouts of registers, commands, events, WQEs and CQEs. They are
a crate of their own, which the emulator and the provider also compile.
END

add_modules $driver hw
commit "RDMA/ferry: Add the admin queue, events and health checks" <<END
This layer talks to a device, and checks everything that the device reports.
Memory that a device was given is kept until the device has confirmed that it
no longer uses that memory, or has been reset.
END

add_modules $driver verbs kverbs
commit "RDMA/ferry: Add the verbs that both devices have" <<END
These are PDs, MRs, counters, and the common part of the data path for kernel
clients.
END

add_modules $driver efa
add include/rdma/efa_verbs.h
commit "RDMA/ferry: Add EFA" <<END
Add SRD and UD QPs for rdma-core's libefa, and for kernel clients. Kernel
clients post SRD work requests in the layouts of Amazon's out-of-tree driver.
END

add_modules $driver roce
commit "RDMA/ferry: Add the RoCE device" <<END
It has RC, UC, UD and XRC QPs, SRQs, memory windows, multicast and on-demand
paging.
END

add_modules $driver tests
commit "RDMA/ferry: Add KUnit tests" <<END
They drive the rings, the admin queue, page lists, posting and polling without
a device.
END

add_modules $driver ferry instance recovery
add $driver/Kconfig $driver/Makefile
insert $infiniband/Kconfig hw/hfi1/ "source \"$driver/Kconfig\""
insert $infiniband/hw/Makefile hfi1/ 'obj-$(CONFIG_INFINIBAND_FERRY)		+= ferry/'
commit "RDMA/ferry: Add probing and recovery, and build the driver" <<END
A device that has failed is reset and registered again once none of its QPs is
active. The module has no aliases, so it does not displace efa.
END

add Documentation/infiniband/ferry.rst
insert Documentation/infiniband/index.rst '^   ipoib' '   ferry'
commit "RDMA/ferry: Add documentation" <<END
Describe how to switch between efa and ferry, where they differ, and what
kernel clients may do on EFA.
END
