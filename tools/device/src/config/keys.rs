// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The keys of `--set`, each with its default and its values on both *models*, or kinds, of NIC:
//! the EFA and the RoCE device. A *key* here is the name in `--set KEY=VALUE`.

use super::{
    Model,
    setting::{Domain, Field, Setting, Values},
};
use ferry_abi::{io, roce};
use std::ops::RangeInclusive;

/// The PCI device IDs 0xefa0 to 0xefa4, one for each generation of EFA.
const PCI_IDS: &[&str] = &["efa0", "efa1", "efa2", "efa3", "efa4"];
const ADMIN_VERSIONS: &[&str] = &["0.1", "0.2", "0.3"];
/// The most pages in an EFA's MRs: 192 GiB in pages of 4 KiB.
const EFA_PAGES: u32 = 48 << 20;
/// The most pages in the RoCE device's MRs: 96 GiB in pages of 4 KiB.
const ROCE_PAGES: u32 = 24 << 20;
const EFA_SEND_SGES: u32 = io::TX_DESC_NUM_BUFS as u32;
const EFA_INLINE: u32 = io::TX_DESC_INLINE_MAX_SIZE as u32;
const ROCE_SGES: u32 = roce::io::MAX_SGE as u32;
const ROCE_INLINE: u32 = roce::io::MAX_INLINE_DATA as u32;

/// A switch that is off by default.
const OFF: Option<Domain> = names(0, 0, &["off", "on"]);
/// A switch that is on by default.
const ON: Option<Domain> = names(1, 0, &["off", "on"]);

const fn number(default: u32, range: RangeInclusive<u32>) -> Option<Domain> {
    let values = Values::Number(range);
    Some(Domain { default, values })
}

const fn power_of_two(default: u32, range: RangeInclusive<u32>) -> Option<Domain> {
    let values = Values::PowerOfTwo(range);
    Some(Domain { default, values })
}

/// A key whose `names` stand for consecutive numbers, from `first`.
const fn names(default: u32, first: u32, names: &'static [&'static str]) -> Option<Domain> {
    let values = Values::Names { first, names };
    Some(Domain { default, values })
}

/// Returns the keys that `model` has, each with its default and its values on that model.
pub(super) fn of_model(model: Model) -> impl Iterator<Item = (&'static Setting, &'static Domain)> {
    SETTINGS.iter().filter_map(move |setting| {
        let domain = match model {
            Model::Efa => setting.efa.as_ref()?,
            Model::Roce => setting.roce.as_ref()?,
        };
        Some((setting, domain))
    })
}

/// Every key, in the order of `--set help`. The fields `efa` and `roce` are written as
/// `number(default, range)`, `power_of_two(default, range)` or `names(default, first, names)`. So
/// `names(2, 0, PCI_IDS)` numbers the names from 0, and makes `efa2` the default. `None` means that
/// the model does not have the key.
const SETTINGS: &[Setting] = &[
    Setting {
        key: "pci-id",
        help: "the PCI device ID",
        field: Field::Number(|config| &mut config.generation),
        efa: names(2, 0, PCI_IDS),
        roce: None,
    },
    Setting {
        key: "admin-format",
        help: "the version of the admin interface",
        field: Field::Number(|config| &mut config.admin_version),
        efa: names(3, 1, ADMIN_VERSIONS),
        roce: names(3, 1, ADMIN_VERSIONS),
    },
    Setting {
        key: "dma-width",
        help: "the number of bits in a DMA address",
        field: Field::Number(|config| &mut config.dma_width),
        efa: number(48, 32..=64),
        roce: number(48, 32..=64),
    },
    Setting {
        key: "link-gbps",
        help: "the speed that the port reports, in Gb/s",
        field: Field::Number(|config| &mut config.link_gbps),
        efa: number(200, 0..=3200),
        roce: number(100, 0..=3200),
    },
    Setting {
        key: "node-guid",
        help: "report a node GUID other than 0",
        field: Field::Flag(|config| &mut config.node_guid),
        efa: ON,
        roce: None,
    },
    Setting {
        key: "pci-express",
        help: "be a PCI Express function, with function-level reset",
        field: Field::Flag(|config| &mut config.pci_express),
        efa: ON,
        roce: None,
    },
    Setting {
        key: "admin-timeout-ms",
        help: "the timeout of an admin command; 0 leaves it to the driver",
        field: Field::Number(|config| &mut config.admin_timeout_ms),
        efa: number(0, 0..=60_000),
        roce: number(0, 0..=60_000),
    },
    Setting {
        key: "check-ah-gid",
        help: "refuse to create an AH for a GID that no device has",
        field: Field::Flag(|config| &mut config.check_ah_gid),
        efa: ON,
        roce: None,
    },
    Setting {
        key: "write-twice",
        help: "place one RDMA write in N twice; 0 means never",
        field: Field::Number(|config| &mut config.write_twice_one_in),
        efa: number(256, 0..=1 << 20),
        roce: None,
    },
    Setting {
        key: "reorder",
        help: "deliver SRD messages out of order",
        field: Field::Flag(|config| &mut config.reorder),
        efa: ON,
        roce: None,
    },
    Setting {
        key: "rdma-read",
        help: "support RDMA read",
        field: Field::Flag(|config| &mut config.rdma_read),
        efa: ON,
        roce: None,
    },
    Setting {
        key: "rdma-write",
        help: "support RDMA write",
        field: Field::Flag(|config| &mut config.rdma_write),
        efa: ON,
        roce: None,
    },
    Setting {
        key: "unsolicited-write",
        help: "support writes with immediate that consume no receive WR",
        field: Field::Flag(|config| &mut config.unsolicited_write),
        efa: ON,
        roce: None,
    },
    Setting {
        key: "rnr-retry",
        help: "support setting a QP's rnr_retry",
        field: Field::Flag(|config| &mut config.rnr_retry),
        efa: ON,
        roce: None,
    },
    Setting {
        key: "in-order-128",
        help: "place each aligned block of 128 bytes in order, and only once",
        field: Field::Flag(|config| &mut config.in_order_128),
        efa: OFF,
        roce: None,
    },
    Setting {
        key: "wide-descriptors",
        help: "support WQEs of 128 bytes, with 80 inline bytes and inline writes",
        field: Field::Flag(|config| &mut config.wide_wqes),
        efa: ON,
        roce: None,
    },
    Setting {
        key: "wide-ids",
        help: "carry all 64 bits of a send WR's wr_id",
        field: Field::Flag(|config| &mut config.wide_ids),
        efa: OFF,
        roce: None,
    },
    Setting {
        key: "always-fence",
        help: "treat every WR but an RDMA read as if it had IBV_SEND_FENCE",
        field: Field::Flag(|config| &mut config.always_fence),
        efa: None,
        roce: ON,
    },
    Setting {
        key: "max-qp",
        help: "the most QPs",
        field: Field::Number(|config| &mut config.max_qp),
        efa: number(256, 1..=4096),
        roce: number(1 << 15, 1..=1 << 16),
    },
    Setting {
        key: "max-cq",
        help: "the most CQs",
        field: Field::Number(|config| &mut config.max_cq),
        efa: number(512, 1..=4096),
        roce: number(1 << 15, 1..=1 << 16),
    },
    Setting {
        key: "max-pd",
        help: "the most PDs",
        field: Field::Number(|config| &mut config.max_pd),
        efa: number(256, 1..=4096),
        roce: number(1 << 15, 1..=1 << 16),
    },
    Setting {
        key: "max-ah",
        help: "the most AHs",
        field: Field::Number(|config| &mut config.max_ah),
        efa: number(1024, 1..=0xffff),
        roce: None,
    },
    Setting {
        key: "max-mr",
        help: "the most MRs",
        field: Field::Number(|config| &mut config.max_mr),
        efa: number(1 << 18, 1..=1 << 20),
        roce: number(1 << 19, 1..=1 << 20),
    },
    Setting {
        key: "max-counter",
        help: "the most completion counters; 0 turns the feature off",
        field: Field::Number(|config| &mut config.max_counter),
        efa: number(256, 0..=4096),
        roce: None,
    },
    Setting {
        key: "max-mw",
        help: "the most MWs",
        field: Field::Number(|config| &mut config.max_mw),
        efa: None,
        roce: number(1 << 16, 1..=1 << 20),
    },
    Setting {
        key: "max-srq",
        help: "the most SRQs",
        field: Field::Number(|config| &mut config.max_srq),
        efa: None,
        roce: number(1 << 14, 1..=1 << 16),
    },
    Setting {
        key: "max-xrcd",
        help: "the most XRC domains",
        field: Field::Number(|config| &mut config.max_xrcd),
        efa: None,
        roce: number(1024, 1..=1 << 16),
    },
    Setting {
        key: "max-uar",
        help: "the most UARs, of which each open device context takes one",
        field: Field::Number(|config| &mut config.max_uar),
        efa: number(256, 1..=1024),
        roce: number(1024, 1..=1024),
    },
    Setting {
        key: "max-eq",
        help: "the number of completion vectors; with 0, CQs have no events",
        field: Field::Number(|config| &mut config.max_eq),
        efa: number(8, 0..=63),
        roce: number(8, 1..=63),
    },
    Setting {
        key: "max-sq-depth",
        help: "the most WQEs in a send queue",
        field: Field::Number(|config| &mut config.max_sq_depth),
        efa: power_of_two(4096, 2..=1 << 14),
        roce: power_of_two(1 << 15, 1..=1 << 15),
    },
    Setting {
        key: "min-sq-depth",
        help: "the fewest WQEs in a send queue",
        field: Field::Number(|config| &mut config.min_sq_depth),
        efa: number(0, 0..=1 << 14),
        roce: None,
    },
    Setting {
        key: "max-rq-depth",
        help: "the most entries in a receive queue",
        field: Field::Number(|config| &mut config.max_rq_depth),
        efa: power_of_two(1 << 15, 1..=1 << 15),
        roce: power_of_two(1 << 15, 1..=1 << 15),
    },
    Setting {
        key: "max-cq-depth",
        help: "the most CQEs in a CQ",
        field: Field::Number(|config| &mut config.max_cq_depth),
        efa: power_of_two(1 << 15, 1..=1 << 15),
        roce: power_of_two(1 << 18, 1..=1 << 20),
    },
    Setting {
        key: "sub-cqs",
        help: "the number of rings that make up a CQ",
        field: Field::Number(|config| &mut config.sub_cqs),
        efa: number(1, 1..=4),
        roce: None,
    },
    Setting {
        key: "max-tx-batch",
        help: "the most send WQEs for one doorbell; 0 means no limit",
        field: Field::Number(|config| &mut config.max_tx_batch),
        efa: number(0, 0..=1 << 14),
        roce: None,
    },
    Setting {
        key: "max-send-sge",
        help: "the most SGEs in a send WR",
        field: Field::Number(|config| &mut config.max_send_sge),
        efa: number(2, 1..=EFA_SEND_SGES),
        roce: number(ROCE_SGES, 2..=ROCE_SGES),
    },
    Setting {
        key: "max-recv-sge",
        help: "the most SGEs in a receive WR",
        field: Field::Number(|config| &mut config.max_recv_sge),
        efa: number(3, 1..=16),
        roce: number(ROCE_SGES, 1..=ROCE_SGES),
    },
    Setting {
        key: "max-inline",
        help: "the most bytes of inline data in a send WR",
        field: Field::Number(|config| &mut config.max_inline),
        efa: number(32, 0..=EFA_INLINE),
        roce: number(ROCE_INLINE, 0..=ROCE_INLINE),
    },
    Setting {
        key: "mtu",
        help: "the most bytes of payload in a packet",
        field: Field::Number(|config| &mut config.mtu),
        efa: number(8928, 256..=65_000),
        roce: power_of_two(4096, 256..=4096),
    },
    Setting {
        key: "max-rdma-size",
        help: "the most bytes in an RDMA read or write",
        field: Field::Number(|config| &mut config.max_rdma_size),
        efa: number(1 << 30, 1..=1 << 30),
        roce: None,
    },
    Setting {
        key: "max-mr-pages",
        help: "the most pages in one MR",
        field: Field::Number(|config| &mut config.max_mr_pages),
        efa: number(EFA_PAGES, 1..=EFA_PAGES),
        roce: number(ROCE_PAGES, 1..=ROCE_PAGES),
    },
    Setting {
        key: "page-budget",
        help: "the most pages, of any size, in all MRs together",
        field: Field::Number(|config| &mut config.page_budget),
        efa: number(EFA_PAGES, 1..=EFA_PAGES),
        roce: number(ROCE_PAGES, 1..=ROCE_PAGES),
    },
    Setting {
        key: "peer-timeout-ms",
        help: "how long a WR waits for a peer that does not answer",
        field: Field::Number(|config| &mut config.peer_timeout_ms),
        efa: number(1000, 1..=3_600_000),
        roce: None,
    },
];
